"""Soft-NMS, checked against a plain Python implementation."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.ops import soft_nms
from cornernet_mmdet.ops.nms import METHODS

from ..helpers import make_random_boxes


def compute_iou(a, b):
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)


def run_reference_nms(boxes, scores, labels, method, min_score):
    """Return the (score, index) of each selected box, for sigma=0.5 and iou_threshold=0.5."""
    remaining = dict(enumerate(scores))
    selected = []
    while remaining := {index: score for index, score in remaining.items() if score >= min_score}:
        top_index = max(remaining, key=remaining.get)
        selected.append((remaining.pop(top_index), top_index))
        for index in remaining:
            if labels[index] != labels[top_index]:
                continue
            iou = compute_iou(boxes[top_index], boxes[index])
            if method == 'gaussian':
                remaining[index] *= math.exp(-(iou**2) / 0.5)
            elif iou >= 0.5:
                remaining[index] *= 1 - iou if method == 'linear' else 0
    return selected


@given(st.integers(0, 2**31), st.integers(0, 40), st.sampled_from(METHODS), st.sampled_from([None, 5]))
def test_batch_matches_reference(seed, count, method, max_out):
    torch.manual_seed(seed)
    boxes = torch.stack([make_random_boxes(count), make_random_boxes(count)])
    scores = torch.rand(2, count)
    labels = torch.randint(2, (2, count))
    out_scores, indices = soft_nms(boxes, scores, labels, method=method, min_score=0.1, max_out=max_out)
    for image in range(2):
        inputs = (tensor[image].tolist() for tensor in (boxes, scores, labels))
        expected = run_reference_nms(*inputs, method, 0.1)[:max_out]
        expected += [(0, -1)] * (indices.shape[1] - len(expected))
        assert indices[image].tolist() == [index for _, index in expected]
        assert out_scores[image].tolist() == pytest.approx([score for score, _ in expected], abs=1e-5)


def test_single_image_output_has_no_padding():
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 20], [5, 5, 5, 5], [math.nan, 0, 1, 1], [0, 0, 1, 1]])
    scores, indices = soft_nms(boxes, torch.tensor([0.8, 0.9, 0.1, 0.95, 0.0]))
    assert indices.tolist() == [1, 0, 2]
    assert scores.tolist() == pytest.approx([0.9, 0.485, 0.1], abs=1e-3)


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="'fuzzy'"):
        soft_nms(torch.zeros(1, 4), torch.zeros(1), method='fuzzy')
    with pytest.raises(ValueError, match=r'\[2, 4\]'):
        soft_nms(torch.zeros(2, 4), torch.zeros(1))
