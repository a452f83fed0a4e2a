"""Decide whether a run trains on tiles, and choose its ``model.tiling`` from the sizes of the objects."""

import math

import numpy as np
from mmengine.config import Config

from ..annotations.annotation_table import AnnotationTable
from ..data.size_config import check_size, find_crop_configs, get_crop_size, get_test_size
from ..spec import LEVEL_FACTOR, MAX_MAGNIFICATION, MAX_TILED_SIZE, Tiling
from ..utils.errors import InputError
from . import auto_size
from .provenance import fill_defaults, is_user_set

# Images are tiled if their objects need more than this multiple of the largest size that the preset would choose.
_MIN_SIZE_EXCESS = 1.25
# The side of a small object in network input pixels, for a preset without ``fit``.
_DEFAULT_OBJECT_SIDE = 32
# Corner pooling spans a whole tile, so tiles much larger than the training crops are less accurate. They are
# used only where a typical object would otherwise not fit in the overlap.
_MIN_TILE_SIZE = 512
_MAX_TILE_SIZE = 1024
# With this ratio of tile size to overlap, the tiles of all levels have under 1.5 times the pixels of the image.
_TILE_TO_OVERLAP_RATIO = 8
# The part of the overlap that an object cannot use, because a box near a tile's edge counts as truncated.
_OVERLAP_MARGIN = 16
# The limits of the fraction of crops that are taken from the coarser levels.
_COARSE_PROBS = (0.05, 0.5)


def _get_object_side(cfg: Config) -> float:
    return cfg.preset.get('fit', {}).get('object_side', _DEFAULT_OBJECT_SIDE)


def is_tiled_size(image_size: object) -> bool:
    return type(image_size) is int and image_size > auto_size.MAX_UNTILED_SIZE


def needs_tiles(cfg: Config, train_table: AnnotationTable) -> bool:
    """Return whether the objects are too small for any size of the preset, and the user has set none."""
    crops = find_crop_configs(cfg)
    has_default_sizes = crops and not any(is_user_set(crop, 'long_side') for crop in crops)
    preset_size = get_test_size(cfg)
    if not has_default_sizes or not preset_size or auto_size.find_user_image_size(cfg) or 'tiling' in cfg.model:
        return False
    max_size = cfg.preset.fit.sizes[1] if 'fit' in cfg.preset else 2 * preset_size
    return auto_size.compute_needed_size(train_table, _get_object_side(cfg)) > _MIN_SIZE_EXCESS * max_size


def compute_small_side(train_table: AnnotationTable) -> float:
    """Return the side of a small object, in image pixels."""
    return auto_size.compute_balanced_quantile(train_table, train_table.get_object_sides(), auto_size.SMALL_QUANTILE)


def convert_size_to_magnification(train_table: AnnotationTable, image_size: int) -> float:
    """Return the magnification at which the median image has the long side ``image_size``."""
    check_size(image_size, MAX_TILED_SIZE)
    native_size = auto_size.get_native_size(train_table)
    if image_size > MAX_MAGNIFICATION * native_size:
        raise InputError(
            f"size must be at most {MAX_MAGNIFICATION} times the images' long side of {native_size:.0f}, "
            f'got {image_size}.'
        )
    return image_size / native_size


def fill_tiling(cfg: Config, train_table: AnnotationTable) -> None:
    """Fill in the keys of ``model.tiling`` and the crop settings that the user has not set."""
    cfg.model.setdefault('tiling', {})
    tiling_cfg = cfg.model.tiling
    needed_scale = auto_size.compute_needed_scale(train_table, compute_small_side(train_table), _get_object_side(cfg))
    fill_defaults(tiling_cfg, magnification=round(needed_scale, 3))
    magnification = Tiling.from_dict(dict(magnification=tiling_cfg['magnification'])).magnification
    long_sides = magnification * auto_size.get_long_sides(train_table)
    large_side = auto_size.compute_balanced_quantile(train_table, long_sides, auto_size.LARGE_QUANTILE)
    crops = find_crop_configs(cfg)
    if 'fit' in cfg.preset:
        for crop in crops:
            fill_defaults(crop, size=auto_size.fit_crop_to_object(large_side, cfg.preset.fit))

    size = auto_size.round_to_divisor(_TILE_TO_OVERLAP_RATIO * (np.median(long_sides) + _OVERLAP_MARGIN))
    size = min(max(size, _MIN_TILE_SIZE), _MAX_TILE_SIZE)
    fill_defaults(tiling_cfg, size=size, max_object_side=get_crop_size(cfg) or size)
    fill_defaults(tiling_cfg, overlap=max(tiling_cfg['size'] // _TILE_TO_OVERLAP_RATIO, 2 * _OVERLAP_MARGIN))
    tiling = Tiling.from_dict(tiling_cfg)
    max_long_side = magnification * train_table.sizes.max()
    fill_defaults(tiling_cfg, levels=_count_levels(tiling, long_sides.max(), max_long_side))
    weights = auto_size.get_class_weights(train_table)
    coarse_fraction = float(np.average(long_sides > tiling.max_object_side, weights=weights))
    for crop in crops:
        fill_defaults(crop, coarse_prob=round(min(_COARSE_PROBS[0] + coarse_fraction, _COARSE_PROBS[1]), 2))


def _count_levels(tiling: Tiling, object_side: float, image_side: float) -> int:
    """Return the number of levels on whose last the largest object is certain to lie within a tile and a crop.

    Further levels would only add false positives. Both sides are in network input pixels on the finest level.
    """
    scale_for_overlap = object_side / max(tiling.overlap - _OVERLAP_MARGIN, 1)
    scale_for_one_tile = image_side / tiling.size
    scale = max(min(scale_for_overlap, scale_for_one_tile), object_side / tiling.max_object_side, 1)
    return 1 + math.ceil(math.log(scale, LEVEL_FACTOR))
