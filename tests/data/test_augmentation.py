"""``RandomScaledCrop`` and ``ColourJitter``."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures.bbox import HorizontalBoxes

from cornernet_mmdet.data import ColourJitter, RandomScaledCrop

from ..scripted_model import draw_white_rectangle


def apply_crop(image, boxes, crowd_flags=None, **settings):
    """Apply ``RandomScaledCrop(**settings)``. Each box's label is its index."""
    results = dict(
        img=image,
        gt_bboxes=HorizontalBoxes(torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)),
        gt_bboxes_labels=np.arange(len(boxes)),
        gt_ignore_flags=np.array(crowd_flags or [False] * len(boxes), bool),
    )
    return RandomScaledCrop(**settings)(results)


def find_white_box(image):
    rows, columns = np.nonzero(image[..., 0] > 150)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.fixture
def fixed_window(monkeypatch):
    """Makes every crop take the top-left 100 x 100 pixels."""
    monkeypatch.setattr(RandomScaledCrop, '_sample_window', lambda *_: (np.array([0, 0]), 100))


@pytest.mark.parametrize('size, box', [((640, 480), [630, 100, 650, 120]), ((4000, 3000), [10, 10, 50, 50])])
def test_crop_always_contains_single_box_at_edge(size, box):
    image = draw_white_rectangle(*size, box)
    for _ in range(30):
        results = apply_crop(image, [box])
        assert results['img'].shape == (511, 511, 3)
        assert results['gt_bboxes'].tensor[0].tolist() == pytest.approx(find_white_box(results['img']), abs=1.01)


def test_crop_keeps_partial_box_whose_center_is_outside(fixed_window):
    partial_box = [90, 20, 290, 60]
    image = draw_white_rectangle(300, 300, partial_box)
    results = apply_crop(image, [[200, 200, 250, 250], partial_box], [False, True], size=200)
    assert results['gt_bboxes'].tensor.tolist() == [[180, 40, 200, 120]]
    assert results['gt_bboxes_labels'].tolist() == [1]
    assert results['gt_ignore_flags'].tolist() == [True]


@given(st.integers(0, 2**31), st.integers(1, 400), st.integers(1, 400), st.sampled_from([None, 96]), st.data())
def test_cropped_box_matches_its_pixels(seed, width, height, long_side, data):
    np.random.seed(seed)
    left = data.draw(st.integers(0, width - 1))
    top = data.draw(st.integers(0, height - 1))
    right = data.draw(st.integers(left + 1, width))
    bottom = data.draw(st.integers(top + 1, height))
    box = [left, top, right, bottom]
    image = draw_white_rectangle(width, height, box)
    results = apply_crop(image, [box], size=64, long_side=long_side, pad_value=(0, 0, 0))
    ((x1, y1, x2, y2),) = results['gt_bboxes'].tensor.tolist()
    assert results['img'].shape == (64, 64, 3)
    assert 0 <= x1 < x2 <= 64
    assert 0 <= y1 < y2 <= 64
    if min(x2 - x1, y2 - y1) >= 3 and min(right - left, bottom - top) >= 4:
        tolerance = 1 + 0.2 * 160 / max(width, height)
        assert find_white_box(results['img']) == pytest.approx([x1, y1, x2, y2], abs=tolerance)


def test_ratios_set_crop_scale():
    box = [28, 28, 36, 36]
    image = draw_white_rectangle(64, 64, box)
    crops = [apply_crop(image, [box], size=120, ratios=(0.6, 1.2)) for _ in range(30)]
    assert {round(results['gt_bboxes'].widths.item()) for results in crops} == {13, 7}


@given(st.integers(20, 400), st.integers(20, 400), st.integers(0, 2**31))
def test_inside_crop_pads_only_small_images(width, height, seed):
    np.random.seed(seed)
    image = np.full((height, width, 3), 255, np.uint8)
    results = apply_crop(image, [[0, 0, 8, 8]], size=100, ratios=[1], inside=True, focus=1)
    assert (results['img'][..., 0] == 255).sum() == min(width, 100) * min(height, 100)
    assert len(results['gt_bboxes']) == 1


def test_min_visible_drops_small_fragments_except_crowds(fixed_window):
    boxes = [[90, 0, 190, 50], [80, 0, 180, 50], [90, 0, 190, 50]]
    results = apply_crop(np.zeros((300, 300, 3), np.uint8), boxes, [False, False, True], size=100, min_visible=0.15)
    assert results['gt_bboxes_labels'].tolist() == [1, 2]


@given(st.integers(0, 999), st.integers(1, 6))
def test_by_centre_keeps_exactly_boxes_with_visible_centers(seed, box_count):
    np.random.seed(seed)
    image = np.zeros((300, 400, 3), np.uint8)
    centers = np.random.permutation([(x, y) for x in range(41, 400, 80) for y in range(41, 300, 70)])[:box_count]
    for label, (x, y) in enumerate(centers):
        image[y, x] = label + 1
    boxes = HorizontalBoxes(np.hstack([centers - 40, centers + 41]).astype(np.float32))
    transform = RandomScaledCrop(100, ratios=[1], by_centre=True)
    results = transform(dict(img=image, gt_bboxes=boxes, gt_bboxes_labels=np.arange(box_count)))
    visible_markers = set(np.unique(results['img'])) & set(range(1, 7))
    assert visible_markers
    assert set(results['gt_bboxes_labels'] + 1) == visible_markers


@pytest.mark.parametrize('shape, dtype', [((50, 70), np.uint8), ((50, 70, 1), np.uint8), ((50, 70, 3), np.float32)])
def test_augmentation_accepts_gray_and_float_images_without_boxes(shape, dtype):
    results = ColourJitter()(apply_crop(np.full(shape, 9, dtype), [], size=32))
    assert results['img'].shape == (32, 32, 3)
    assert results['img'].dtype == dtype
    assert len(results['gt_bboxes']) == 0


def test_color_jitter_applies_brightness_then_contrast_then_saturation(monkeypatch):
    monkeypatch.setattr(np.random, 'uniform', lambda *_: np.array([0.2, -0.3, 0.4]))
    image = np.random.randint(60, 160, (4, 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    gray_weights = np.array([0.114, 0.587, 0.299])
    expected = image * 1.2
    expected = 0.7 * expected + 0.3 * (expected @ gray_weights).mean()
    expected = 1.4 * expected - 0.4 * (expected @ gray_weights)[..., None]
    assert np.abs(ColourJitter(lighting=0)(dict(img=image))['img'] - expected).max() < 1


def test_lighting_follows_principal_components_of_coco():
    jitter = ColourJitter(strength=0)
    image = np.full((1, 1, 3), 128, np.float32)
    colors = np.array([jitter(dict(img=image))['img'][0, 0] for _ in range(3000)]) / 255
    assert np.sqrt(np.linalg.eigvalsh(np.cov(colors.T))) == pytest.approx([0.00034, 0.00182, 0.02142], rel=0.06)
