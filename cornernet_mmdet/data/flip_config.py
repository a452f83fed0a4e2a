"""Detect and disable the horizontal flips in a config's training pipeline."""

from collections.abc import Callable, Mapping
from typing import Any

from ..utils.config_search import find_configs


def has_horizontal_flip(cfg: Mapping[str, Any]) -> bool:
    """Return whether the training pipeline of ``cfg`` flips images horizontally."""
    flips = find_configs(cfg.get('train_dataloader'), 'RandomFlip')
    return any(flip.get('prob') and 'horizontal' in flip.get('direction', 'horizontal') for flip in flips)


def disable_horizontal_flip(
    loader: dict[str, Any], should_keep: Callable[[dict[str, Any]], bool] | None = None
) -> None:
    """Remove each ``RandomFlip`` from the pipelines of ``loader``, except those for which ``should_keep`` is true."""
    flips = [flip for flip in find_configs(loader, 'RandomFlip') if not (should_keep and should_keep(flip))]
    for flip in flips:
        # A flip inside another transform stays in place, because RandomChoice's probabilities count its members.
        flip['prob'] = 0.0
    dataset = loader.get('dataset')
    while dataset:
        if 'pipeline' in dataset:
            dataset['pipeline'] = [transform for transform in dataset['pipeline'] if transform not in flips]
        dataset = dataset.get('dataset')
    for name in ('MixUp', 'CachedMixUp'):
        for mixup in find_configs(loader, name):
            mixup['flip_ratio'] = 1.0  # MMDetection flips the second image with the probability 1 - flip_ratio
