"""Compare the AP of the corner groupings: ``python -m benchmarks.accuracy DATA``, where DATA contains ``bccd``."""

from collections.abc import Iterator
from functools import partial

import torch
from mmengine.config import Config

from .training_runs import ROOT, TrainingRun, run_benchmark

_SMALL_CONFIG = '../benchmarks/configs/small_hourglass'
_METHOD_CONFIGS = dict(verifier=None, embedding='cornernet_hg104', triplets='cornernet_hg104_triplet')
_ABLATIONS = ('no_corner_pooling', 'no_gaussian', 'fixed_radius', 'first_version')


def _build_config(name: str, method_config: str | None = None, fast: bool = True) -> Config:
    """Load the config ``name`` without test-time flip, with the pooling, assigner and grouping of ``method_config``."""
    cfg = Config.fromfile(ROOT / 'configs' / f'{name}.py')
    if method_config:
        method_head = _build_config(method_config).model.bbox_head
        overrides = {key: method_head[key] for key in ('pooling', 'assigner', 'grouping')}
        cfg.model.bbox_head = dict(cfg.model.bbox_head) | overrides
    cfg.model.test_cfg.flip = False
    cfg.model.fast = fast
    return cfg


def _generate_runs() -> Iterator[TrainingRun]:
    """Yield the longest runs first, so that concurrent jobs finish at about the same time."""
    if torch.cuda.is_available():
        yield TrainingRun('hg104 verified', partial(_build_config, 'cornernet_hg104_verified'), 'bccd', 1000)
        yield TrainingRun('hg104, embedding', partial(_build_config, 'cornernet_hg104'), 'bccd', 1000, distributed=True)
    build_small_config = partial(_build_config, _SMALL_CONFIG)
    steps = build_small_config().train_cfg.max_iters
    for seed in range(3):
        for name, method_config in _METHOD_CONFIGS.items():
            yield TrainingRun(f'small, {name}', partial(build_small_config, method_config), 'bccd', steps, seed)
    yield TrainingRun('small, verifier, fast=False', partial(build_small_config, fast=False), 'bccd', steps)
    for name in _ABLATIONS:
        yield TrainingRun(f'small, embedding, {name}', partial(build_small_config, f'ablations/{name}'), 'bccd', steps)


if __name__ == '__main__':
    run_benchmark('accuracy', __doc__, _generate_runs())
