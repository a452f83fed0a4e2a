"""Heatmap, offset and verifier targets."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.keypoints.proposals import compute_box_targets
from cornernet_mmdet.keypoints.targets import compute_gaussian_radius
from cornernet_mmdet.models import CornerAssigner
from cornernet_mmdet.models.utils import pad_ground_truth

from ..helpers import make_instances, make_random_boxes, make_sample
from .assignment import assign_targets


def count_positive_cells(targets):
    return [(corner.heatmap == 1).sum() for corner in (targets.top_left, targets.bottom_right)]


@pytest.mark.parametrize('min_iou, expected', [(0.3, 2.261), (0.7, 0.817)])
def test_radius_matches_known_values(min_iou, expected):
    radius = compute_gaussian_radius(torch.tensor(10.0), torch.tensor(10.0), min_iou)
    assert radius.item() == pytest.approx(expected, abs=1e-3)
    assert assign_targets([8, 8, 48, 48], min_iou=min_iou).objects.radii.item() == math.floor(expected)


@given(st.integers(1, 200), st.integers(1, 200), st.floats(0.05, 0.95))
def test_box_shrunk_by_radius_has_min_iou(width, height, min_iou):
    radius = compute_gaussian_radius(*torch.tensor([width, height], dtype=torch.float64), min_iou).item()
    assert (width - 2 * radius) * (height - 2 * radius) / (width * height) == pytest.approx(min_iou)


@pytest.mark.parametrize('formula, sigma', [('(2r+1)/6', 5 / 6), ('r/3', 2 / 3)])
def test_gaussian_follows_sigma_formula(formula, sigma):
    row = assign_targets([16, 16, 56, 56], sigma=formula).top_left.heatmap[0, 0, 4]
    expected = [0, 0, *(math.exp(-(offset**2) / (2 * sigma**2)) for offset in range(-2, 3)), 0]
    assert row[:8].tolist() == pytest.approx(expected)


@pytest.mark.parametrize('sigma', ['(2r+1)/6', 'r/3'])
def test_zero_radius_gives_binary_heatmap(sigma):
    assert assign_targets([16, 16, 56, 56], radius=0, sigma=sigma).top_left.heatmap.unique().tolist() == [0, 1]


def test_fixed_radius_ignores_box_size():
    small, large = (assign_targets([16, 16, end, end], radius=2.5).top_left.heatmap for end in (20, 60))
    assert torch.equal(small, large)
    assert (small > 0).sum() == 25


def test_boxes_of_one_class_each_mark_a_cell():
    assert count_positive_cells(assign_targets([[8, 8, 32, 32], [16, 12, 60, 50]])) == [2, 2]


@pytest.mark.parametrize('left', [-8, -20])
def test_box_outside_image_is_clipped(left):
    targets = assign_targets([left, 8, 32, 90])
    assert targets.top_left.cells.tolist() == [[[0, 2]]]
    assert targets.bottom_right.cells.tolist() == [[[8, 15]]]
    assert targets.top_left.heatmap[0, 0, 2, 0] == 1
    assert targets.top_left.heatmap[..., 8:].sum() == 0


def test_corners_in_same_cell_keep_both_offsets():
    targets = assign_targets([[8.4, 8.4, 30, 30], [11.6, 11.6, 50, 50]])
    assert targets.top_left.cells.tolist() == [[[2, 2], [2, 2]]]
    assert targets.objects.valid.all()
    assert targets.top_left.offsets[0, :, 0].tolist() == pytest.approx([0.1, 0.9])


@pytest.mark.parametrize('box', [[8, 8, 8, 8], [8, 8, 8, 30], [30, 8, 8, 30], [70, 8, 90, 30], [math.nan, 8, 30, 30]])
def test_box_without_area_is_skipped(box):
    targets = assign_targets(box)
    assert not targets.objects.valid.any()
    assert targets.top_left.heatmap.sum() == 0


def test_object_count_is_unlimited():
    origins = torch.cartesian_prod(torch.arange(40), torch.arange(25)) * 12.0
    assert count_positive_cells(assign_targets(torch.cat([origins, origins + 9], 1), side=512)) == [1000, 1000]


def test_crowd_region_is_not_a_positive():
    targets = assign_targets([8, 8, 20, 20], crowd=make_instances([0, 0, 40, 40]))
    assert targets.objects.valid.tolist() == [[True, False]]
    assert count_positive_cells(targets) == [1, 1]


@given(st.integers(0, 2**31), st.integers(1, 20), st.sampled_from([64, 63, 127]))
def test_targets_decode_to_their_boxes(seed, count, side):
    torch.manual_seed(seed)
    boxes = make_random_boxes(count, side)
    labels = torch.randint(2, (count,))
    map_side = math.ceil(side / 4)
    ground_truth = pad_ground_truth([make_sample(boxes, labels)], 2, torch.device('cpu'))
    _, *corners = CornerAssigner().assign(ground_truth, (2, map_side, map_side), (side, side))
    decoded = torch.cat([corner.cells + corner.offsets for corner in corners], -1)[0] * side / map_side
    torch.testing.assert_close(decoded, boxes)
    for corner in corners:
        assert (corner.heatmap[0, labels, corner.cells[0, :, 1], corner.cells[0, :, 0]] == 1).all()


def test_invalid_settings_and_labels_raise():
    with pytest.raises(ValueError, match=r"sigma must be .*, got 'r/2'"):
        CornerAssigner(sigma='r/2')
    with pytest.raises(ValueError, match=r'min_iou must be .*, got 0'):
        CornerAssigner(min_iou=0)
    with pytest.raises(ValueError, match='num_classes is 2'):
        assign_targets([8, 8, 20, 20], [2])


def test_verifier_targets_follow_iou_and_mask_crowds():
    objects = assign_targets([[0, 0, 40, 40]], [0], crowd=make_instances([40, 40, 64, 64], [1])).objects
    boxes = torch.tensor([[[0, 0, 10, 10], [0, 0, 10, 6.5], [0, 0, 10, 2], [11, 11, 15, 15]]])
    targets = compute_box_targets(boxes, objects, num_classes=2, min_iou=0.3)
    torch.testing.assert_close(targets.quality[0], torch.tensor([[1, 0], [0.5, 0], [0, 0], [0, 0]]))
    assert targets.loss_mask[0].tolist() == [[True, True]] * 3 + [[True, False]]
