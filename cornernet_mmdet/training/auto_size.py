"""Choose the image size and the training crop size from the sizes of a dataset's objects.

An image size is the long side to which images are resized. ``fit_cfg`` is a config's ``preset.fit``.
"""

import math

import numpy as np
from mmengine.config import Config, ConfigDict
from numpy.typing import NDArray

from ..annotations.annotation_table import AnnotationTable
from ..data.size_config import apply_size, check_size, find_crop_configs, get_test_size
from ..utils.config_search import find_configs, get_long_side
from ..utils.errors import InputError
from .provenance import fill_defaults, get_user_value, is_user_set

_SIZE_DIVISOR = 32
# The quantiles of the object sides that define a small and a large object.
SMALL_QUANTILE = 0.2
LARGE_QUANTILE = 0.9
# The crop size divided by the side of a large object. With this margin, most crops contain both of its corners.
_CROP_TO_OBJECT_RATIO = 1.25
# Below this side in pixels, which is three heatmap cells, the two corners of an object are hard to separate.
_MIN_OBJECT_SIDE = 12
_MAX_UPSCALE_FACTOR = 1.5
#: A larger ``--size`` gives a tiled model.
MAX_UNTILED_SIZE = 2048
# A larger photo with this many objects is a wide view. A preset's minimum size, which gives large objects in ordinary
# images their detail, does nothing for it. So it is reduced only to _WIDE_VIEW_SCALE, or until a large object has
# _WIDE_VIEW_LARGE_SIDE pixels.
_WIDE_VIEW_OBJECT_COUNT = 20
_WIDE_VIEW_SCALE = 0.5
_WIDE_VIEW_LARGE_SIDE = 256


def round_to_divisor(size: float) -> int:
    return _SIZE_DIVISOR * round(float(size) / _SIZE_DIVISOR)


def _round_up_to_divisor(size: float) -> int:
    return _SIZE_DIVISOR * math.ceil(size / _SIZE_DIVISOR)


def _compute_relative_sides(table: AnnotationTable, object_sides: NDArray[np.floating]) -> NDArray[np.floating]:
    """Divide ``object_sides``, one per non-crowd box of ``table``, by the long side of each box's image."""
    return object_sides / table.sizes.max(1)[table.image_indices[~table.crowd]]


def get_class_weights(table: AnnotationTable) -> NDArray[np.float64]:
    """Return a weight for each non-crowd box, with which every class has the same total weight, as in AP."""
    labels = table.labels[~table.crowd]
    return 1 / np.bincount(labels)[labels]


def compute_balanced_quantile(table: AnnotationTable, values: NDArray[np.floating], quantile: float) -> float:
    """Return a quantile of ``values``, one per non-crowd box, under :func:`get_class_weights`."""
    order = np.argsort(values)
    cumulative_weights = np.cumsum(get_class_weights(table)[order])
    return float(values[order[np.searchsorted(cumulative_weights, quantile * cumulative_weights[-1])]])


def get_long_sides(table: AnnotationTable) -> NDArray[np.float64]:
    """Return the long side of each non-crowd box."""
    return (table.boxes[:, 2:] - table.boxes[:, :2]).max(1)[~table.crowd]


def compute_needed_scale(table: AnnotationTable, small_side: float, object_side: float) -> float:
    """Return the factor that takes a small object of ``table`` from ``small_side`` to ``object_side`` pixels.

    Upscaling costs time and adds little, so the factor exceeds 1 only for objects below ``_MIN_OBJECT_SIDE`` pixels.
    """
    max_useful_scale = min(max(_MIN_OBJECT_SIDE / small_side, 1), _MAX_UPSCALE_FACTOR)
    scale = min(object_side / small_side, max_useful_scale)
    object_counts = np.bincount(table.image_indices[~table.crowd], minlength=len(table.paths))
    if get_native_size(table) > MAX_UNTILED_SIZE and np.median(object_counts) >= _WIDE_VIEW_OBJECT_COUNT:
        large_side = compute_balanced_quantile(table, get_long_sides(table), LARGE_QUANTILE)
        scale = max(scale, min(_WIDE_VIEW_LARGE_SIDE / large_side, _WIDE_VIEW_SCALE))
    return scale


def get_native_size(table: AnnotationTable) -> float:
    """Return the median long side of the images."""
    return float(np.median(table.sizes.max(1)))


def compute_small_side_ratio(table: AnnotationTable) -> float:
    """Return the side of a small object, divided by the long side of its image."""
    return compute_balanced_quantile(table, _compute_relative_sides(table, table.get_object_sides()), SMALL_QUANTILE)


def compute_needed_size(table: AnnotationTable, object_side: float) -> float:
    """Return the image size that results from :func:`compute_needed_scale`."""
    native_size = get_native_size(table)
    return native_size * compute_needed_scale(table, compute_small_side_ratio(table) * native_size, object_side)


def choose_image_size(train_table: AnnotationTable, fit_cfg: ConfigDict) -> int:
    """Return the image size at which a small object has ``fit_cfg.object_side`` pixels, within ``fit_cfg.sizes``."""
    min_size, max_size = fit_cfg.sizes
    return max(min_size, round_to_divisor(min(compute_needed_size(train_table, fit_cfg.object_side), max_size)))


