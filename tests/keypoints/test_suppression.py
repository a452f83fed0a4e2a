"""Box voting during NMS, and parallel NMS."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.keypoints import pairing
from cornernet_mmdet.keypoints.structures import Candidates
from cornernet_mmdet.keypoints.suppression import NmsSettings, apply_nms
from cornernet_mmdet.ops import box_iou

from ..helpers import make_random_boxes


def test_merge_weights_corners_by_score_and_decay():
    boxes = torch.tensor([[[0, 0, 100, 100], [2, 2, 104, 104], [1, 1, 99, 99.0]]])
    corner_scores = torch.tensor([[[0.9, 0.9], [1.0, 0.6], [0.7, 0.7]]])
    candidates = Candidates(boxes, corner_scores.mean(-1), torch.tensor([[0, 0, 1]]), corner_scores)
    merged = apply_nms(candidates, NmsSettings(), merge=True).boxes[0]
    iou = 98**2 / (100**2 + 102**2 - 98**2)
    weight = (1 - math.exp(-(iou**2) / 0.5)) ** 10
    start = 2 * weight / (0.9 + weight)
    end = (90 + 104 * 0.6 * weight) / (0.9 + 0.6 * weight)
    torch.testing.assert_close(merged, torch.tensor([[start, start, end, end], [1, 1, 99, 99], [2, 2, 104, 104]]))


def make_random_candidates(count, seed):
    torch.manual_seed(seed)
    scores = torch.rand(2, count)
    scores[scores < 0.1] = -1
    boxes = make_random_boxes(2 * count, 24).view(2, count, 4)
    return Candidates(boxes, scores, torch.randint(2, (2, count)), torch.rand(2, count, 2))


@given(st.integers(1, 30), st.integers(0, 2**16), st.sampled_from([0, 0.4]), st.booleans(), st.sampled_from([1, 2**18]))
def test_parallel_nms_matches_its_definition(count, seed, min_score, class_agnostic, chunk_pairs):
    candidates = make_random_candidates(count, seed)
    settings = NmsSettings('parallel', sigma=0.7, min_score=min_score, max_out=None, class_agnostic=class_agnostic)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pairing, '_MAX_CHUNK_PAIRS', chunk_pairs)
        actual = apply_nms(candidates, settings)
    for index, (boxes, scores, labels) in enumerate(zip(*candidates[:3], strict=True)):
        expected = []
        for box, score, label in zip(boxes, scores, labels, strict=True):
            iou = box_iou(box[None], boxes)[0] * (scores >= 0) * ((labels == label) | class_agnostic)
            decayed_score = score * torch.exp(-iou[scores > score].square().sum() / 0.7)
            if score >= 0 and decayed_score >= min_score:
                expected.append([decayed_score, label, *box])
        expected = torch.tensor(sorted(expected, reverse=True)).view(-1, 6)
        rows = torch.column_stack([actual.scores[index], actual.labels[index], actual.boxes[index]])
        torch.testing.assert_close(rows[: len(expected)], expected, atol=1e-4, rtol=1e-4)
        assert (actual.scores[index, len(expected) :] == -1).all()


def test_parallel_nms_drops_non_finite_boxes_and_decays_one_of_two_tied_boxes():
    boxes = torch.tensor([[[0, 0, 10, 10], [0, 0, 10, 10], [0, 0, torch.nan, 10], [0, 0, 9, 9], [5, 5, 5, 5]]])
    scores = torch.tensor([[0.8, 0.8, 0.9, torch.nan, 0.1]])
    candidates = Candidates(boxes, scores, torch.zeros(1, 5, dtype=torch.long), torch.ones(1, 5, 2))
    selected = apply_nms(candidates, NmsSettings('parallel', sigma=1, max_out=4))
    torch.testing.assert_close(selected.scores, torch.tensor([[0.8, 0.8 / math.e, 0.1, -1]]))
    torch.testing.assert_close(selected.boxes[0, :3], boxes[0, [0, 1, 4]])


def test_parallel_nms_rejects_zero_sigma():
    with pytest.raises(ValueError, match='sigma must be positive, got 0'):
        apply_nms(make_random_candidates(3, 0), NmsSettings('parallel', sigma=0))
