"""Operators on tensors: Triton kernels on CUDA, PyTorch elsewhere."""

from .boxes import box_iou
from .nms import soft_nms
from .pooling import CornerPool, corner_pool

__all__ = ['CornerPool', 'box_iou', 'corner_pool', 'soft_nms']
