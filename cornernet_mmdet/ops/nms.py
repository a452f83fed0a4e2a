"""Batched soft-NMS without device-to-host synchronization."""

from collections.abc import Callable

import torch
from torch import Tensor

from .backend import is_triton_available
from .boxes import find_finite_boxes

METHODS = ('gaussian', 'linear', 'naive', 'hard')
# The Triton kernel holds all boxes of an image in registers.
_MAX_KERNEL_BOXES = 16384
# Below this sigma, the Gaussian decay factor may underflow to 0.
_UNDERFLOW_SIGMA = 0.02
# Maps scores [B, N] and the index [B, 1] of each image's selected box to the scores of the next iteration.
_DecayStep = Callable[[Tensor, Tensor], Tensor]


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None = None,
    *,
    method: str = 'gaussian',
    sigma: float = 0.5,
    iou_threshold: float = 0.5,
    min_score: float = 1e-3,
    max_out: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Select the top-scoring box, decay the scores of the boxes that overlap it, and repeat (Bodla et al., 2017).

    Args:
        boxes: ``Tensor[B, N, 4]`` or ``Tensor[N, 4]`` as x1, y1, x2, y2.
        scores: ``Tensor[B, N]`` or ``Tensor[N]``.
        labels: Class indices with the shape of ``scores``. Boxes of different classes do not suppress each other.
        method: ``'gaussian'`` multiplies a score by ``exp(-IoU^2 / sigma)``. If ``IoU >= iou_threshold``,
            ``'linear'`` multiplies it by ``1 - IoU`` and ``'naive'`` by 0. ``'hard'`` is standard NMS: it drops
            a box if ``IoU > iou_threshold``.
        sigma: The width of the Gaussian.
        iou_threshold: The threshold of every method except ``'gaussian'``.
        min_score: Boxes with a lower score, before or after the decay, are dropped.
        max_out: The maximum number of boxes per image; unlimited by default.

    Returns:
        The decayed float32 scores in descending order, and the indices of their boxes. For a batch both are
        ``Tensor[B, min(N, max_out)]``, padded with score 0 and index -1, and the host does not wait for a GPU.
        For a single image they have no padding.
    """
    if method not in METHODS:
        raise ValueError(f'soft_nms: method must be one of {METHODS}, got {method!r}.')
    if sigma <= 0:
        raise ValueError(f'soft_nms: sigma must be positive, got {sigma}.')
    if labels is None:
        labels = torch.zeros_like(scores, dtype=torch.long)
    if scores.dim() not in (1, 2) or boxes.shape != (*scores.shape, 4) or labels.shape != scores.shape:
        shapes = [list(tensor.shape) for tensor in (boxes, scores, labels)]
        raise ValueError(f'soft_nms expects boxes [B, N, 4], scores and labels [B, N] (B optional), got {shapes}.')
    is_single_image = scores.dim() == 1
    if is_single_image:
        boxes = boxes[None]
        scores = scores[None]
        labels = labels[None]
    batch_size, box_count = scores.shape
    output_shape = (batch_size, box_count if max_out is None else min(box_count, max_out))
    out_scores = scores.new_zeros(output_shape, dtype=torch.float32)
    out_indices = scores.new_full(output_shape, -1, dtype=torch.long)
    if out_indices.numel():
        # The threshold must be finite, because a score of -inf marks a removed box.
        min_score = max(min_score, torch.finfo(torch.float32).min)
        boxes = boxes.detach().float()
        scores = scores.detach().float()
        is_finite = find_finite_boxes(boxes)
        scores = torch.where((scores >= min_score) & is_finite, scores, -torch.inf)
        if is_triton_available(boxes.device) and box_count <= _MAX_KERNEL_BOXES:
            from .nms_triton import select_boxes

            select_boxes(boxes, scores, labels, out_scores, out_indices, method, sigma, iou_threshold, min_score)
        else:
            decay_step = _build_decay_step(boxes.where(is_finite[..., None], 0), labels, method, sigma, iou_threshold)
            select = _select_boxes_for_export if torch.compiler.is_exporting() else _select_boxes
            select(decay_step, scores, out_scores, out_indices, min_score)
    if is_single_image:
        return out_scores[out_indices >= 0], out_indices[out_indices >= 0]
    return out_scores, out_indices


def compute_decay(iou: Tensor, method: str, sigma: float, iou_threshold: float) -> Tensor:
    """Compute the factor for the score of a box that overlaps a selected box by ``iou``."""
    if method == 'gaussian':
        return iou.square().mul_(-1 / sigma).exp_()
    if method == 'linear':
        return torch.where(iou >= iou_threshold, 1 - iou, 1)
    if method == 'hard':
        return (iou <= iou_threshold).to(iou.dtype)
    return (iou < iou_threshold).to(iou.dtype)


def _build_decay_step(boxes: Tensor, labels: Tensor, method: str, sigma: float, iou_threshold: float) -> _DecayStep:
    """Build the body of the NMS loop. On a CPU its cost is the number of operator calls, so the rest is precomputed."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    depth = labels.float()
    # The label is a third axis with extent 1, so that boxes of different classes have no intersection volume. With
    # the lower corner negated, the extent of an intersection is a sum of two minima.
    lower = -torch.stack([x1, y1, depth], 1)
    upper = torch.stack([x2, y2, depth + 1], 1)
    areas = ((x2 - x1) * (y2 - y1)).clamp(min=1e-12)
    can_decay_to_zero = method != 'gaussian' or sigma < _UNDERFLOW_SIGMA

    def decay_scores(scores: Tensor, index: Tensor) -> Tensor:
        selected = torch.stack([index] * 3, 1)
        extents = torch.minimum(lower, lower.gather(2, selected)) + torch.minimum(upper, upper.gather(2, selected))
        intersection = extents.relu_().prod(1)
        iou = intersection / (areas + areas.gather(1, index) - intersection)
        factor = compute_decay(iou, method, sigma, iou_threshold)
        if method == 'hard':
            scores = scores.masked_fill(factor == 0, -torch.inf)
        elif can_decay_to_zero:  # -inf * 0 would be NaN
            scores = torch.where(scores > -torch.inf, scores * factor, scores)
        else:
            scores = scores * factor
        return scores.scatter_(1, index, -torch.inf)

    return decay_scores


