"""3x3 convolution with Winograd's F(4x4, 3x3) algorithm (Lavin and Gray, 2015), as matrix products.

It needs a quarter of the multiplications, which makes wide layers faster on a CPU. Results differ by about 1e-5.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _build_2d_transform(rows: list[list[float]]) -> Tensor:
    """Extend a 1D transform matrix to flattened 2D tiles."""
    matrix = torch.tensor(rows, dtype=torch.float64, device='cpu')
    return torch.kron(matrix, matrix).float()


# The interpolation points are 0, 1, -1, 2, -2 and infinity.
_INPUT_TRANSFORM = _build_2d_transform(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
# Each finite interpolation point, and the divisor of its row in the filter transform.
_POINTS = ((0, 4), (1, -6), (-1, -6), (2, 24), (-2, 24))
_FILTER_TRANSFORM = _build_2d_transform(
    [*([x**power / divisor for power in range(3)] for x, divisor in _POINTS), [0, 0, 1]]
)
_OUTPUT_TRANSFORM = _build_2d_transform([[*(x**power for x, _ in _POINTS), float(power == 3)] for power in range(4)])
# The number of tiles that are transformed at once, so that they stay in the CPU cache.
_TILES_PER_CHUNK = 128
_MIN_CELLS = 1024


def should_use_winograd() -> bool:
    """Return whether this CPU benefits. Winograd is faster with AVX2; with AVX-512, oneDNN's direct method ties."""
    return torch.backends.cpu.get_cpu_capability() == 'AVX2'


def conv2d(features: Tensor, weight: Tensor, bias: Tensor | None, *conv_args: Any) -> Tensor:
    """Compute ``F.conv2d``, with Winograd where that is faster. ``conv_args`` are stride, padding, dilation, groups."""
    is_supported = weight.shape[2:] == (3, 3) and conv_args == ((1, 1), (1, 1), (1, 1), 1)
    is_cpu_float32 = features.is_cpu and features.dtype == torch.float32 and not torch.is_autocast_enabled('cpu')
    min_channels = 64 if torch.is_grad_enabled() else 128  # the backward pass gains more than the forward pass
    if (
        is_supported
        and is_cpu_float32
        and min(weight.shape[:2]) >= min_channels
        and features[:, 0].numel() >= _MIN_CELLS
        and should_use_winograd()
    ):
        return _WinogradConvolution.apply(features, weight, bias)
    return F.conv2d(features, weight, bias, *conv_args)


def _extract_tiles(features: Tensor, overlap: int) -> Tensor:
    """Return the zero-padded map's 4x4 tiles, each grown by ``overlap``, as ``[B, rows, columns, side, side, C]``."""
    height, width = features.shape[2:]
    padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, overlap, overlap - width % -4, overlap, overlap - height % -4))
    return padded.unfold(1, 4 + 2 * overlap, 4).unfold(2, 4 + 2 * overlap, 4).movedim(3, 5)


def _iter_chunks(tiles: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield slices of images and of tile rows that each cover about ``_TILES_PER_CHUNK`` tiles."""
    batch_size, row_count, column_count = tiles.shape[:3]
    images_per_chunk = max(_TILES_PER_CHUNK // (row_count * column_count), 1)
    rows_per_chunk = max(_TILES_PER_CHUNK // column_count, 1)
    for image in range(0, batch_size, images_per_chunk):
        for row in range(0, row_count, rows_per_chunk):
            yield slice(image, image + images_per_chunk), slice(row, row + rows_per_chunk)


def _multiply_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Multiply ``matrix [M, K]`` by each of ``tiles [N, K, C]``. Many small products fit the cache better than one."""
    return matrix.expand(len(tiles), -1, -1).bmm(tiles)


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Transform N tiles ``[..., side, side, C]`` to ``[36, N, C]``."""
    return _multiply_tiles(matrix, tiles.reshape(-1, matrix.shape[1], tiles.shape[-1])).transpose(0, 1)


def _convolve_features(features: Tensor, filters: Tensor) -> Tensor:
    """Convolve ``features`` with transformed ``filters [36, in_channels, out_channels]``."""
    out_channels = filters.shape[2]
    tiles = _extract_tiles(features, 1)
    output = features.new_empty(len(tiles), 4 * tiles.shape[1], 4 * tiles.shape[2], out_channels)
    output_tiles = output.unfold(1, 4, 4).unfold(2, 4, 4).movedim(3, 5)
    for chunk in _iter_chunks(tiles):
        products = _transform_tiles(_INPUT_TRANSFORM, tiles[chunk]).bmm(filters)
        output_tiles[chunk] = _multiply_tiles(_OUTPUT_TRANSFORM, products.transpose(0, 1)).view_as(output_tiles[chunk])
    height, width = features.shape[2:]
    # Without detach, autograd treats the result as a view and forbids an in-place ReLU.
    return output[:, :height, :width].contiguous().permute(0, 3, 1, 2).detach()


def _compute_weight_gradient(features: Tensor, grad: Tensor) -> Tensor:
    tiles = _extract_tiles(features, 1)
    grad_tiles = _extract_tiles(grad, 0)
    total = features.new_zeros(36, grad.shape[1], features.shape[1])
    for chunk in _iter_chunks(tiles):
        transformed_grad = _transform_tiles(_OUTPUT_TRANSFORM.T, grad_tiles[chunk])
        total.baddbmm_(transformed_grad.mT, _transform_tiles(_INPUT_TRANSFORM, tiles[chunk]))
    return _multiply_tiles(_FILTER_TRANSFORM.T, total.transpose(0, 1)).unflatten(1, (3, 3)).permute(0, 3, 1, 2)


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(features, weight)
        output = _convolve_features(features, _transform_tiles(_FILTER_TRANSFORM, weight.permute(0, 2, 3, 1)).mT)
        return output if bias is None else output.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        grad_input = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            flipped_filters = _transform_tiles(_FILTER_TRANSFORM.flip(1), weight.permute(0, 2, 3, 1))
            grad_input = _convolve_features(grad, flipped_filters)
        if ctx.needs_input_grad[1]:
            grad_weight = _compute_weight_gradient(features, grad)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum((0, 2, 3))
        return grad_input, grad_weight, grad_bias
