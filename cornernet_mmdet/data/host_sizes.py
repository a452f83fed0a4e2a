"""Scale the sizes in the pipelines of MMDetection's own configs."""

import math
from typing import Any

from mmengine.config import Config

from ..utils.config_search import find_configs, get_type_name

# Most necks need sides that are a multiple of this.
_SIZE_DIVISOR = 32
# The arguments that are lengths in pixels, by type. Those of the second table set the sides of the network's input.
_LENGTH_KEYS = dict(
    Resize=['scale'],
    RandomResize=['scale'],
    RandomChoiceResize=['scales'],
    RandomAffine=['border'],
    RandomShift=['max_shift_px'],
)
_INPUT_SIDE_KEYS = dict(
    Mosaic=['img_scale'],
    CachedMosaic=['img_scale'],
    MixUp=['img_scale'],
    CachedMixUp=['img_scale'],
    Pad=['size'],
    RandomCrop=['crop_size'],
    RandomCenterCropPad=['crop_size'],
    BatchSyncRandomResize=['random_size_range'],
    BatchFixedSizePad=['size'],
)


def _scale_lengths(value: Any, factor: float, divisor: int) -> Any:
    """Scale the integers in a nested ``value``, and round them up to ``divisor``. Floats are relative sizes."""
    if isinstance(value, list | tuple):
        return type(value)(_scale_lengths(item, factor, divisor) for item in value)
    return divisor * math.ceil(round(value * factor) / divisor) if isinstance(value, int) else value


def scale_host_sizes(setting: Any, factor: float) -> None:
    """Multiply the lengths of the transforms at any depth of ``setting`` by ``factor``, in place."""
    for keys_by_type, divisor in ((_LENGTH_KEYS, 1), (_INPUT_SIDE_KEYS, _SIZE_DIVISOR)):
        for type_name, keys in keys_by_type.items():
            for transform in find_configs(setting, type_name):
                transform.update(
                    {key: _scale_lengths(transform[key], factor, divisor) for key in keys if key in transform}
                )


def find_native_crop(cfg: Config) -> dict[str, Any] | None:
    """Return the ``RandomCenterCropPad`` with which CenterNet and CornerNet train on images at their own size."""
    return next(find_configs(cfg.get('train_dataloader'), 'RandomCenterCropPad'), None)


def insert_resize(pipeline: list[Any], size: int) -> None:
    """Make a training pipeline fit images to the long side ``size``, right after it has loaded their annotations."""
    names = list(map(get_type_name, pipeline))
    pipeline.insert(names.index('LoadAnnotations') + 1, dict(type='Resize', scale=(size, size), keep_ratio=True))
