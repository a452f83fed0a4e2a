"""Triton kernels for corner pooling. Each program scans a tile of whole lines of ``Tensor[outer, L, inner]``."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_SIZE = 4096
_NUM_WARPS = 4


@triton.jit
def _get_tile_offsets(lanes, length, inner, REVERSE: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr):
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[None, :]
    step = tl.arange(0, STEPS)[:, None]
    position = length - 1 - step if REVERSE else step
    return (lane // inner * length + position) * inner + lane % inner, (step < length) & (lane < lanes), step


@triton.jit
def _combine_maximum(earlier, later):
    return tl.where((later >= earlier) | (later != later), later, earlier)


@triton.jit
def _combine_segmented_sum(earlier_sum, earlier_restart, later_sum, later_restart):
    return tl.where(later_restart != 0, later_sum, earlier_sum + later_sum), earlier_restart | later_restart


@triton.jit
def _scan_kernel(
    features, pooled, is_source, lanes, length, inner,
    FLOAT: tl.constexpr, REVERSE: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    offsets, in_bounds, _ = _get_tile_offsets(lanes, length, inner, REVERSE, STEPS, LANES)
    values = tl.load(features + offsets, in_bounds, other=0).to(FLOAT)
    running_max = tl.associative_scan(values, 0, _combine_maximum)
    tl.store(pooled + offsets, running_max, in_bounds)
    if is_source is not None:
        tl.store(is_source + offsets, ((values == running_max) | (values != values)).to(tl.int8), in_bounds)


@triton.jit
def _scan_backward_kernel(
    grad, is_source, grad_input, lanes, length, inner,
    FLOAT: tl.constexpr, REVERSE: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    offsets, in_bounds, step = _get_tile_offsets(lanes, length, inner, REVERSE, STEPS, LANES)
    previous_offsets = offsets + inner if REVERSE else offsets - inner
    restart = tl.load(is_source + previous_offsets, in_bounds & (step > 0), other=0).to(tl.int32)
    grad_values = tl.load(grad + offsets, in_bounds, other=0).to(FLOAT)
    totals, _ = tl.associative_scan((grad_values, restart), 0, _combine_segmented_sum)
    source_mask = tl.load(is_source + offsets, in_bounds, other=0) != 0
    tl.store(grad_input + offsets, tl.where(source_mask, totals, 0), in_bounds)


def _launch_kernel(kernel: Any, tensors: tuple[Any, ...], shape: tuple[int, int, int], reverse: bool) -> None:
    outer, length, inner = shape
    steps = 1 << (length - 1).bit_length()
    lanes = min(_TILE_SIZE // steps, 256)
    precision = tl.float64 if tensors[0].dtype == torch.float64 else tl.float32
    with torch.cuda.device_of(tensors[0]):
        kernel[(-(outer * inner // -lanes),)](
            *tensors, outer * inner, length, inner,
            FLOAT=precision, REVERSE=reverse, STEPS=steps, LANES=lanes, num_warps=_NUM_WARPS,
        )  # fmt: skip


def run_scan(
    features: Tensor, pooled: Tensor, is_source: Tensor | None, shape: tuple[int, int, int], reverse: bool
) -> None:
    """Write the running maximum to ``pooled``, and the mask of the cells that set it to ``is_source``.

    The memory of each tensor is laid out as ``shape``.
    """
    mask_bytes = None if is_source is None else is_source.view(torch.int8)
    _launch_kernel(_scan_kernel, (features, pooled, mask_bytes), shape, reverse)


def run_scan_backward(
    grad: Tensor, is_source: Tensor, grad_input: Tensor, shape: tuple[int, int, int], reverse: bool
) -> None:
    """Write the gradient of the scan's input to ``grad_input``. The memory of each tensor is laid out as ``shape``."""
    _launch_kernel(_scan_backward_kernel, (grad, is_source.view(torch.int8), grad_input), shape, reverse)