def _select_boxes(
    decay_step: _DecayStep, scores: Tensor, out_scores: Tensor, out_indices: Tensor, min_score: float
) -> None:
    """Fill ``out_scores`` and ``out_indices``. Each iteration selects one box of every image."""
    selections = []
    for _ in range(out_indices.shape[1]):
        top_score, index = scores.max(1, keepdim=True)
        selections.append((top_score, index))
        if scores.device.type == 'cpu' and top_score.max().item() < min_score:
            break
        scores = decay_step(scores, index)
    top_scores, indices = (torch.cat(column, 1) for column in zip(*selections, strict=True))
    out_scores[:, : len(selections)] = torch.where(top_scores >= min_score, top_scores, 0)
    out_indices[:, : len(selections)] = torch.where(top_scores >= min_score, indices, -1)


def _select_boxes_for_export(
    decay_step: _DecayStep, scores: Tensor, out_scores: Tensor, out_indices: Tensor, min_score: float
) -> None:
    """Run :func:`_select_boxes` as a ``torch.while_loop``, which the exporter does not unroll."""
    max_out = out_indices.shape[1]

    def should_continue(slot: Tensor, scores: Tensor, top_scores: Tensor, indices: Tensor) -> Tensor:
        return (slot[0, 0] < max_out) & (scores.amax((0, 1)) >= min_score)

    def select_next(slot: Tensor, scores: Tensor, top_scores: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
        index = scores.argmax(1, keepdim=True)
        score = scores.gather(1, index)
        return slot + 1, decay_step(scores, index), top_scores.scatter(1, slot, score), indices.scatter(1, slot, index)

    initial_state = (torch.zeros_like(out_indices[:, :1]), scores, out_scores, out_indices)
    *_, top_scores, indices = torch.while_loop(should_continue, select_next, initial_state)
    out_scores.copy_(torch.where(top_scores >= min_score, top_scores, 0))
    out_indices.copy_(torch.where(top_scores >= min_score, indices, -1))
