"""Bounding boxes of Label Studio's brush masks and bitmasks, in fractions of the image size."""

import base64
import io
from collections.abc import Iterator

import numpy as np
from PIL import PngImagePlugin

from ....image_io.header import MAX_PIXELS
from ..bounding_boxes import Box, enclose_mask_runs

_RGBA_CHANNELS = 4


def compute_bitmask_box(data_url: str | None) -> Box | None:
    """Return the box of a PNG that is transparent outside the object, or ``None`` if the mask is empty."""
    if not data_url:
        return None
    try:
        mask = PngImagePlugin.PngImageFile(io.BytesIO(base64.b64decode(data_url.partition(',')[2])))
        if mask.width * mask.height > MAX_PIXELS:
            raise ValueError(f'a bitmask is {mask.width}x{mask.height}; the limit is {MAX_PIXELS} pixels')
        bounds = mask.convert('RGBA').getbbox() if mask.has_transparency_data else None
    except (OSError, SyntaxError) as error:
        raise ValueError(f"a bitmask's imageDataURL is not a valid PNG ({error})") from None
    return _normalize_box(bounds, mask.size)


def compute_brush_box(rle: list[int] | None, size: tuple[int, int]) -> Box | None:
    """Return the box of a row-major run-length encoding of RGBA values, or ``None`` if the mask is empty."""
    width, height = size
    if not rle:
        return None
    runs = np.array(list(_decode_nonzero_runs(bytes(rle), width * height * _RGBA_CHANNELS)), np.int64).reshape(-1, 2)
    # Alpha is a pixel's last channel, so rounding both ends down gives the pixels whose alpha is in a run.
    return _normalize_box(enclose_mask_runs(runs // _RGBA_CHANNELS, width), size)


def _normalize_box(box: Box | None, size: tuple[int, int]) -> Box | None:
    if box is None:
        return None
    return box[0] / size[0], box[1] / size[1], box[2] / size[0], box[3] / size[1]


def _decode_nonzero_runs(data: bytes, expected_count: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop index of each run of non-zero values in Label Studio's bit stream.

    The header has the value count, the bits per value, and four bit widths for run lengths. Each packet has a repeat
    flag, the index of a bit width and its length, followed by one repeated value or by that many literal values.
    """
    bit_stream = io.StringIO(f'{int.from_bytes(data):0{8 * len(data)}b}')

    def read_bits(count: int) -> int:
        bits = bit_stream.read(count)
        if len(bits) < count:
            raise ValueError("a brush mask's rle is truncated")
        return int(bits, 2)

    value_count = read_bits(32)
    if value_count != expected_count:
        raise ValueError(
            f"a brush mask's rle has {value_count} values; expected original_width * original_height * "
            f'{_RGBA_CHANNELS} = {expected_count}'
        )
    value_width = read_bits(5) + 1
    length_widths = [read_bits(4) + 1 for _ in range(4)]
    start = 0
    while start < value_count:
        is_repeat, width_index = divmod(read_bits(3), len(length_widths))
        stop = min(start + read_bits(length_widths[width_index]) + 1, value_count)
        if not is_repeat:
            yield from ((index, index + 1) for index in range(start, stop) if read_bits(value_width))
        elif read_bits(value_width):
            yield start, stop
        start = stop
