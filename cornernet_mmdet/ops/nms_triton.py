"""Triton kernel for soft-NMS. Each program loads the boxes of one image and runs all iterations."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _select_kernel(
    boxes, scores, labels, out_scores, out_indices, box_count, max_out, sigma, iou_threshold, min_score,
    METHOD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(0)
    boxes += image * box_count * 4
    labels += image * box_count
    slot = tl.arange(0, BLOCK)
    mask = slot < box_count
    x1 = tl.load(boxes + slot * 4, mask, other=0)
    y1 = tl.load(boxes + slot * 4 + 1, mask, other=0)
    x2 = tl.load(boxes + slot * 4 + 2, mask, other=0)
    y2 = tl.load(boxes + slot * 4 + 3, mask, other=0)
    label = tl.load(labels + slot, mask, other=0)
    current_scores = tl.load(scores + image * box_count + slot, mask, other=float('-inf'))

    output_count = 0
    best_score, best_index = tl.max(current_scores, 0, return_indices=True)
    while (output_count < max_out) & (best_score >= min_score):
        tl.store(out_scores + image * max_out + output_count, best_score)
        tl.store(out_indices + image * max_out + output_count, best_index)
        left = tl.load(boxes + best_index * 4)
        top = tl.load(boxes + best_index * 4 + 1)
        right = tl.load(boxes + best_index * 4 + 2)
        bottom = tl.load(boxes + best_index * 4 + 3)
        width = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0)
        height = tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0)
        intersection = tl.where(label == tl.load(labels + best_index), width * height, 0)
        union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - intersection
        # div_rn rounds as PyTorch does, so that an IoU exactly at the threshold compares the same way.
        iou = tl.div_rn(intersection, tl.maximum(union, 1e-12))
        is_removed = (slot == best_index) | (current_scores == float('-inf'))
        if METHOD == 'gaussian':
            current_scores *= tl.exp(-iou * iou / sigma)
        elif METHOD == 'linear':
            current_scores *= tl.where(iou >= iou_threshold, 1 - iou, 1)
        elif METHOD == 'naive':
            current_scores = tl.where(iou >= iou_threshold, 0, current_scores)
        else:
            is_removed |= iou > iou_threshold
        current_scores = tl.where(is_removed, float('-inf'), current_scores)
        best_score, best_index = tl.max(current_scores, 0, return_indices=True)
        output_count += 1


def select_boxes(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor,
    out_scores: Tensor,
    out_indices: Tensor,
    method: str,
    sigma: float,
    iou_threshold: float,
    min_score: float,
) -> None:
    """Fill ``out_scores`` and ``out_indices`` as ``nms._select_boxes`` does. A score of -inf marks a removed box."""
    batch, box_count = scores.shape
    block = max(triton.next_power_of_2(box_count), 128)
    with torch.cuda.device_of(boxes):
        _select_kernel[(batch,)](
            boxes.contiguous(), scores.contiguous(), labels.int().contiguous(), out_scores, out_indices,
            box_count, out_indices.shape[1], float(sigma), float(iou_threshold), float(min_score),
            METHOD=method, BLOCK=block, num_warps=min(max(block // 256, 1), 16),
        )  # fmt: skip
