"""Corner pooling: a running maximum along rows or columns."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .backend import is_triton_available

# Maps each direction to its axis, and to whether the scan runs from the last index to the first.
_SCANS = {'top': (-2, True), 'bottom': (-2, False), 'left': (-1, True), 'right': (-1, False)}
# The Triton kernel holds a whole row or column in registers.
_MAX_KERNEL_LENGTH = 2048


def corner_pool(features: Tensor, direction: str) -> Tensor:
    """Propagate the running maximum toward one edge of the feature map.

    ``'top'`` gives each cell the maximum of itself and all cells below it; the other directions are analogous.
    Values, NaNs and the gradient at ties are those of ``torch.cummax``.

    Args:
        features: ``Tensor[..., H, W]`` of any float dtype and memory format.
        direction: ``'top'``, ``'bottom'``, ``'left'`` or ``'right'``.

    Returns:
        ``Tensor[..., H, W]``, channels-last if the input is.
    """
    axis, reverse = _parse_direction(direction)
    if features.dim() < 2 or not features.is_floating_point():
        raise ValueError(f'corner_pool expects a float Tensor[..., H, W], got {features.dtype} {list(features.shape)}.')
    if features.numel() == 0:
        return features.clone()
    if torch.is_grad_enabled() and features.requires_grad:
        return _RunningMax.apply(features, axis, reverse)
    scan = _scan_op if torch.compiler.is_compiling() else _scan_forward
    return scan(features, axis, reverse, False)[0]


class CornerPool(nn.Module):
    """A module that applies :func:`corner_pool` in the direction ``mode``."""

    def __init__(self, mode: str) -> None:
        super().__init__()
        _parse_direction(mode)
        self.mode = mode

    def forward(self, features: Tensor) -> Tensor:
        return corner_pool(features, self.mode)

    def extra_repr(self) -> str:
        return repr(self.mode)


def _parse_direction(direction: str) -> tuple[int, bool]:
    if direction not in _SCANS:
        raise ValueError(f'The pooling direction must be one of {list(_SCANS)}, got {direction!r}.')
    return _SCANS[direction]


def _get_memory_format(features: Tensor) -> torch.memory_format:
    is_channels_last = features.dim() == 4 and features.stride(1) == 1 and not features.is_contiguous()
    return torch.channels_last if is_channels_last else torch.contiguous_format


def _get_memory_shape(tensor: Tensor, axis: int) -> tuple[int, int, int]:
    """Return the memory layout of a dense tensor as ``(outer, length, inner)``, with ``axis`` in the middle."""
    length = tensor.shape[axis]
    inner = math.prod(tensor.shape[axis:][1:]) * (1 if tensor.is_contiguous() else tensor.shape[1])
    return tensor.numel() // (length * inner), length, inner


def _should_use_triton(features: Tensor, axis: int) -> bool:
    return is_triton_available(features.device) and features.shape[axis] <= _MAX_KERNEL_LENGTH


def _copy_axis_first(tensor: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """Copy a dense tensor with ``axis`` first, in a layout that makes each step along it a vectorized operation."""
    memory_format = torch.preserve_format if tensor.stride(axis) >= 8 else torch.contiguous_format
    return tensor.movedim(axis, 0).to(dtype, memory_format=memory_format, copy=True)


def _scan_forward(features: Tensor, axis: int, reverse: bool, return_mask: bool) -> tuple[Tensor, Tensor]:
    """Return the running maximum along ``axis``, and a mask of the cells that set it (empty unless ``return_mask``)."""
    features = features.contiguous(memory_format=_get_memory_format(features))
    if _should_use_triton(features, axis):
        from .pooling_triton import run_scan

        pooled, is_source = _allocate_outputs(features, axis, reverse, return_mask)
        run_scan(features, pooled, is_source if return_mask else None, _get_memory_shape(features, axis), reverse)
        return pooled, is_source
    running_max = _copy_axis_first(features, axis, features.dtype)
    steps = running_max.unbind()[:: -1 if reverse else 1]
    for previous, step in pairwise(steps):
        torch.maximum(previous, step, out=step)
    pooled = running_max.movedim(0, axis).contiguous(memory_format=_get_memory_format(features))
    if not return_mask:
        return pooled, pooled.new_empty(0, dtype=torch.bool)
    is_source = features == pooled
    if not features.is_cpu or steps[-1].isnan().any():
        is_source |= features.isnan()
    return pooled, is_source


def _allocate_outputs(features: Tensor, axis: int, reverse: bool, return_mask: bool) -> tuple[Tensor, Tensor]:
    pooled = torch.empty_like(features, memory_format=_get_memory_format(features))
    if return_mask:
        return pooled, torch.empty_like(pooled, dtype=torch.bool)
    return pooled, pooled.new_empty(0, dtype=torch.bool)


def _scan_backward(grad: Tensor, is_source: Tensor, axis: int, reverse: bool) -> Tensor:
    """Give each cell that set the running maximum the summed gradient of all outputs that took its value."""
    grad = grad.contiguous(memory_format=_get_memory_format(is_source))
    if _should_use_triton(grad, axis):
        from .pooling_triton import run_scan_backward

        grad_input = _allocate_grad_input(grad, is_source, axis, reverse)
        run_scan_backward(grad, is_source, grad_input, _get_memory_shape(grad, axis), not reverse)
        return grad_input
    totals = _copy_axis_first(grad, axis, torch.promote_types(grad.dtype, torch.float32))
    is_propagated = _copy_axis_first(is_source, axis, torch.bool).logical_not_()
    order = 1 if reverse else -1
    steps = totals.unbind()[::order]
    step_masks = is_propagated.view(torch.uint8).unbind()[::order]
    for previous, previous_mask, step in zip(steps, step_masks, steps[1:], strict=False):
        step.addcmul_(previous, previous_mask)
    grad_input = totals.masked_fill_(is_propagated, 0).movedim(0, axis)
    return grad_input.to(grad.dtype).contiguous(memory_format=_get_memory_format(is_source))


def _allocate_grad_input(grad: Tensor, is_source: Tensor, axis: int, reverse: bool) -> Tensor:
    return torch.empty_like(is_source, dtype=grad.dtype)


# torch.compile treats each scan as one opaque op. Eager calls skip the dispatcher, which costs more than the kernel.
_scan_op = torch.library.custom_op('cornernet_mmdet::scan', _scan_forward, mutates_args=())
_scan_backward_op = torch.library.custom_op('cornernet_mmdet::scan_backward', _scan_backward, mutates_args=())
_scan_op.register_fake(_allocate_outputs)
_scan_backward_op.register_fake(_allocate_grad_input)


class _RunningMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, axis: int, reverse: bool) -> Tensor:
        scan = _scan_op if torch.compiler.is_compiling() else _scan_forward
        pooled, is_source = scan(features, axis, reverse, True)
        ctx.save_for_backward(is_source)
        ctx.axis = axis
        ctx.reverse = reverse
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        scan_backward = _scan_backward_op if torch.compiler.is_compiling() else _scan_backward
        return scan_backward(grad, ctx.saved_tensors[0], ctx.axis, ctx.reverse), None, None
