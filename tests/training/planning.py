"""Helpers for tests of the config that ``train()`` builds."""

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.config_files import get_preset_paths
from cornernet_mmdet.training.config_builder import build_training_config
from cornernet_mmdet.training.options import TrainOptions


def plan_cpu_run(data, model='tiny', **options):
    return build_training_config(DatasetReader(data), TrainOptions(model, gpus=0, **options))


def write_user_config(path, text, base='tiny'):
    """Write a config that inherits from ``base``, a preset's name or a file, and return its path as a string."""
    path.write_text(f'_base_ = [{str(get_preset_paths().get(base, base))!r}]\n{text}')
    return str(path)
