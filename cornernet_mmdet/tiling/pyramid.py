"""Run a model with a :class:`~cornernet_mmdet.spec.Tiling` on the tiles of each level of an image pyramid."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..image_io.resizing import rescale_image
from ..spec import Tiling
from ..utils.box_predictions import BoxPredictions
from .grid import EDGE_MARGIN, TileGrid, TileIndex
from .merging import merge_views

#: Maps BGR tiles ``[H, W, 3]`` of equal size to the boxes in each, in its own pixels, without resizing them.
type DetectTiles = Callable[[Sequence[NDArray[np.uint8]]], list[BoxPredictions]]

# The number of tiles that are passed to the model at once. It bounds the memory of enlarged tiles.
_CHUNK_SIZE = 24


class _Level(NamedTuple):
    """An image at one magnification. Above magnification 1 the tiles are enlarged, instead of the whole image."""

    pixels: NDArray[np.uint8]
    grid: TileGrid
    tile_scale: float  # network input pixels per pixel of the level
    box_scale: NDArray[np.float32]  # [4] pixels of the original image per pixel of the level, as x, y, x, y

    def crop_tile(self, tile: TileIndex) -> NDArray[np.uint8]:
        return rescale_image(self.pixels[self.grid.get_slices(tile)], self.tile_scale)


def _iterate_levels(pixels: NDArray[np.uint8], tiling: Tiling) -> Iterator[_Level]:
    image_extent = np.array(pixels.shape[1::-1] * 2, np.float32)
    level_scale = 1.0
    for magnification in tiling.level_magnifications:
        pixels = rescale_image(pixels, min(magnification, 1) / level_scale)
        level_scale = min(magnification, 1)
        tile_scale = magnification / level_scale
        size = pixels.shape[1], pixels.shape[0]
        max_side = int(tiling.size / tile_scale)
        grid = TileGrid(size, max_side, int(tiling.overlap / tile_scale), EDGE_MARGIN / tile_scale)
        yield _Level(pixels, grid, tile_scale, image_extent / np.array(size * 2, np.float32))


def count_tile_pixels(image_size: Sequence[int], tiling: Tiling) -> int:
    """Return about how many network input pixels the tiles of all levels have, for an image with these two sides."""
    pixel_count = 0
    for magnification in tiling.level_magnifications:
        width, height = (math.ceil(side * magnification) for side in image_size)
        grid = TileGrid((width, height), tiling.size, tiling.overlap, EDGE_MARGIN)
        pixel_count += len(grid.tiles) * math.prod(grid.tile_size)
    return pixel_count


def _detect_level(level: _Level, detect_tiles: DetectTiles) -> Iterator[BoxPredictions]:
    """Yield the boxes that belong to each tile, in the pixels of the original image."""
    for tiles in itertools.batched(level.grid.tiles, _CHUNK_SIZE):
        crops = list(map(level.crop_tile, tiles))
        crop_scale = np.array(level.grid.tile_size * 2, np.float32) / np.array(crops[0].shape[1::-1] * 2, np.float32)
        for tile, view in zip(tiles, detect_tiles(crops), strict=True):
            view = level.grid.select_tile_boxes(tile, view._replace(boxes=view.boxes * crop_scale))
            yield view._replace(boxes=view.boxes * level.box_scale)


def detect_in_tiles(pixels: NDArray[np.uint8], tiling: Tiling, detect_tiles: DetectTiles) -> BoxPredictions:
    """Return the boxes of a BGR image ``[H, W, 3]``, in its pixels and in descending order of score.

    A coarser level contributes only the boxes that no finer level can find: those that lie in none of its tiles, or
    that exceed ``tiling.max_object_side`` there.
    """
    views = []
    finer_levels: list[_Level] = []
    for level in _iterate_levels(pixels, tiling):
        for view in _detect_level(level, detect_tiles):
            for finer_level in finer_levels:
                boxes = view.boxes / finer_level.box_scale
                long_sides = (boxes[:, 2:] - boxes[:, :2]).max(1) * finer_level.tile_scale
                view = view.select(
                    (long_sides > tiling.max_object_side) | ~finer_level.grid.find_contained_boxes(boxes)
                )
            views.append(view)
        finer_levels.append(level)
    predictions = merge_views(views)
    return predictions._replace(boxes=np.minimum(predictions.boxes, np.array(pixels.shape[1::-1] * 2, np.float32)))


def compute_tiled_heatmaps(
    pixels: NDArray[np.uint8], tiling: Tiling, compute_heatmaps: Callable[[NDArray[np.uint8]], NDArray[np.float32]]
) -> NDArray[np.float32]:
    """Return the corner scores ``[2, H, W]`` of an image, maximized over the levels, given those of a tile."""
    heatmaps = np.zeros((2, *pixels.shape[:2]), np.float32)
    for level in _iterate_levels(pixels, tiling):
        level_heatmaps = np.zeros((2, *level.pixels.shape[:2]), np.float32)
        for tile in level.grid.tiles:
            x, y = level.grid.get_origin(tile)
            rows, columns = level.grid.get_nearest_slices(tile)
            for target, tile_heatmap in zip(level_heatmaps, compute_heatmaps(level.crop_tile(tile)), strict=True):
                resized = cv2.resize(tile_heatmap, level.grid.tile_size)
                target[rows, columns] = resized[rows.start - y : rows.stop - y, columns.start - x : columns.stop - x]
        for target, level_heatmap in zip(heatmaps, level_heatmaps, strict=True):
            np.maximum(target, cv2.resize(level_heatmap, pixels.shape[1::-1]), out=target)
    return heatmaps
