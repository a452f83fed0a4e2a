"""Finding the local maxima of a heatmap."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.keypoints.peaks import extract_peaks, find_peaks, select_top_k
from cornernet_mmdet.keypoints.structures import REJECTED, PointMaps


@given(st.integers(0, 2**31), st.sampled_from([5, 640, 64 * 200]), st.integers(1, 20))
def test_blockwise_top_k_matches_torch(seed, length, count):
    torch.manual_seed(seed)
    values = torch.stack([torch.randperm(length), torch.arange(length)]).float()
    torch.testing.assert_close(tuple(select_top_k(values, count)), tuple(values.topk(min(count, length))))


def test_peaks_are_local_maxima_per_class():
    logits = -torch.arange(2 * 4 * 6.0).view(1, 2, 4, 6) - 5
    logits[0, 0, 2, 4] = 3
    logits[0, 0, 2, 5] = 2
    logits[0, 1, 2, 5] = 1
    scores, labels, cells = find_peaks(logits, 5)
    assert labels[0, :2].tolist() == [0, 1]
    assert cells[0, :2].tolist() == [[4, 2], [5, 2]]
    assert scores[0, 4] == REJECTED


def test_centroid_moves_peak_toward_neighbor_of_same_class():
    scores = torch.full((1, 2, 6, 6), 1e-9)
    scores[0, 1, 0, 2] = 0.8
    scores[0, 1, 0, 3] = 0.4
    scores[0, 0, 1, 1] = 0.5
    peaks = extract_peaks(PointMaps(scores, scores.logit()), count=1, kernel_size=3, centroid_radius=2)
    assert peaks.points.flatten().tolist() == pytest.approx([2.2, 0], abs=1e-5)
