"""Sample a feature map around points and inside boxes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .structures import gather_rows


def get_window_indices(cells: Tensor, radius: int, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Enumerate, in row-major order, the ``S = (2 radius + 1)^2`` cells around each of ``cells [B, K, 2]``.

    Returns:
        Their indices ``[B, K, S]`` in the flattened map, 0 for those outside it; the mask ``[B, K, S]`` of those
        inside it; and their x, y offsets ``[S, 2]`` from the window's center.
    """
    axis_offsets = torch.arange(-radius, radius + 1, device=cells.device)
    offsets = torch.stack(torch.meshgrid(axis_offsets, axis_offsets, indexing='xy'), -1).view(-1, 2)
    x, y = (cells[:, :, None] + offsets).unbind(-1)
    in_bounds = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return (y * width + x) * in_bounds, in_bounds, offsets


def gather_patches(features: Tensor, cells: Tensor) -> Tensor:
    """Gather the zero-padded 3x3 neighborhoods of ``cells [B, K, 2]`` from ``features [B, F, H, W]``.

    Returns:
        ``Tensor[B, K, 9 F]``, ordered by row, column, channel.
    """
    batch_size, _, height, width = features.shape
    indices, in_bounds, _ = get_window_indices(cells, 1, height, width)
    patches = gather_rows(features.permute(0, 2, 3, 1).flatten(1, 2), indices.flatten(1))
    return (patches * in_bounds.view(batch_size, -1, 1)).view(batch_size, cells.shape[1], -1)


def sample_box_features(
    features: Tensor, boxes: Tensor, grid_size: int, margin: float = 0.0, map_size: Sequence[int] | None = None
) -> Tensor:
    """Sample ``features`` bilinearly on a regular grid across each box.

    Args:
        features: ``Tensor[B, F, H, W]``.
        boxes: ``Tensor[B, P, 4]``.
        grid_size: The number of grid points along each side.
        margin: How far the grid extends beyond each edge, as a fraction of the box's side. With 0, the outermost
            points lie on the edges.
        map_size: The height and width of the map in whose cells ``boxes`` are given, if it is not ``features``.
            Both maps must cover the same image.

    Returns:
        ``Tensor[B, P, F grid_size^2]``.
    """
    height, width = map_size or features.shape[2:]
    fractions = torch.linspace(-margin, 1 + margin, grid_size, device=boxes.device)[:, None]
    x1, y1, x2, y2 = boxes[:, None].unbind(-1)
    x = (x1 + fractions * (x2 - x1)) * (2 / width) - 1
    y = (y1 + fractions * (y2 - y1)) * (2 / height) - 1
    # With the boxes along the last axis, the result is a transposed view, which a linear layer reads without a copy.
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1).flatten(1, 2)
    return F.grid_sample(features.to(grid.dtype), grid, align_corners=False).flatten(1, 2).transpose(1, 2)
