"""The self-contained HTML report on a dataset, a model or a training run."""
