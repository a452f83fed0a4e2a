"""Cover an image with overlapping tiles, and assign each box to one of them."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from ..utils.box_predictions import BoxPredictions

#: The column and row of a tile in a :class:`TileGrid`.
type TileIndex = tuple[int, int]

#: In network input pixels. A box within this distance of a tile's edge may be truncated.
EDGE_MARGIN = 4


class TileGrid:
    """The fewest tiles of one size that cover an image. All lengths are in the image's pixels.

    Args:
        image_size: The width and height of the image.
        max_side: The upper limit of a tile's width and height.
        overlap: The minimum overlap of adjacent tiles. An object that is no larger lies entirely within a tile.
        margin: A box within this distance of a tile's inner edge is treated as truncated.
        shrinks: Whether tiles are only as large as the overlap requires. Otherwise they have ``max_side`` if it fits.
    """

    def __init__(
        self, image_size: tuple[int, int], max_side: int, overlap: int, margin: float, shrinks: bool = True
    ) -> None:
        self._margin = margin
        self._overlap = overlap
        #: The width and height of every tile.
        self.tile_size: list[int] = []
        # The x coordinates of the columns, and the y coordinates of the rows.
        self._starts: list[NDArray[np.intp]] = []
        for length in image_size:
            count = max(math.ceil((length - overlap) / (max_side - overlap)), 1)
            side = math.ceil((length + (count - 1) * overlap) / count) if shrinks else min(max_side, length)
            self.tile_size.append(side)
            self._starts.append(np.arange(count) * (length - side) // max(count - 1, 1))
        column_count, row_count = map(len, self._starts)
        self.tiles: list[TileIndex] = list(itertools.product(range(column_count), range(row_count)))

    def get_origin(self, tile: TileIndex) -> tuple[int, int]:
        """Return the x and y of the tile's top-left corner."""
        column, row = tile
        return int(self._starts[0][column]), int(self._starts[1][row])

    def get_slices(self, tile: TileIndex) -> tuple[slice, slice]:
        """Return the rows and the columns of the tile's pixels."""
        x, y = self.get_origin(tile)
        return slice(y, y + self.tile_size[1]), slice(x, x + self.tile_size[0])

    def get_nearest_slices(self, tile: TileIndex) -> tuple[slice, slice]:
        """Return the rows and the columns of the pixels that are closer to this tile's center than to another's."""
        columns, rows = (slice(*self._get_borders(axis)[index : index + 2]) for axis, index in enumerate(tile))
        return rows, columns

    def select_tile_boxes(self, tile: TileIndex, view: BoxPredictions) -> BoxPredictions:
        """Convert a tile's boxes from tile to image coordinates, and keep those that belong to this tile.

        A box is dropped if it is truncated, or if it fits in the overlap and is closer to an adjacent tile's center.
        """
        boxes = view.boxes + np.array(self.get_origin(tile) * 2, np.float32)
        keep_mask = np.ones(len(boxes), bool)
        for axis, index in enumerate(tile):
            box_starts = boxes[:, axis]
            box_ends = boxes[:, axis + 2]
            centers = (box_starts + box_ends) / 2
            borders = self._get_borders(axis)
            is_nearest = (centers >= borders[index] - self._margin) & (centers <= borders[index + 1] + self._margin)
            exceeds_overlap = box_ends - box_starts > self._overlap - 4 * self._margin
            keep_mask &= self._is_inside_tile(boxes, axis, index, self._margin) & (is_nearest | exceeds_overlap)
        return view._replace(boxes=boxes).select(keep_mask)

    def find_contained_boxes(self, boxes: NDArray[np.floating]) -> NDArray[np.bool_]:
        """Return the mask of the ``boxes`` ``[N, 4]``, in image coordinates, that lie entirely within some tile."""
        is_contained = np.ones(len(boxes), bool)
        margin = 2 * self._margin
        for axis, starts in enumerate(self._starts):
            indices = (np.searchsorted(starts, boxes[:, axis] - margin, 'right') - 1).clip(0)
            is_contained &= self._is_inside_tile(boxes, axis, indices, margin)
        return is_contained

    def _get_borders(self, axis: int) -> list[int]:
        """Return the image's two edges, and between them the middles of the overlaps."""
        starts = self._starts[axis]
        side = self.tile_size[axis]
        return [0, *((starts[1:] + starts[:-1] + side) // 2).tolist(), int(starts[-1]) + side]

    def _is_inside_tile(
        self, boxes: NDArray[np.floating], axis: int, index: int | NDArray[np.intp], margin: float
    ) -> NDArray[np.bool_]:
        """Return whether each box is at least ``margin`` inside the inner edges of the column or row at ``index``."""
        start = self._starts[axis][index]
        last_index = len(self._starts[axis]) - 1
        is_after_start = (boxes[:, axis] >= start + margin) | (index == 0)
        is_before_end = (boxes[:, axis + 2] <= start + self.tile_size[axis] - margin) | (index == last_index)
        return is_after_start & is_before_end
