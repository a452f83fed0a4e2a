"""Tile an image that covers a wider field of view than training did, for a model that fits images to a size.

Such a model cannot tell a wider view from a sharper photo by the image's size, so it compares the scores of both
readings. A model with a ``Tiling`` needs none of this. Lengths are in the pixels of the full image.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ..spec import ModelSpec
from ..tiling.grid import EDGE_MARGIN, TileGrid, TileIndex
from ..tiling.pyramid import DetectTiles
from ..utils.box_predictions import BoxPredictions

_MIN_TILE_SIDE = 16
_MIN_OVERLAP_FRACTION = 0.25
_MAX_OVERLAP_FRACTION = 0.5
# The longest side (in tiles) and the largest aspect ratio assumed for the training images of a model without a profile.
_DEFAULT_LONGEST_SIDE_IN_TILES = 4
_DEFAULT_MAX_ASPECT_RATIO = 3
# An image is oversized if its long side is at least this multiple of the longest side in training.
_MIN_OVERSIZE_RATIO = 2
# An image is a strip if both its long side and its aspect ratio are at least this multiple of the maximum in training.
_MIN_STRIP_RATIO = 2
#: If the full view of an oversized image has a box with this score, the image is assumed to show the usual field of
#: view at a higher resolution, and tiles are not tried.
SKIP_TILING_SCORE = 0.75
_PROBE_TILE_COUNT = 5
# Tiles of a high-resolution photo give a few false boxes with low scores. Tiles of a wide field of view give either a
# clearly higher top score than the full view, or a similar top score and many more boxes.
_MIN_SCORE_GAIN = 0.15
_MIN_RELATIVE_SCORE_GAIN = 0.3  # times the full view's top score; the smaller of the two gains applies
_MAX_SCORE_LOSS = 0.1
_MIN_EXCESS_SCORE_RATIO = 2
# A weak model gives equally many low-scoring boxes at any scale, so the box count is not sufficient. If no tile has a
# box with _MIN_RELIABLE_SCORE, the tiles' mean top score must also be _MIN_TOP_SCORE_RATIO times the full view's.
_MIN_RELIABLE_SCORE = 0.5
_TOP_SCORE_COUNT = 5
_MIN_TOP_SCORE_RATIO = 1.05


def has_wide_field_of_view(
    probe_views: Sequence[BoxPredictions], tile_count: int, full_view: BoxPredictions, score_thr: float
) -> bool:
    """Return whether an image covers a wider field of view than the training images, and so benefits from tiles.

    Args:
        probe_views: The predictions on a sample of the tiles.
        tile_count: The total number of tiles.
        full_view: The predictions on the full image.
        score_thr: The model's score threshold. Lower scores have no effect, so the decision does not depend on the
            threshold that the user passes.
    """

    def sum_excess_scores(view: BoxPredictions, box_count: int | None = None) -> float:
        return float((view.scores[:box_count] - score_thr).clip(0).sum())

    def average_top_scores(view: BoxPredictions) -> float:
        return score_thr + sum_excess_scores(view, _TOP_SCORE_COUNT) / _TOP_SCORE_COUNT

    max_tile_score = max(view.max_score for view in probe_views)
    baseline_score = max(full_view.max_score, score_thr)
    score_gain = max_tile_score - baseline_score
    if score_gain >= min(_MIN_SCORE_GAIN, _MIN_RELATIVE_SCORE_GAIN * baseline_score):
        return True
    if score_gain < -_MAX_SCORE_LOSS:
        return False
    estimated_excess_score = sum(map(sum_excess_scores, probe_views)) * tile_count / len(probe_views)
    if estimated_excess_score <= _MIN_EXCESS_SCORE_RATIO * sum_excess_scores(full_view) + 1:
        return False
    if max_tile_score >= _MIN_RELIABLE_SCORE:
        return True
    return fmean(map(average_top_scores, probe_views)) >= _MIN_TOP_SCORE_RATIO * average_top_scores(full_view)


@dataclass
class AutoTiler:
    """Decides whether an image needs tiles, and runs the model on them."""

    spec: ModelSpec
    tile_side: int  # in network input pixels
    detect_crops: DetectTiles
    score_thr: float  # the model's threshold

    def predict_views(
        self, pixels: NDArray[np.uint8], full_view: BoxPredictions, force_tiles: bool
    ) -> list[BoxPredictions]:
        """Return the boxes of each tile and the oversized boxes of ``full_view``, or ``[full_view]`` without tiles."""
        height, width = pixels.shape[:2]
        size_ratio, elongation_ratio = self._compare_to_training_images(max(height, width), min(height, width))
        has_boxes = full_view.max_score >= self.score_thr
        if min(size_ratio, elongation_ratio) >= _MIN_STRIP_RATIO:
            # A strip whose full view has boxes may be a crop of a high-resolution photo, so it is probed first.
            force_tiles = force_tiles or not has_boxes
        elif not force_tiles and (size_ratio < _MIN_OVERSIZE_RATIO or full_view.max_score >= SKIP_TILING_SCORE):
            return [full_view]

        grid = self._build_grid((width, height))
        # If the full view has no boxes, a single object may be in any tile, so all tiles are probed.
        step = math.ceil(len(grid.tiles) / _PROBE_TILE_COUNT) if has_boxes else 1
        views = self._detect_tiles(pixels, grid, grid.tiles[step // 2 :: step])
        probe_views = list(views.values())
        if not force_tiles and not has_wide_field_of_view(probe_views, len(grid.tiles), full_view, self.score_thr):
            return [full_view]
        views |= self._detect_tiles(pixels, grid, [tile for tile in grid.tiles if tile not in views])
        return [*(views[tile] for tile in grid.tiles), full_view.select(~grid.find_contained_boxes(full_view.boxes))]

    def _compare_to_training_images(self, long_side: int, short_side: int) -> tuple[float, float]:
        """Return an image's long side and aspect ratio, each divided by its maximum in training."""
        if profile := self.spec.profile:
            max_side, max_aspect_ratio = profile.longest_side, profile.longest_aspect
        else:
            max_side, max_aspect_ratio = _DEFAULT_LONGEST_SIDE_IN_TILES * self.tile_side, _DEFAULT_MAX_ASPECT_RATIO
        return long_side / max_side, long_side / short_side / max_aspect_ratio

    def _build_grid(self, image_size: tuple[int, int]) -> TileGrid:
        profile = self.spec.profile
        side = max(round(self.tile_side / self.spec.magnification), _MIN_TILE_SIDE)
        margin = EDGE_MARGIN / self.spec.magnification
        large_object_side = profile.large_object * profile.usual_size[0] if profile else 0
        overlap_fraction = (large_object_side + 4 * margin) / side
        overlap_fraction = min(max(overlap_fraction, _MIN_OVERLAP_FRACTION), _MAX_OVERLAP_FRACTION)
        # An exported graph would enlarge a smaller tile to the model's size.
        return TileGrid(image_size, side, round(side * overlap_fraction), margin, shrinks=False)

    def _detect_tiles(
        self, pixels: NDArray[np.uint8], grid: TileGrid, tiles: Sequence[TileIndex]
    ) -> dict[TileIndex, BoxPredictions]:
        views = self.detect_crops([pixels[grid.get_slices(tile)] for tile in tiles])
        return {tile: grid.select_tile_boxes(tile, view) for tile, view in zip(tiles, views, strict=True)}
