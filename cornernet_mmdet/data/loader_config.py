"""Substitute this package's image loaders in a pipeline's config, before the pipeline is built.

Configs name mmcv's ``LoadImageFromFile``, because ``DetInferencer`` requires that name.
"""

import math
from collections.abc import Sequence
from typing import Any

from ..spec import Tiling
from ..utils.config_search import get_type_name
from .transforms.augmentation import DEFAULT_CROP_RATIOS, get_level_scales

# The cache rescales an image and its boxes, which makes no difference only if a RandomScaledCrop follows.
_CACHEABLE_TRANSFORMS = ['LoadImage', 'LoadAnnotations', 'RandomScaledCrop']


def substitute_image_loaders(
    pipeline: Sequence[Any], cache_gib: float = 0, block_directory: str | None = None
) -> list[Any]:
    """Return ``pipeline`` with ``LoadImage`` in place of each ``LoadImageFromFile`` that reads color images.

    Args:
        pipeline: The transforms' configs, which are not modified. Transforms that are already built are kept.
        cache_gib: If positive, ``LoadCachedImage`` with this capacity is used instead, provided that the pipeline
            starts with a uint8 loader, ``LoadAnnotations`` and a ``RandomScaledCrop`` with ``long_side``.
        block_directory: If set, ``LoadBlockImage`` is used instead where that crop has ``tiling``.
    """
    transforms = [_substitute_loader(transform) for transform in pipeline]
    if not _is_cacheable(transforms):
        return transforms
    crop = transforms[2]
    ratios = crop.get('ratios', DEFAULT_CROP_RATIOS)
    if crop.get('tiling'):
        if block_directory:
            scales = get_level_scales(Tiling.from_dict(crop['tiling']), ratios)
            transforms[0] = dict(type='cornernet_mmdet.LoadBlockImage', directory=block_directory, scales=scales)
    elif cache_gib and isinstance(crop.get('long_side'), int):
        long_side = math.ceil(crop['long_side'] / min(ratios))  # at which the smallest crop needs no upscaling
        transforms[0] = dict(type='cornernet_mmdet.LoadCachedImage', max_gib=cache_gib, long_side=long_side)
    return transforms


def _get_transform_name(transform: Any) -> str | None:
    return get_type_name(transform) if isinstance(transform, dict) else None


def _substitute_loader(transform: Any) -> Any:
    if _get_transform_name(transform) == 'LoadImageFromFile' and transform.get('color_type', 'color') == 'color':
        return dict(type='cornernet_mmdet.LoadImage', to_float32=transform.get('to_float32', False))
    return transform


def _is_cacheable(transforms: list[Any]) -> bool:
    if [_get_transform_name(transform) for transform in transforms[:3]] != _CACHEABLE_TRANSFORMS:
        return False
    loader, _, crop = transforms[:3]
    has_valid_ratios = min(crop.get('ratios', DEFAULT_CROP_RATIOS), default=0) > 0  # RandomScaledCrop rejects others
    return not loader.get('to_float32') and has_valid_ratios
