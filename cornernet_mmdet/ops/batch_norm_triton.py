"""Training-mode batch norm, residual sum and ReLU as two Triton kernels for each of the two passes.

A channels-last map is read as ``[rows, channels]``. The first kernel of a pass stores one partial sum per program,
and every program of the second kernel reduces all of them. This needs no atomics, so results are deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

_TILE_ROWS = 128
_MAX_TILE_CHANNELS = 32
_MAX_PROGRAMS = 528
_NUM_WARPS = 4


@triton.jit
def _get_channel_block(channels, CHANNELS: tl.constexpr):
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    return channel, channel < channels


@triton.jit
def _get_tile_offsets(tile, rows, channels, channel, ROWS: tl.constexpr):
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    return row.to(tl.int64) * channels + channel[None, :], (row < rows) & (channel < channels)[None, :]


@triton.jit
def _store_partials(partials, first_terms, second_terms, channels, channel, channel_mask):
    pointers = partials + tl.program_id(1) * 2 * channels + channel
    tl.store(pointers, tl.sum(first_terms, 0), channel_mask)
    tl.store(pointers + channels, tl.sum(second_terms, 0), channel_mask)


@triton.jit
def _sum_partials(partials, channels, channel, channel_mask, SPLITS: tl.constexpr):
    split = tl.arange(0, SPLITS)[:, None]
    pointers = partials + split * 2 * channels + channel[None, :]
    mask = (split < tl.num_programs(1)) & channel_mask[None, :]
    return tl.sum(tl.load(pointers, mask, other=0), 0), tl.sum(tl.load(pointers + channels, mask, other=0), 0)


@triton.jit
def _moments_kernel(x, partials, rows, channels, ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    channel, channel_mask = _get_channel_block(channels, CHANNELS)
    # Moments are taken about the first row's value, which avoids cancellation in the variance if the mean is large.
    pivot = tl.load(x + channel, channel_mask, other=0).to(tl.float32)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    squares = tl.zeros((ROWS, CHANNELS), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        # Start with the last rows, which are still in the cache after the convolution.
        offsets, mask = _get_tile_offsets(tiles - 1 - tile, rows, channels, channel, ROWS)
        centered = tl.where(mask, tl.load(x + offsets, mask, other=0).to(tl.float32) - pivot[None, :], 0)
        total += centered
        squares += centered * centered
    _store_partials(partials, total, squares, channels, channel, channel_mask)


@triton.jit
def _normalize_kernel(
    x, residual, y, partials, stats, weight, bias,
    running_mean, running_var, batch_count, momentum, eps, rows, channels,
    RESIDUAL: tl.constexpr, RELU: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    channel, channel_mask = _get_channel_block(channels, CHANNELS)
    total, squares = _sum_partials(partials, channels, channel, channel_mask, SPLITS)
    variance = tl.maximum(squares / rows - (total / rows) * (total / rows), 0)
    mean = total / rows + tl.load(x + channel, channel_mask, other=0).to(tl.float32)
    inverse_std = 1 / tl.sqrt(variance + eps)
    if tl.program_id(1) == 0:
        tl.store(stats + channel, mean, channel_mask)
        tl.store(stats + channels + channel, inverse_std, channel_mask)
        old_mean = tl.load(running_mean + channel, channel_mask)
        old_var = tl.load(running_var + channel, channel_mask)
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), channel_mask)
        tl.store(running_var + channel, old_var + momentum * (variance * rows / (rows - 1) - old_var), channel_mask)
        if batch_count is not None:
            tl.store(batch_count, tl.load(batch_count) + 1, tl.program_id(0) == 0)
    scale = tl.load(weight + channel, channel_mask, other=0)
    shift = tl.load(bias + channel, channel_mask, other=0)
    for tile in range(tl.program_id(1), tl.cdiv(rows, ROWS), tl.num_programs(1)):
        offsets, mask = _get_tile_offsets(tile, rows, channels, channel, ROWS)
        normalized = (tl.load(x + offsets, mask, other=0).to(tl.float32) - mean[None, :]) * inverse_std[None, :]
        out = normalized * scale[None, :] + shift[None, :]
        if RESIDUAL:
            out += tl.load(residual + offsets, mask, other=0).to(tl.float32)
        if RELU:
            out = tl.where(out < 0, 0, out)
        tl.store(y + offsets, out, mask)


@triton.jit
def _load_affine(stats, weight, bias, channels, channel, channel_mask):
    mean = tl.load(stats + channel, channel_mask, other=0)
    inverse_std = tl.load(stats + channels + channel, channel_mask, other=0)
    scale = tl.load(weight + channel, channel_mask, other=0)
    shift = tl.load(bias + channel, channel_mask, other=0)
    return mean[None, :], inverse_std[None, :], scale[None, :], shift[None, :]


@triton.jit
def _grad_sums_kernel(
    grad, x, y, masked_grad, partials, stats, weight, bias, rows, channels,
    RESIDUAL: tl.constexpr, RELU: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    channel, channel_mask = _get_channel_block(channels, CHANNELS)
    mean, inverse_std, scale, shift = _load_affine(stats, weight, bias, channels, channel, channel_mask)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    moment = tl.zeros((ROWS, CHANNELS), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        offsets, mask = _get_tile_offsets(tiles - 1 - tile, rows, channels, channel, ROWS)
        normalized = (tl.load(x + offsets, mask, other=0).to(tl.float32) - mean) * inverse_std
        grad_out = tl.load(grad + offsets, mask, other=0).to(tl.float32)
        if RESIDUAL:
            grad_out = tl.where(tl.load(y + offsets, mask, other=0) > 0, grad_out, 0)
            tl.store(masked_grad + offsets, grad_out, mask)
        elif RELU:
            grad_out = tl.where(normalized * scale + shift > 0, grad_out, 0)
        total += grad_out
        moment += grad_out * normalized
    _store_partials(partials, total, moment, channels, channel, channel_mask)


@triton.jit
def _grad_input_kernel(
    grad, x, grad_x, grad_weight, grad_bias, partials, stats, weight, bias, rows, channels,
    APPLY_RELU_MASK: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    channel, channel_mask = _get_channel_block(channels, CHANNELS)
    mean, inverse_std, scale, shift = _load_affine(stats, weight, bias, channels, channel, channel_mask)
    total, moment = _sum_partials(partials, channels, channel, channel_mask, SPLITS)
    if tl.program_id(1) == 0:
        tl.store(grad_bias + channel, total, channel_mask)
        tl.store(grad_weight + channel, moment, channel_mask)
    mean_total = total[None, :] / rows
    mean_moment = moment[None, :] / rows
    for tile in range(tl.program_id(1), tl.cdiv(rows, ROWS), tl.num_programs(1)):
        offsets, mask = _get_tile_offsets(tile, rows, channels, channel, ROWS)
        normalized = (tl.load(x + offsets, mask, other=0).to(tl.float32) - mean) * inverse_std
        grad_out = tl.load(grad + offsets, mask, other=0).to(tl.float32)
        if APPLY_RELU_MASK:
            grad_out = tl.where(normalized * scale + shift > 0, grad_out, 0)
        tl.store(grad_x + offsets, (grad_out - mean_total - normalized * mean_moment) * (scale * inverse_std), mask)


class _LaunchConfig:
    """The launch grid, the buffer of partial sums and the size arguments of the kernels for the input ``x``."""

    def __init__(self, x: Tensor) -> None:
        channels = x.shape[1]
        rows = x.numel() // channels
        block = min(_MAX_TILE_CHANNELS, triton.next_power_of_2(channels))
        columns = triton.cdiv(channels, block)
        splits = min(triton.cdiv(rows, _TILE_ROWS), max(_MAX_PROGRAMS // columns, 1), 128)
        self.grid = (columns, splits)
        self.splits = 16 if splits <= 16 else 128
        self.partials = x.new_empty((splits, 2, channels), dtype=torch.float32)
        self.kwargs = dict(rows=rows, channels=channels, ROWS=_TILE_ROWS, CHANNELS=block, num_warps=_NUM_WARPS)


def _to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


class _BatchNormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d, relu: bool
    ) -> Tensor:
        launch = _LaunchConfig(x)
        y = torch.empty_like(x)
        stats = weight.new_empty((2, len(weight)))
        ctx.has_residual = residual is not None
        ctx.relu = relu
        _moments_kernel[launch.grid](x, launch.partials, **launch.kwargs)
        _normalize_kernel[launch.grid](
            x, residual, y, launch.partials, stats, weight, bias,
            norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum, norm.eps,
            RESIDUAL=ctx.has_residual, RELU=relu, SPLITS=launch.splits, **launch.kwargs,
        )  # fmt: skip
        # Without a residual, the backward pass recomputes the ReLU mask from x.
        ctx.save_for_backward(x, y if ctx.has_residual else None, stats, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, stats, weight, bias = ctx.saved_tensors
        launch = _LaunchConfig(x)
        grad = _to_channels_last(grad)
        masked_grad = torch.empty_like(x) if ctx.has_residual else None
        grad_x = torch.empty_like(x)
        grad_weight = torch.empty_like(weight)
        grad_bias = torch.empty_like(bias)
        _grad_sums_kernel[launch.grid](
            grad, x, y, masked_grad, launch.partials, stats, weight, bias,
            RESIDUAL=ctx.has_residual, RELU=ctx.relu, **launch.kwargs,
        )  # fmt: skip
        _grad_input_kernel[launch.grid](
            grad if masked_grad is None else masked_grad, x, grad_x, grad_weight, grad_bias,
            launch.partials, stats, weight, bias,
            APPLY_RELU_MASK=ctx.relu and not ctx.has_residual, SPLITS=launch.splits, **launch.kwargs,
        )  # fmt: skip
        return grad_x, masked_grad, grad_weight, grad_bias, None, None


def batch_norm_act(x: Tensor, norm: nn.BatchNorm2d, relu: bool, residual: Tensor | None = None) -> Tensor:
    """Compute ``relu(norm(x) + residual)`` on ``Tensor[N, C, H, W]``, for an affine ``norm`` in training mode.

    The running statistics are updated as ``norm`` would update them. ``residual`` requires ``relu=True``.
    """
    if x.numel() == x.shape[1]:
        raise ValueError(f'Batch norm needs more than one value per channel in training, got shape {list(x.shape)}.')
    if residual is not None:
        residual = _to_channels_last(residual.to(x.dtype))
    return _BatchNormAct.apply(_to_channels_last(x), residual, norm.weight, norm.bias, norm, relu)
