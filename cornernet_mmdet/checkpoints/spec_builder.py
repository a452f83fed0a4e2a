"""Build a model's spec from the config that trained it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor

from ..data.config_overrides import get_innermost_dataset, get_split_version
from ..data.flip_config import has_horizontal_flip
from ..models import DEFAULT_TEST_CFG
from ..models.data_preprocessor import read_pixel_statistics
from ..spec import MALFORMED_DATA_ERRORS, ModelSpec, Preprocessing, Tiling
from ..utils.errors import InputError
from .checkpoint_io import CheckpointDict, get_class_names
from .config_parser import parse_config_text

#: The config keys that a spec omits. They would read files or access the network, and the weights supersede them.
EXCLUDED_KEYS = ('init_cfg', 'pretrained', '_scope_')
# An hourglass with at least this many feature channels is fine-tuned with the preset of Hourglass-104.
_MIN_HG104_CHANNELS = 128


def build_spec_from_config(cfg: Mapping[str, Any], classes: Sequence[str], weights: dict[str, Tensor]) -> ModelSpec:
    """Build the spec of the model in ``cfg``, which may be any single-stage detector with a ``CornerHead``.

    Args:
        cfg: The config, as plain data. The image size comes from its val pipeline, or else from its test pipeline.
        classes: The class names, in label order.
        weights: The model's state dict. Its pixel statistics replace those of ``cfg``.
    """
    model = cfg['model']
    loader = cfg.get('val_dataloader') or cfg['test_dataloader']
    size, keep_ratio = _find_resize_size(get_innermost_dataset(loader['dataset'])['pipeline'])
    network = {name: _sanitize_config(model.get(name)) for name in ('backbone', 'neck', 'bbox_head')}
    imports = (cfg.get('custom_imports') or {}).get('imports') or ()
    if isinstance(imports, str):
        imports = [imports]
    return ModelSpec(
        classes=tuple(classes),
        preprocessing=Preprocessing(
            size, keep_ratio=keep_ratio, **_get_preprocessor_args(model) | read_pixel_statistics(weights)
        ),
        network=network | dict(fast=bool(model.get('fast', True))),
        decoding={key: value for key, value in (model.get('test_cfg') or {}).items() if key in DEFAULT_TEST_CFG},
        preset=(cfg.get('preset') or {}).get('name') or _infer_preset(network['backbone']),
        imports=tuple(name for name in imports if name != 'cornernet_mmdet'),
        split_version=get_split_version(cfg),
        tiling=Tiling.from_dict(model['tiling']) if model.get('tiling') else None,
    )


def build_spec_from_config_text(content: CheckpointDict) -> ModelSpec:
    """Build the spec of a checkpoint that stores none from its config text, which is parsed and not executed."""
    classes = get_class_names(content)
    if not classes:
        raise InputError('The checkpoint has no class names.')
    try:
        cfg = parse_config_text(content['meta']['cfg'], 'model', 'test_dataloader', 'custom_imports')
        return build_spec_from_config(cfg, classes, content['state_dict'])
    except InputError:
        raise
    except (*MALFORMED_DATA_ERRORS, RuntimeError):
        raise InputError('The checkpoint does not contain the config that training writes.') from None


def was_trained_without_flip(config_text: str) -> bool:
    """Return whether a checkpoint's config text has a training pipeline, and no horizontal flip in it."""
    with contextlib.suppress(*MALFORMED_DATA_ERRORS):
        stored_cfg = parse_config_text(config_text, 'train_dataloader')
        return bool(stored_cfg['train_dataloader']) and not has_horizontal_flip(stored_cfg)
    return False


def convert_normalization(mmdet_cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Convert MMDetection 3's ``DetDataPreprocessor`` or 2's ``Normalize`` config to our preprocessor's arguments."""
    mean = mmdet_cfg.get('mean') or [0] * 3
    std = mmdet_cfg.get('std') or [1] * 3
    swaps_channels = any(mmdet_cfg.get(key) for key in ('bgr_to_rgb', 'rgb_to_bgr', 'to_rgb'))
    return dict(mean=list(map(float, mean)), std=list(map(float, std)), bgr_to_rgb=swaps_channels)


def _get_preprocessor_args(model: Mapping[str, Any]) -> dict[str, Any]:
    preprocessor = _sanitize_config(model.get('data_preprocessor') or {})
    type_name = preprocessor.get('type', 'CornerDataPreprocessor').rpartition('.')[2]
    if type_name == 'DetDataPreprocessor':
        return convert_normalization(preprocessor)
    if type_name != 'CornerDataPreprocessor':
        raise InputError(
            f'model.data_preprocessor must be a CornerDataPreprocessor or a DetDataPreprocessor, got {type_name}. '
            'Only tools/test.py can run such a model.'
        )
    names = {field.name for field in fields(Preprocessing)} - {'size', 'keep_ratio'}
    args = {name: value for name, value in preprocessor.items() if name in names}
    if 'bgr_to_rgb' in args:
        args['bgr_to_rgb'] = bool(args['bgr_to_rgb'])
    return args


def _sanitize_config(setting: Any) -> Any:
    """Return a copy of ``setting`` without ``EXCLUDED_KEYS``, and with classes replaced by their registered names."""
    if isinstance(setting, Mapping):
        return {key: _sanitize_config(value) for key, value in setting.items() if key not in EXCLUDED_KEYS}
    if isinstance(setting, list):
        return list(map(_sanitize_config, setting))
    if isinstance(setting, tuple):
        return tuple(map(_sanitize_config, setting))
    if isinstance(setting, type):
        scope = 'cornernet_mmdet.' if setting.__module__.startswith('cornernet_mmdet.') else ''
        return scope + setting.__name__
    return setting


def _find_resize_size(pipeline: Sequence[Any]) -> tuple[tuple[int, int] | None, bool]:
    """Return the long and short side to which a test pipeline resizes images, or ``None``, and its ``keep_ratio``."""
    for transform in _sanitize_config(pipeline):
        if 'Resize' not in transform['type']:
            continue
        scale = transform.get('scale')
        keep_ratio = transform.get('keep_ratio')
        sides = [scale] if isinstance(scale, int) else list(map(int, scale or ()))
        if not scale or not (keep_ratio or len(set(sides)) == 1):
            raise InputError(
                f'The Resize in the test pipeline must have a scale, and keep_ratio=True unless that is square, got '
                f'{scale=} and {keep_ratio=}. Only tools/test.py can run such a model.'
            )
        return (max(sides), min(sides)), bool(keep_ratio)
    return None, True


def _infer_preset(backbone: dict[str, Any]) -> str:
    """Return the preset with the most similar backbone, for a config that names no preset."""
    if not backbone['type'].endswith('HourglassNet'):
        return 'r18'
    return 'hg104' if backbone.get('feat_channel', 256) >= _MIN_HG104_CHANNELS else 'tiny'
