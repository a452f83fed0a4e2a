"""Converting high-bit-depth images to the 8 bits per channel that the network takes."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..spec import PixelRange

_LEVEL_COUNT = 256
_SENSOR_BIT_DEPTHS = (10, 12, 14, 16)
# A dataset whose values span less than this fraction of its bit depth, as thermal images do, is contrast-stretched.
_MIN_USED_RANGE_FRACTION = 0.25
_SAMPLED_PIXEL_COUNT = 2**16
# Resampling leaves normalized floats slightly outside 0 to 1.
_MAX_OVERSHOOT = 0.1
# A negative minimum is a no-data value if its gap to the other values exceeds this multiple of their span.
_NO_DATA_GAP_RATIO = 2
# One value in this many may be a hot pixel, which does not count toward the range.
_VALUES_PER_HOT_PIXEL = 20_000


def _sample_values(pixels: NDArray[np.number]) -> NDArray[np.float64]:
    """Return the valid values on a regular grid over the image, or a single 0 if there are none."""
    stride = max(round((pixels.size / _SAMPLED_PIXEL_COUNT) ** 0.5), 1)
    return _remove_no_data(pixels[::stride, ::stride].ravel()).astype(np.float64)


def _remove_no_data(values: NDArray[np.number]) -> NDArray[np.number]:
    """Remove non-finite values and a no-data value such as -9999 from a flat array. An empty result becomes ``[0]``."""
    if values.dtype.kind == 'f':
        values = values[np.isfinite(values)]
    if not values.size:
        return np.zeros(1)
    minimum = float(values.min())
    if minimum < 0:
        larger_values = values[values > minimum]
        if larger_values.size:
            gap = float(larger_values.min()) - minimum
            span = float(larger_values.max()) - float(larger_values.min())
            if gap > _NO_DATA_GAP_RATIO * span > 0:
                return larger_values
    return values


def _estimate_image_range(pixels: NDArray[np.number]) -> PixelRange:
    """Return the smallest standard range (0 to 1, or a bit depth) that contains all values but a few hot pixels.

    If no standard range does, return the span of the values.
    """
    values = _remove_no_data(pixels.ravel())
    high_index = -1 - values.size // _VALUES_PER_HOT_PIXEL
    low = float(values.min())
    high = float(np.partition(values, high_index)[high_index])
    if pixels.dtype.kind == 'f' and low >= -_MAX_OVERSHOOT and high <= 1 + _MAX_OVERSHOOT:
        return 0.0, 1.0
    bit_depths = _SENSOR_BIT_DEPTHS if pixels.dtype == np.uint16 else (8, *_SENSOR_BIT_DEPTHS)
    for bit_depth in bit_depths:
        if low >= 0 and high < 2**bit_depth:
            return 0.0, float(2**bit_depth)
    if high <= low:  # a uniform image still needs a non-empty range
        high = low + max(abs(low), 1)
    return low, high


def estimate_dataset_range(images: Iterable[NDArray[np.number]]) -> PixelRange:
    """Return one range for all high-bit-depth ``images``, which preserves their relative brightness."""
    bounds = [(*_estimate_image_range(image), *np.percentile(_sample_values(image), [0.1, 99.9])) for image in images]
    low, _, used_low, _ = np.min(bounds, 0).tolist()
    _, high, _, used_high = np.max(bounds, 0).tolist()
    if 0 < used_high - used_low < _MIN_USED_RANGE_FRACTION * (high - low):
        return used_low, used_high
    return low, high


def invert_intensity(pixels: NDArray[np.number], pixel_range: PixelRange | None = None) -> NDArray[np.number]:
    """Convert an image in which 0 is white to one in which 0 is black.

    A 16-bit file may hold 10, 12 or 14 bits. Black is the maximum of the smallest bit depth that contains both the
    image and ``pixel_range``. The image alone is not enough, because a bright one has only small values.
    """
    if pixels.dtype == np.uint8:
        return 255 - pixels
    low, high = _estimate_image_range(pixels)
    if pixels.dtype == np.uint16:
        if pixel_range:
            high = max(high, pixel_range[1])
        black = next((2**bit_depth for bit_depth in _SENSOR_BIT_DEPTHS if high <= 2**bit_depth), 2**16) - 1
        return black - np.minimum(pixels, black)
    if low == 0 and high >= _LEVEL_COUNT:  # the range of a bit depth excludes its upper bound
        high -= 1
    return np.maximum(low + high - pixels, low)


def _is_visible_in_range(pixels: NDArray[np.number], pixel_range: PixelRange) -> bool:
    """Return False if ``pixel_range``, such as another camera's, would make the image mostly white or all black."""
    values = _sample_values(pixels)
    low, high = pixel_range
    return bool(np.median(values) <= high and values.max() >= low + (high - low) / _LEVEL_COUNT)


def convert_to_uint8(pixels: NDArray[np.number], pixel_range: PixelRange | None = None) -> NDArray[np.uint8]:
    """Scale ``pixels`` ``[H, W, ...]`` from ``pixel_range`` to 0..255. uint8 input is returned unchanged.

    The range is estimated from the image if ``pixel_range`` is ``None``, or if the image would not be visible in it.
    """
    if pixels.dtype == np.uint8:
        return pixels.astype(np.uint8, copy=False)
    if not pixel_range or not _is_visible_in_range(pixels, pixel_range):
        pixel_range = _estimate_image_range(pixels)
    low, high = pixel_range
    levels = pixels.astype(np.result_type(pixels.dtype, np.float32))
    with np.errstate(over='ignore'):  # a no-data value is often the largest float
        levels -= low
        levels *= _LEVEL_COUNT / (high - low)
    return np.nan_to_num(levels, copy=False).clip(0, _LEVEL_COUNT - 1, out=levels).astype(np.uint8)
