"""The implementation of ``train()``: building a run's config, running it, and writing its best weights and report."""