def _adapt_preset_size(train_table: AnnotationTable, preset_size: int) -> int:
    """Return the image size for a preset without ``fit``.

    ``preset_size`` is increased until 90% of the objects have ``_MIN_OBJECT_SIDE`` pixels, but at most doubled, and
    not beyond the images' native size.
    """
    small_side_ratio = float(np.percentile(_compute_relative_sides(train_table, train_table.get_object_sides()), 10))
    native_size = get_native_size(train_table)
    return max(preset_size, round_to_divisor(min(_MIN_OBJECT_SIDE / small_side_ratio, native_size, 2 * preset_size)))


def fit_crop_to_object(large_side: float, fit_cfg: ConfigDict) -> int:
    """Return the smallest crop size that contains a large object, because smaller crops train more images per second.

    The result is between ``fit_cfg.min_crop`` and twice that.
    """
    return max(fit_cfg.min_crop, round_to_divisor(min(_CROP_TO_OBJECT_RATIO * large_side, 2 * fit_cfg.min_crop)))


def choose_crop_size(train_table: AnnotationTable, image_size: int, fit_cfg: ConfigDict) -> int:
    """Return the result of :func:`fit_crop_to_object` at ``image_size``, but at most the padded ``image_size``."""
    side_ratios = _compute_relative_sides(train_table, get_long_sides(train_table))
    large_side = image_size * compute_balanced_quantile(train_table, side_ratios, LARGE_QUANTILE)
    return min(fit_crop_to_object(large_side, fit_cfg), _round_up_to_divisor(image_size))


def count_covering_crops(table: AnnotationTable, image_size: int, crop_size: int) -> float:
    """Return the total area of the resized images, divided by the area of one crop."""
    aspect_ratios = table.sizes.min(1) / table.sizes.max(1)
    return float(aspect_ratios.sum() * (image_size / crop_size) ** 2)


def find_user_image_size(cfg: Config) -> int | None:
    """Return the image size that the user has set in a pipeline. The val pipeline takes precedence."""
    sizes = []
    for key in ('val_dataloader', 'train_dataloader', 'test_dataloader'):
        sizes += [get_user_value(crop, 'long_side') for crop in find_configs(cfg.get(key), 'RandomScaledCrop')]
        resizes = find_configs(cfg.get(key), 'Resize')
        sizes += [get_long_side(resize) for resize in resizes if is_user_set(resize, 'scale')]
    return next(filter(None, sizes), None)


def _fill_crops(cfg: Config, train_table: AnnotationTable, image_size: int) -> None:
    fit_cfg = cfg.preset.get('fit')
    for crop in find_crop_configs(cfg):
        fill_defaults(crop, long_side=image_size)
        long_side = crop['long_side'] or image_size
        if fit_cfg:
            fill_defaults(crop, size=choose_crop_size(train_table, long_side, fit_cfg))
        elif 'size' in crop:  # a crop far larger than the image would be mostly padding
            fill_defaults(crop, size=min(crop['size'], _round_up_to_divisor(long_side)))


def _fill_resizes(cfg: Config, image_size: int) -> None:
    """Scale the first ``Resize`` of each test pipeline to ``image_size``. TTA's other scales keep their ratio to it."""
    for key in ('val_dataloader', 'test_dataloader', 'tta_pipeline'):
        resizes = [resize for resize in find_configs(cfg.get(key), 'Resize') if resize.get('scale')]
        long_sides = [get_long_side(resize) or image_size for resize in resizes]
        for resize, long_side in zip(resizes, long_sides, strict=True):
            scaled_side = round(long_side * image_size / long_sides[0])
            fill_defaults(resize, scale=(scaled_side, scaled_side))


def set_image_size(cfg: Config, train_table: AnnotationTable, image_size: int) -> None:
    """Write ``image_size`` into every pipeline, over the user's values too, and fit the default crop sizes to it."""
    check_size(image_size)
    cfg.size = image_size
    for crop in find_crop_configs(cfg):
        crop['long_side'] = image_size
    _fill_crops(cfg, train_table, image_size)
    apply_size(cfg)


def fill_sizes(cfg: Config, train_table: AnnotationTable) -> None:
    """Fill in the image and crop sizes that the user has not set.

    An image size that the user set in one pipeline applies to all of them. Without one, it is chosen from the data.
    """
    image_size = find_user_image_size(cfg)
    preset_size = get_test_size(cfg)
    has_default_crop = any(not is_user_set(crop, 'long_side') for crop in find_crop_configs(cfg))
    if not image_size and preset_size and has_default_crop:
        if fit_cfg := cfg.preset.get('fit'):
            image_size = choose_image_size(train_table, fit_cfg)
        else:
            image_size = _adapt_preset_size(train_table, preset_size)
    if not image_size:  # the user's pipeline resizes with another transform, or not at all
        if not preset_size:
            for crop in find_crop_configs(cfg):
                fill_defaults(crop, long_side=None)
        return
    if image_size > cfg.preset.get('max_size', math.inf):
        raise InputError(
            f'The long side in the pipelines must be at most {cfg.preset.max_size} for {cfg.preset.name}, got '
            f'{image_size}: its run time is quadratic in the pixel count. Use --size {image_size}, which tiles images.'
        )
    _fill_crops(cfg, train_table, image_size)
    _fill_resizes(cfg, image_size)
