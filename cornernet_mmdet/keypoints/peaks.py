"""Find the top-scoring local maxima of a heatmap."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from .sampling import gather_patches, get_window_indices
from .structures import REJECTED, Peaks, PointMaps, divide_indices, gather_rows

_TOP_K_BLOCK_SIZE = 64


def extract_peaks(maps: PointMaps, count: int, kernel_size: int, centroid_radius: int) -> Peaks:
    """Run :func:`find_peaks` and gather each peak's feature patch. The points do not include the predicted offsets.

    If ``centroid_radius > 0``, each point is the centroid of the squared scores within that many cells of the peak.
    Imprecise annotations produce broad peaks, whose centroid is more stable than their maximum.
    """
    scores, labels, cells = find_peaks(maps.logits, count, kernel_size)
    points = cells.float()
    if centroid_radius:
        _, num_classes, height, width = maps.logits.shape
        cell_indices, in_bounds, offsets = get_window_indices(cells, centroid_radius, height, width)
        flat_logits = maps.logits.permute(0, 2, 3, 1).flatten(1)
        window_logits = gather_rows(flat_logits, (cell_indices * num_classes + labels[..., None]).flatten(1))
        weights = window_logits.view_as(cell_indices).float().sigmoid().square() * in_bounds
        points = points + (weights[..., None] * offsets).sum(2) / weights.sum(2, keepdim=True).clamp(min=1e-20)
    return Peaks(scores, labels, points, gather_patches(maps.features, cells))


def find_peaks(logits: Tensor, count: int, kernel_size: int = 3) -> tuple[Tensor, Tensor, Tensor]:
    """Find the ``count`` top cells of ``Tensor[B, C, H, W]`` that are the maximum of their ``kernel_size`` window.

    Returns:
        Float32 scores ``[B, K]`` in descending order, padded with ``REJECTED``; labels ``[B, K]``; and cells
        ``[B, K, 2]``. K is ``count``, or less if the heatmap has fewer values.
    """
    _, num_classes, _, width = logits.shape
    logits = logits.contiguous(memory_format=torch.channels_last)
    peak_logits = torch.where(logits == _compute_window_maxima(logits, kernel_size), logits, -torch.inf)
    top_logits, indices = select_top_k(peak_logits.permute(0, 2, 3, 1).flatten(1), count)
    cell_indices, labels = divide_indices(indices, num_classes)
    rows, columns = divide_indices(cell_indices, width)
    scores = torch.where(top_logits > -torch.inf, top_logits.float().sigmoid(), REJECTED)
    return scores, labels, torch.stack([columns, rows], -1)


def _compute_window_maxima(logits: Tensor, kernel_size: int) -> Tensor:
    if not logits.is_cpu or torch.compiler.is_exporting():
        return F.max_pool2d(logits, kernel_size, 1, kernel_size // 2)
    # On a CPU, max_pool2d is vectorized over the channels, so it is slow if there are few of them.
    maxima = F.pad(logits, [kernel_size // 2] * 4, value=-torch.inf)
    for axis in (2, 3):
        maxima = functools.reduce(torch.maximum, maxima.unfold(axis, kernel_size, 1).unbind(-1))
    return maxima


def select_top_k(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return ``topk(count)`` of each row of ``Tensor[B, M]``, or all values if ``M < count``."""
    batch_size, length = values.shape
    if torch.compiler.is_exporting():  # the graph's output shape must not depend on the length
        top_values, indices = F.pad(values, (0, count), value=-torch.inf).topk(count)
        return top_values, torch.where(top_values > -torch.inf, indices, 0)
    if length % _TOP_K_BLOCK_SIZE or length < 8 * _TOP_K_BLOCK_SIZE * count:
        return values.topk(min(count, length))
    # The top values lie in the blocks with the highest maxima, which one cheap reduction finds.
    blocks = values.view(batch_size, -1, _TOP_K_BLOCK_SIZE)
    block_indices = blocks.amax(2).topk(count, sorted=False).indices
    top_values, indices = gather_rows(blocks, block_indices).flatten(1).topk(count)
    block_starts = gather_rows(block_indices, indices // _TOP_K_BLOCK_SIZE) * _TOP_K_BLOCK_SIZE
    return top_values, block_starts + indices % _TOP_K_BLOCK_SIZE
