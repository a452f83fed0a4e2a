"""Recognize the checkpoints of the authors' and MMDetection's CornerNet, and read their weights and settings."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec import MALFORMED_DATA_ERRORS
from . import key_mapping
from .checkpoint_io import CheckpointDict
from .config_parser import parse_config_text
from .spec_builder import convert_normalization

_AUTHORS_PREPROCESSOR_ARGS = dict(
    mean=[104.014, 114.034, 119.917], std=[73.603, 69.891, 70.915], bgr_to_rgb=False, pad_value=0
)
_MMDET_PREPROCESSOR_ARGS = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True)
# score_thr is omitted, because MMDetection's CornerNet never applies it.
_TEST_CFG_TYPES = dict(corner_topk=int, local_maximum_kernel=int, distance_threshold=float, max_per_img=int)


class ExternalCheckpoint(NamedTuple):
    """The weights and settings of an external CornerNet, in this package's terms."""

    origin: str  # the implementation's name, for messages
    weights: dict[str, Tensor]  # under our keys, including the preprocessor's statistics
    source_keys: dict[str, str]  # maps each of our keys to the key in the file
    preprocessor_args: dict[str, Any]
    test_cfg: dict[str, Any]


def parse_external_checkpoint(content: CheckpointDict) -> ExternalCheckpoint | None:
    """Return the weights of an external CornerNet, which may be incomplete, or ``None`` for any other checkpoint."""
    state_dict = content['state_dict']
    preprocessor_args: dict[str, Any] | None
    test_cfg: dict[str, Any]
    if any(map(key_mapping.is_authors_head_key, state_dict)):
        origin = "the authors' CornerNet"
        preprocessor_args = _AUTHORS_PREPROCESSOR_ARGS
        test_cfg = {}
    elif any(map(key_mapping.is_mmdet_head_key, state_dict)):
        origin = "mmdet's CornerNet"
        preprocessor_args, test_cfg = _read_mmdet_settings(content['meta'])
        if preprocessor_args is None:
            origin += ' (no readable config, so its default normalization is used)'
            preprocessor_args = _MMDET_PREPROCESSOR_ARGS
    else:
        return None

    source_keys = {key_mapping.convert_external_key(key): key for key in state_dict}
    if not any(key.startswith('backbone.hourglass_modules.1.') for key in source_keys):
        # With a single stack, MMDetection's hourglass has an inter-stack block that it never uses.
        source_keys = {key: source for key, source in source_keys.items() if not key.startswith('backbone.inters.')}
    weights = {key: state_dict[source_key] for key, source_key in source_keys.items()}
    weights |= {f'data_preprocessor.{name}': torch.tensor(value).float() for name, value in preprocessor_args.items()}
    return ExternalCheckpoint(origin, weights, source_keys, preprocessor_args, test_cfg)


def _read_mmdet_settings(meta: dict[str, Any]) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Return the preprocessor arguments and ``test_cfg`` in the config text of MMDetection 3 or 2, if readable."""
    with contextlib.suppress(*MALFORMED_DATA_ERRORS):
        cfg = parse_config_text(meta.get('cfg') or meta['config'], 'model', 'img_norm_cfg', 'test_cfg')
        preprocessor_args = convert_normalization(cfg['model'].get('data_preprocessor') or cfg['img_norm_cfg'])
        stored_test_cfg = cfg['model'].get('test_cfg') or cfg.get('test_cfg') or {}
        test_cfg = {key: cast(stored_test_cfg[key]) for key, cast in _TEST_CFG_TYPES.items() if key in stored_test_cfg}
        return preprocessor_args, test_cfg
    return None, {}
