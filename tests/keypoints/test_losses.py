"""The loss functions, checked against their formulas."""

import math

import pytest
import torch

from cornernet_mmdet.keypoints.losses import corner_focal_loss, pull_push_loss, regression_loss

from ..helpers import make_instances
from .assignment import assign_targets


def compute_background_focal_loss(logit, dtype):
    """Return the loss of one background cell, and its gradient."""
    logits = torch.full((1, 1, 1, 1), logit, dtype=dtype, requires_grad=True)
    loss = corner_focal_loss(logits, torch.zeros(1, 1, 1, 1))
    return loss, torch.autograd.grad(loss, logits)[0].item()


def compute_pull_push(top_left, bottom_right, groups=None):
    top_left, bottom_right = (torch.tensor([values], dtype=torch.float32) for values in (top_left, bottom_right))
    valid = torch.ones(top_left.shape[:2], dtype=torch.bool)
    if groups is not None:
        groups = torch.tensor([groups])
    return [loss.item() for loss in pull_push_loss(top_left, bottom_right, valid, groups)]


def test_focal_loss_does_not_saturate_in_fp16():
    loss, gradient = compute_background_focal_loss(9, torch.float16)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(8.998, abs=1e-3)
    assert gradient == pytest.approx(1.002, abs=1e-3)


def test_focal_loss_does_not_saturate_in_bf16():
    _, gradient = compute_background_focal_loss(7, torch.bfloat16)
    assert gradient == pytest.approx(1, abs=0.02)


def test_focal_loss_matches_formula():
    scores = torch.tensor([0.8, 0.6, 0.3, 0.1])
    heatmap = torch.tensor([1, 1, 0.5, 0])
    terms = [0.2**2 * math.log(0.8), 0.4**2 * math.log(0.6), 0.5**4 * 0.3**2 * math.log(0.7), 0.1**2 * math.log(0.9)]
    assert corner_focal_loss(scores.logit(), heatmap).item() == pytest.approx(-sum(terms) / 2)


def test_focal_loss_ignores_negatives_inside_crowd_of_same_class():
    targets = assign_targets([16, 16, 20, 20], [1], crowd=make_instances([8, 8, 38, 38], [1]))
    logits = torch.zeros(1, 2, 16, 16, requires_grad=True)
    (gradient,) = torch.autograd.grad(corner_focal_loss(logits, targets.top_left.heatmap), logits)
    expected = torch.ones(1, 2, 16, 16)
    expected[0, 1, 2:10, 2:10] = 0
    expected[0, 1, 4, 4] = -1  # an object inside the crowd region is still a positive
    assert torch.equal(gradient.sign(), expected)


def test_pull_push_loss_matches_known_values():
    assert compute_pull_push([[3], [3]], [[3], [3]]) == [0, 1]
    assert compute_pull_push([[0, 1]], [[2, 1]]) == [2, 0]
    assert compute_pull_push([[0, 0], [0.3, 0.4]], [[0, 0], [0.3, 0.4]]) == pytest.approx([0, 0.5])
    assert compute_pull_push([[3], [3], [3.5]], [[3], [3], [3.5]], groups=[0, 1, 1]) == [0, 0.5]


def test_offset_loss_counts_both_corners_in_same_cell():
    targets = assign_targets([[8.4, 8.4, 30, 30], [11.6, 11.6, 50, 50]])
    loss = regression_loss(torch.zeros(1, 2, 2), targets.top_left.offsets, targets.objects.valid)
    assert loss.item() == pytest.approx((0.1**2 + 0.9**2) / 2)
