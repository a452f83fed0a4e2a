"""Read the image sizes of a config's pipelines, and apply its top-level ``size`` to them."""

import math
from dataclasses import asdict
from typing import Any

from mmengine.config import Config

from ..spec import MAX_SIDE, MAX_SIZE, MIN_SIZE, Tiling
from ..utils.config_search import find_configs, get_long_side, get_type_name, list_pipeline_sizes
from ..utils.errors import InputError
from .config_overrides import get_innermost_dataset
from .host_sizes import find_native_crop, insert_resize, scale_host_sizes
from .transforms.augmentation import DEFAULT_CROP_SIZE

_CROP_SIZE_DIVISOR = 32
_HOST_RESIZE_TYPES = ('Resize', 'RandomResize', 'RandomChoiceResize')
# The image size for which a host's pipeline is tuned if it does not resize test images.
_COCO_LONG_SIDE = 640


def get_test_size(cfg: Config) -> int | None:
    """Return the long side to which validation resizes images, or ``None`` if it keeps their size."""
    resize = next(find_configs(cfg.get('val_dataloader') or cfg.get('test_dataloader'), 'Resize'), None)
    return get_long_side(resize) if resize else None


def find_crop_configs(cfg: Config) -> list[dict[str, Any]]:
    """Return the ``RandomScaledCrop`` configs of the training pipeline."""
    return list(find_configs(cfg.get('train_dataloader'), 'RandomScaledCrop'))


def get_crop_size(cfg: Config) -> int | None:
    """Return the side of the training crops, or ``None`` without a ``RandomScaledCrop``."""
    return next((crop.get('size', DEFAULT_CROP_SIZE) for crop in find_crop_configs(cfg)), None)


def get_tiling(cfg: Config) -> Tiling | None:
    """Return the validated ``model.tiling``, or ``None`` for a model that fits images to a size."""
    tiling_cfg = cfg.model.get('tiling')
    return Tiling.from_dict(tiling_cfg) if tiling_cfg else None


def check_size(size: Any, max_size: int = MAX_SIZE) -> None:
    """Raise an ``InputError`` unless ``size`` is a valid long side."""
    if type(size) is not int or not MIN_SIZE <= size <= max_size:
        raise InputError(f'size must be an integer from {MIN_SIZE} to {max_size}, got {size!r}.')


def apply_size(cfg: Config) -> None:
    """Make the train, val, test and TTA pipelines scale images to the long side ``cfg.size``, and then clear it.

    Without a size, a ``model.tiling`` is applied to them instead.
    """
    size = cfg.get('size')
    # A config may use the name for a variable of its own, such as size = (640, 640), to build its pipelines.
    is_variable = type(size) is not int and size in list_pipeline_sizes(cfg)
    if size is not None and not is_variable:
        check_size(size)
        _resize_pipelines(cfg, size)
        cfg.size = None
        cfg.model.pop('tiling', None)
    _apply_tiling(cfg)
    _align_max_side(cfg)


def _apply_tiling(cfg: Config) -> None:
    """Copy ``model.tiling`` to the training crops, and let the test pipelines pass images at their own size."""
    tiling = get_tiling(cfg)
    crops = find_crop_configs(cfg)
    for crop in crops:
        crop.pop('tiling', None)
    if not tiling:
        return
    if cfg.get('train_dataloader') and not crops:
        raise InputError('model.tiling needs a RandomScaledCrop in the training pipeline.')
    for crop in crops:
        crop.update(tiling=asdict(tiling), long_side=None)
    for key in ('val_dataloader', 'test_dataloader'):
        if cfg.get(key):
            dataset_cfg = get_innermost_dataset(cfg[key].dataset)
            dataset_cfg['pipeline'] = [step for step in dataset_cfg['pipeline'] if get_type_name(step) != 'Resize']


def _resize_pipelines(cfg: Config, size: int) -> None:
    previous_size = get_test_size(cfg)
    # A crop much larger than the image would be mostly padding.
    max_crop_size = math.ceil(size / _CROP_SIZE_DIVISOR) * _CROP_SIZE_DIVISOR
    names = [name for name in cfg if name.endswith(('_dataloader', '_pipeline')) and cfg[name]]
    for name in names:
        cfg[name] = _copy_unshared(cfg[name])  # val and test may share their transform configs
    crops = list(find_configs([cfg[name] for name in names], 'RandomScaledCrop'))
    for crop in crops:
        crop.update(long_side=size, size=min(crop.get('size', DEFAULT_CROP_SIZE), max_crop_size))
    is_host_pipeline = cfg.get('train_dataloader') and not find_crop_configs(cfg)
    if is_host_pipeline:
        _resize_host_training(cfg, size, previous_size)
    for name in names:
        section = cfg[name]
        if is_host_pipeline and name.startswith('train'):
            continue
        resizes = list(find_configs(section, 'Resize'))
        for resize in resizes:
            _rescale_resize(resize, size, previous_size)
        if previous_size:
            scale_host_sizes(list(find_configs(section, 'Pad')), size / previous_size)
        if not name.startswith('train') and not resizes:
            pipeline = section if isinstance(section, list) else section['dataset']['pipeline']
            pipeline.insert(1, dict(type='Resize', scale=(size, size), keep_ratio=True))


def _copy_unshared(setting: Any) -> Any:
    """Copy a nested config. Unlike with ``copy.deepcopy``, a dict that occurs twice becomes two dicts."""
    if isinstance(setting, dict):
        return {key: _copy_unshared(value) for key, value in setting.items()}
    return list(map(_copy_unshared, setting)) if isinstance(setting, list) else setting


def _resize_host_training(cfg: Config, size: int, previous_size: int | None) -> None:
    """Scale the augmentation of one of MMDetection's configs, in proportion to its test size."""
    has_resize = any(any(find_configs(cfg.train_dataloader, name)) for name in _HOST_RESIZE_TYPES)
    is_native = not previous_size and find_native_crop(cfg)
    if not has_resize or not (previous_size or is_native):
        raise InputError(
            f'size={size} needs a RandomScaledCrop in the training pipeline, or a Resize in both training and '
            "validation. Omit size, and edit the config's pipelines instead."
        )
    settings = [cfg.train_dataloader, cfg.get('custom_hooks'), cfg.model.get('data_preprocessor')]
    scale_host_sizes(settings, size / (previous_size or _COCO_LONG_SIDE))
    if is_native:
        insert_resize(get_innermost_dataset(cfg.train_dataloader.dataset).pipeline, size)


def _rescale_resize(resize: dict[str, Any], size: int, previous_size: int | None) -> None:
    """Change a ``Resize`` config in proportion to the test size, which goes from ``previous_size`` to ``size``."""
    if 'scale_factor' in resize:
        side = round(size * resize.pop('scale_factor'))
        resize['scale'] = (side, side)
    elif previous_size:
        scale = resize['scale']
        sides = scale if isinstance(scale, list | tuple) else (scale, scale)
        resize['scale'] = tuple(round(side * size / previous_size) for side in sides)


def _align_max_side(cfg: Config) -> None:
    """Keep training from using larger images than testing, which downscales them to the preprocessor's ``max_side``."""
    preprocessor = cfg.model.get('module', cfg.model).get('data_preprocessor') or {}
    if not str(preprocessor.get('type')).endswith('CornerDataPreprocessor'):
        return
    for crop in find_crop_configs(cfg):
        if 'max_side' not in preprocessor and (crop.get('long_side') or 0) > MAX_SIDE:
            preprocessor['max_side'] = crop['long_side']
        elif 'max_side' in preprocessor and not crop.get('long_side'):
            crop.setdefault('max_side', preprocessor['max_side'])
