"""Handle crowded images, which have more objects than the box limit (the maximum number of boxes per image).

``export/box_limits.py`` applies the rule of :func:`is_crowded` inside an ONNX graph.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..spec import raise_box_limit
from ..tiling.grid import TileGrid, TileIndex
from ..tiling.merging import merge_views
from ..utils.box_predictions import BoxPredictions

#: If even the weakest top-k corner has this score, the image has more objects than the box limit.
CROWDED_CORNER_SCORE = 0.15
#: An image is not crowded if ``box_limit * median_box_area > MAX_COVERAGE * image_area``.
MAX_COVERAGE = 3
_BOX_LIMIT_FACTOR = 4
# In a crowd, many top-k corners lack their opposite corner, so confident boxes fill only a fraction of the limit. In a
# dense crowd that fraction is lower still, but false pairs of strong corners fill all other slots, with scores of at
# least _DENSE_CROWD_SCORE_RATIO * score_thr.
_CROWD_FILL_FRACTION = 0.4
_DENSE_CROWD_FILL_FRACTION = 0.15
_DENSE_CROWD_SCORE_RATIO = 1 / 3
# The side of a region in successive attempts, as a fraction of the image's long side.
_REGION_SIDE_FRACTIONS = (0.6, 0.36, 0.22)
_REGION_OVERLAP_FRACTION = 1 / 3
_REGION_MARGIN_FRACTION = 0.005
# The gain of an attempt is its number of confident boxes divided by that of the previous result.
_MIN_GAIN_TO_ACCEPT = 1.1
_MIN_GAIN_TO_CONTINUE = 1.5


def get_next_box_limit(box_limit: int) -> int:
    """Return the limit with which to decode a crowded image again, or ``box_limit`` if it is already the maximum."""
    return raise_box_limit(box_limit, _BOX_LIMIT_FACTOR * box_limit)


def is_crowded(confident: BoxPredictions, corner_cutoff: float, box_limit: int, image_area: int) -> bool:
    """Return whether objects may have been missed because of ``box_limit``.

    Args:
        confident: The boxes whose score is at least the model's score threshold.
        corner_cutoff: The lowest score among the top-k corners.
        box_limit: The limit with which the boxes were decoded.
        image_area: The area of the image, in the coordinate frame of the boxes.
    """
    box_count = len(confident.scores)
    if box_count == 0 or (corner_cutoff < CROWDED_CORNER_SCORE and box_count < box_limit):
        return False
    return _has_small_objects(confident, box_limit, image_area)


def _has_small_objects(confident: BoxPredictions, box_limit: int, image_area: int) -> bool:
    median_area = np.median((confident.boxes[:, 2:] - confident.boxes[:, :2]).prod(1))
    return bool(box_limit * median_area <= MAX_COVERAGE * image_area)


def _is_likely_crowded(predictions: BoxPredictions, box_limit: int, score_thr: float, image_area: int) -> bool:
    """Estimate :func:`is_crowded` without the corner cutoff."""
    confident = predictions.select(predictions.scores >= score_thr)
    is_dense = (predictions.scores >= _DENSE_CROWD_SCORE_RATIO * score_thr).sum() >= box_limit
    min_fill_fraction = _DENSE_CROWD_FILL_FRACTION if is_dense else _CROWD_FILL_FRACTION
    if len(confident.scores) < min_fill_fraction * box_limit:
        return False
    return _has_small_objects(confident, box_limit, image_area)


def detect_by_region(
    detect: Callable[[NDArray[np.uint8]], BoxPredictions],
    pixels: NDArray[np.uint8],
    box_limit: int,
    score_thr: float,
    fill_color: Sequence[float],
) -> BoxPredictions:
    """Detect objects with a runtime that has a fixed box limit and does not report its corner cutoff.

    A crowded image is run once for each of several regions, with all other pixels set to ``fill_color``. Unlike a
    crop, this preserves the scale of the objects in a graph that resizes its input.

    Args:
        detect: Maps an image ``[H, W, 3]`` to its boxes, in that image's pixels.
        pixels: The image ``[H, W, 3]``.
        box_limit: The maximum number of boxes that ``detect`` returns.
        score_thr: The minimum score of a confident box.
        fill_color: The color of masked pixels, in the channel order of ``pixels``.
    """
    height, width = pixels.shape[:2]

    def detect_region(grid: TileGrid, tile: TileIndex) -> BoxPredictions:
        """Return the boxes that belong to one tile, in the image's pixels."""
        masked = np.full_like(pixels, fill_color)
        masked[grid.get_slices(tile)] = pixels[grid.get_slices(tile)]
        view = detect(masked)
        tile_boxes = view.boxes - np.array(grid.get_origin(tile) * 2, np.float32)
        return grid.select_tile_boxes(tile, view._replace(boxes=tile_boxes))

    full_view = detect(pixels)
    if not _is_likely_crowded(full_view, box_limit, score_thr, height * width):
        return full_view
    predictions = full_view
    long_side = max(height, width)
    for side_fraction in _REGION_SIDE_FRACTIONS:
        side = math.ceil(side_fraction * long_side)
        overlap = round(_REGION_OVERLAP_FRACTION * side)
        grid = TileGrid((width, height), side, overlap, _REGION_MARGIN_FRACTION * long_side)
        views = [detect_region(grid, tile) for tile in grid.tiles]
        merged = merge_views([*views, full_view.select(~grid.find_contained_boxes(full_view.boxes))])
        gain = (merged.scores >= score_thr).sum() / (predictions.scores >= score_thr).sum()
        if gain > _MIN_GAIN_TO_ACCEPT:
            predictions = merged
        if gain < _MIN_GAIN_TO_CONTINUE:
            break
    return predictions
