"""A hook that detects, before the first step, the errors that would otherwise occur only after training."""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.hooks import CheckpointHook, Hook
from mmengine.model import is_model_wrapper

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.spec_builder import build_spec_from_config
from ...inference.backends.pytorch import TorchBackend
from ...inference.detector import Detector
from ...models.distillation import delete_distillation_weights
from ...spec import ModelSpec
from ...utils.errors import InputError
from ..best_checkpoint import BEST_FILE

_PROBE_IMAGE_SIZE = 64


class PreflightHook(Hook):
    """Checks that a customized run can be validated, saved as ``best.pth``, and loaded by ``Detector``."""

    priority = 'HIGH'

    def before_train(self, runner: Any) -> None:
        _check_checkpoint_hooks(runner)
        if runner.val_loop is not None:
            runner.val_dataloader.dataset[0]  # runs the val pipeline
        checkpoint = _build_untrained_checkpoint(runner)
        backend = TorchBackend(checkpoint.build(), checkpoint.spec)
        with contextlib.suppress(FloatingPointError):  # untrained batch norms do not bound the activations
            Detector(backend)(np.zeros((_PROBE_IMAGE_SIZE, _PROBE_IMAGE_SIZE, 3), np.uint8), tile=False)


def _check_checkpoint_hooks(runner: Any) -> None:
    hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
    if not any(hook.save_last for hook in hooks):
        raise InputError(
            f'default_hooks.checkpoint must be a CheckpointHook with save_last=True, to write {BEST_FILE}.'
        )
    for hook in hooks:
        if Path(hook.out_dir or runner.work_dir) != Path(runner.work_dir):
            raise InputError(f'default_hooks.checkpoint.out_dir must not be set, got {hook.out_dir!r}. Use --out.')


def _build_untrained_checkpoint(runner: Any) -> Checkpoint:
    """Return an in-memory checkpoint of the current weights. Its spec passes through JSON, as a stored one does."""
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    classes = runner.train_dataloader.dataset.metainfo['classes']
    state_dict = {key: value.cpu() for key, value in model.state_dict().items()}
    delete_distillation_weights(state_dict)
    try:
        spec_json = json.dumps(build_spec_from_config(runner.cfg.to_dict(), classes, state_dict).to_dict())
        spec = ModelSpec.from_dict(json.loads(spec_json))
    except InputError as error:
        raise InputError(f'{BEST_FILE} could not be written for this model: {error}') from None
    meta = dict(cfg=runner.cfg.pretty_text, dataset_meta=dict(classes=classes))
    return Checkpoint(Path(BEST_FILE), dict(meta=meta, state_dict=state_dict), spec)
