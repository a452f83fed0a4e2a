"""Pair top-left and bottom-right corners into candidate boxes."""

from collections.abc import Callable

import torch
from torch import Tensor

from .structures import (
    REJECTED,
    Candidates,
    Peaks,
    concatenate_candidates,
    divide_indices,
    gather_rows,
    get_box_centers,
    sides,
)

# The number of pairs per image that are scored at once. It bounds the memory for a crowded image.
_MAX_CHUNK_PAIRS = 2**18
# Export traces each chunk separately, so it uses larger chunks: one holds the pairs of 1,600 corners of each type.
_MAX_EXPORTED_CHUNK_PAIRS = 2**22


def get_chunk_rows(column_count: int) -> int:
    """Return how many rows of a pairwise matrix with ``column_count`` columns to compute at once."""
    max_pairs = _MAX_EXPORTED_CHUNK_PAIRS if torch.compiler.is_exporting() else _MAX_CHUNK_PAIRS
    return max(max_pairs // column_count, 1)


def best_pairs(
    top_left: Peaks, bottom_right: Peaks, score: Callable[[slice, Tensor], Tensor], count: int
) -> Candidates:
    """Return the ``count`` top-scoring boxes whose corners have the same class and span a positive width and height.

    Args:
        top_left: K top-left peaks.
        bottom_right: K bottom-right peaks.
        score: Takes a slice of R top-left peaks, and the width and height ``[B, R, K, 2]`` of their boxes with each
            bottom-right peak. Returns scores ``[B, R, K]``; a negative score rejects the pair.
        count: The maximum number of boxes to return.
    """
    column_count = bottom_right.scores.shape[1]
    chunk_rows = get_chunk_rows(column_count)
    tl_points, br_points = (peaks.points.permute(2, 0, 1).contiguous() for peaks in (top_left, bottom_right))
    top_candidates = None
    for start in range(0, top_left.scores.shape[1], chunk_rows):
        rows = slice(start, start + chunk_rows)
        # With x and y first in memory, the elementwise operators vectorize along the peaks.
        box_sizes = br_points[:, :, None] - tl_points[:, :, rows, None]
        is_valid = torch.minimum(*box_sizes.unbind()) > 0
        is_valid &= top_left.labels[:, rows, None] == bottom_right.labels[:, None]
        is_valid &= (top_left.scores[:, rows, None] >= 0) & (bottom_right.scores[:, None] >= 0)
        scores = torch.where(is_valid, score(rows, box_sizes.permute(1, 2, 3, 0)), REJECTED).flatten(1)
        scores, pair_indices = scores.topk(min(count, scores.shape[1]))
        row_indices, br_indices = divide_indices(pair_indices, column_count)
        tl_indices = start + row_indices
        chunk_candidates = Candidates(
            torch.cat([gather_rows(top_left.points, tl_indices), gather_rows(bottom_right.points, br_indices)], -1),
            scores,
            gather_rows(top_left.labels, tl_indices),
            torch.stack([gather_rows(top_left.scores, tl_indices), gather_rows(bottom_right.scores, br_indices)], -1),
        )
        if top_candidates is None:
            top_candidates = chunk_candidates
        else:
            top_candidates = _select_top_candidates(concatenate_candidates([top_candidates, chunk_candidates]), count)
    assert top_candidates is not None
    return top_candidates


def _select_top_candidates(candidates: Candidates, count: int) -> Candidates:
    return candidates.gather_boxes(candidates.scores.topk(min(count, candidates.scores.shape[1])).indices)


def find_center_scores(candidates: Candidates, center_peaks: Peaks, large_area: float) -> Tensor:
    """Return the highest score ``[B, P]`` of a center peak of each box's class in its central region, or ``REJECTED``.

    The central region spans a third of each side, or a fifth if the box's area exceeds ``large_area`` square cells.
    """
    chunk_rows = get_chunk_rows(center_peaks.scores.shape[1])
    scores = []
    for boxes, labels in zip(
        candidates.boxes.split(chunk_rows, 1), candidates.labels.split(chunk_rows, 1), strict=True
    ):
        box_sizes = sides(boxes)
        max_distance = box_sizes / torch.where(box_sizes[..., :1] * box_sizes[..., 1:] > large_area, 10, 6)
        distance = (center_peaks.points[:, None] - get_box_centers(boxes)[:, :, None]).abs()
        is_match = (distance < max_distance[:, :, None]).all(-1)
        is_match &= labels[:, :, None] == center_peaks.labels[:, None]
        scores.append(torch.where(is_match, center_peaks.scores[:, None], REJECTED).amax(-1))
    return torch.cat(scores, 1)
