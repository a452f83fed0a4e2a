"""The tile grid, and detection on the levels of an image pyramid."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.spec import Tiling
from cornernet_mmdet.tiling.grid import TileGrid
from cornernet_mmdet.tiling.merging import merge_views
from cornernet_mmdet.tiling.pyramid import compute_tiled_heatmaps, detect_in_tiles
from cornernet_mmdet.utils.box_predictions import BoxPredictions


@st.composite
def generate_box(draw, width, height, min_side=1):
    """Generate a box ``[1, 4]`` within an image."""
    x1 = draw(st.integers(0, width - min_side))
    y1 = draw(st.integers(0, height - min_side))
    x2 = min(x1 + draw(st.integers(min_side, width)), width)
    y2 = min(y1 + draw(st.integers(min_side, height)), height)
    return np.float32([[x1, y1, x2, y2]])


@given(st.tuples(st.integers(1, 900), st.integers(1, 900)), st.integers(40, 400), st.floats(0, 0.5))
def test_tiles_have_one_size_and_nearest_regions_partition_image(size, max_side, overlap_fraction):
    grid = TileGrid(size, max_side, int(max_side * overlap_fraction), 4)
    counts = np.zeros(size[::-1], int)
    for tile in grid.tiles:
        assert list(counts[grid.get_slices(tile)].shape[::-1]) == grid.tile_size
        counts[grid.get_nearest_slices(tile)] += 1
    assert max(grid.tile_size) <= max_side
    assert (counts == 1).all()


@given(generate_box(700, 330), st.sampled_from([25, 50, 80, 100]))
def test_grid_reports_object_of_any_size_and_position_once(box, overlap):
    grid = TileGrid((700, 330), 200, overlap, 4)
    full_view = BoxPredictions(box, np.float32([0.9]), np.zeros(1, int))
    views = [full_view.select(~grid.find_contained_boxes(box))]
    for tile in grid.tiles:
        visible_box = (box - np.float32(grid.get_origin(tile) * 2)).clip(0, grid.tile_size * 2).astype(np.float32)
        if (visible_box[0, 2:] > visible_box[0, :2]).all():
            views.append(grid.select_tile_boxes(tile, full_view._replace(boxes=visible_box)))
    assert merge_views(views).boxes.tolist() == box.tolist()


def detect_white_rectangles(tiles):
    """Act as a model that finds a white rectangle only if its long side is from 5 to 100 pixels."""
    views = []
    for tile in tiles:
        x, y, width, height = cv2.boundingRect((tile[..., 0] > 127).astype(np.uint8))
        view = BoxPredictions(np.float32([[x, y, x + width, y + height]]), np.float32([0.9]), np.zeros(1, int))
        views.append(view.select([5 <= max(width, height) <= 100]))
    return views


@given(generate_box(900, 500, min_side=30), st.sampled_from([0.5, 1, 1.5]))
def test_pyramid_finds_object_of_any_size_once(box, magnification):
    x1, y1, x2, y2 = box[0].astype(int)
    image = np.zeros((500, 900, 3), np.uint8)
    image[y1:y2, x1:x2] = 255
    tiling = Tiling(magnification, size=256, overlap=48, levels=4, max_object_side=90)
    boxes = detect_in_tiles(image, tiling, detect_white_rectangles).boxes
    assert boxes.shape == (1, 4)
    assert np.abs(boxes - box).max() <= 0.07 * max(x2 - x1, y2 - y1) + 2


@pytest.mark.parametrize('size', [(5120, 3840), (3000, 700), (1100, 1100)])
def test_all_levels_have_under_1_5_times_the_pixels(size):
    pixel_counts = []

    def count_pixels(tiles):
        pixel_counts.extend(tile[..., 0].size for tile in tiles)
        return detect_white_rectangles(tiles)

    detect_in_tiles(np.zeros((*size[::-1], 3), np.uint8), Tiling(1, size=512, overlap=64, levels=3), count_pixels)
    assert 1 < sum(pixel_counts) / np.prod(size) < 1.5


def test_heatmaps_are_stitched_in_image_coordinates():
    image = np.random.default_rng(0).integers(0, 256, (300, 500, 3), np.uint8)
    tiling = Tiling(1, size=128, overlap=32, levels=1)
    heatmaps = compute_tiled_heatmaps(image, tiling, lambda tile: np.float32(tile[..., :2]).transpose(2, 0, 1))
    np.testing.assert_array_equal(heatmaps, image[..., :2].transpose(2, 0, 1))
