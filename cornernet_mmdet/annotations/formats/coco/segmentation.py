"""Bounding boxes of COCO segmentations: polygons and run-length encodings (RLE)."""

from typing import Any

import numpy as np

from ..bounding_boxes import Box, enclose_mask_runs, enclose_points


def enclose_segmentation(segmentation: list[Any] | dict[str, Any]) -> Box:
    """Return the bounding box of a list of polygons, one flat polygon, or a compressed or uncompressed RLE."""
    if isinstance(segmentation, list):
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return enclose_points(point for polygon in polygons for point in zip(polygon[::2], polygon[1::2], strict=True))
    height, width = map(int, segmentation['size'])
    counts = segmentation['counts']
    lengths = np.array(_decompress_counts(counts) if isinstance(counts, str) else counts, np.int64)
    if min(height, width) <= 0 or (lengths < 0).any() or lengths.sum() != height * width:
        raise ValueError(f'segmentation.counts must be non-negative and cover segmentation.size={[height, width]}')
    # The runs alternate between background and foreground, in column-major order.
    runs = lengths.cumsum()[: len(lengths) // 2 * 2].reshape(-1, 2)
    y1, x1, y2, x2 = enclose_mask_runs(runs, height) or (0, 0, 0, 0)
    return x1, y1, x2, y2


def _decompress_counts(text: str) -> list[int]:
    """Decode a compressed RLE. pycocotools is not used, because it corrupts memory on malformed input.

    A count is a signed little-endian integer with five bits in each character, whose sixth bit is a continuation flag.
    From the fourth count on, the stored value is the difference from the count two positions earlier.
    """
    counts: list[int] = []
    value = bit_count = 0
    for character in text:
        has_more, digit = divmod(ord(character) - ord('0'), 32)
        value += digit << bit_count
        bit_count += 5
        if bit_count > 64:
            raise ValueError('segmentation.counts has a count of more than 64 bits')
        if not has_more:
            if digit >= 16:
                value -= 1 << bit_count
            counts.append(value + counts[-2] if len(counts) > 2 else value)
            value = bit_count = 0
    return counts
