"""Pairing corners into boxes, and matching boxes with center keypoints."""

import pytest
import torch

from cornernet_mmdet.keypoints import pairing
from cornernet_mmdet.keypoints.structures import REJECTED, Candidates, Peaks


def make_random_peaks(count):
    return Peaks(torch.rand(2, count), torch.randint(2, (2, count)), torch.rand(2, count, 2), None)


def test_chunked_pairing_is_bounded_and_exact(monkeypatch):
    top_left = make_random_peaks(50)
    bottom_right = make_random_peaks(50)
    pair_counts = []

    def score_pairs(rows, box_sizes):
        pair_counts.append(box_sizes[0, ..., 0].numel())
        return top_left.scores[:, rows, None] * bottom_right.scores[:, None]

    expected = pairing.best_pairs(top_left, bottom_right, score_pairs, 40)
    monkeypatch.setattr(pairing, '_MAX_CHUNK_PAIRS', 400)
    torch.testing.assert_close(pairing.best_pairs(top_left, bottom_right, score_pairs, 40), expected)
    assert pair_counts[0] == 2500
    assert max(pair_counts[1:]) == 400


@pytest.mark.parametrize(
    'side, center_x, label, expected',
    [(30, 19.9, 0, 0.5), (30, 20.1, 0, REJECTED), (30, 15, 1, REJECTED), (60, 35.9, 0, 0.5), (60, 36.1, 0, REJECTED)],
)
def test_center_must_lie_in_central_third_or_fifth(side, center_x, label, expected):
    box = Candidates(torch.tensor([[[0.0, 0, side, side]]]), None, torch.tensor([[0]]), None)
    peak = Peaks(torch.tensor([[0.5]]), torch.tensor([[label]]), torch.tensor([[[center_x, side / 2]]]), None)
    assert pairing.find_center_scores(box, peak, large_area=37.5**2).item() == expected
