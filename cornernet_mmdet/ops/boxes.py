"""Elementwise and pairwise operations on boxes."""

import torch
from torch import Tensor


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Compute the IoU of every pair of boxes. It is 0 where both boxes are empty.

    Args:
        boxes1: ``Tensor[..., M, 4]`` as x1, y1, x2, y2.
        boxes2: ``Tensor[..., N, 4]`` as x1, y1, x2, y2, in the coordinate frame of ``boxes1``.

    Returns:
        ``Tensor[..., M, N]``.
    """
    ax1, ay1, ax2, ay2 = boxes1[..., None, :].unbind(-1)
    bx1, by1, bx2, by2 = boxes2[..., None, :, :].unbind(-1)
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    intersection = width * height
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection
    return intersection / union.clamp(min=1e-12)


def find_finite_boxes(boxes: Tensor) -> Tensor:
    """Return the mask ``[...]`` of the finite ``boxes [..., 4]``, without the operators that TensorRT 8 lacks."""
    return boxes.abs().sum(-1) < torch.inf
