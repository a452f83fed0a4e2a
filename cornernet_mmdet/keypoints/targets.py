"""Heatmap and offset targets for keypoints."""

import torch
from torch import Tensor

from .structures import Objects, PointTargets, make_xy_tensor

#: The heatmap value inside a crowd region. It exceeds every value of a Gaussian except its peak of 1.
CROWD_VALUE = 1 - 2**-20
# The number of objects that are rendered at once. It bounds the memory for a crowded image.
_OBJECTS_PER_CHUNK = 128


def compute_gaussian_radius(width: Tensor, height: Tensor, min_iou: float) -> Tensor:
    """Compute how far both corners can move inward until the IoU with the original box falls to ``min_iou``."""
    half_perimeter = width + height
    return (half_perimeter - (half_perimeter.square() - 4 * (1 - min_iou) * width * height).sqrt()) / 4


def compute_point_targets(points: Tensor, objects: Objects, shape: tuple[int, int, int]) -> PointTargets:
    """Compute the targets for one keypoint ``[B, N, 2]`` of each object, on a heatmap of ``shape`` (C, H, W)."""
    num_classes, height, width = shape
    cells = torch.minimum(points.floor(), make_xy_tensor(points, width - 1, height - 1))
    y_profiles = _compute_axis_profiles(height, cells[..., 1], objects.boxes[..., 1::2], objects)
    x_profiles = _compute_axis_profiles(width, cells[..., 0], objects.boxes[..., 0::2], objects)
    y_profiles = y_profiles * torch.where(objects.crowd, CROWD_VALUE, objects.valid.to(y_profiles.dtype))[..., None]

    heatmap = points.new_zeros(len(points), num_classes, height * width)
    for start in range(0, points.shape[1], _OBJECTS_PER_CHUNK):
        chunk = slice(start, start + _OBJECTS_PER_CHUNK)
        object_maps = (y_profiles[:, chunk, :, None] * x_profiles[:, chunk, None, :]).flatten(2)
        heatmap.scatter_reduce_(1, objects.labels[:, chunk, None].expand_as(object_maps), object_maps, 'amax')
    heatmap = heatmap.unflatten(2, (height, width)).contiguous(memory_format=torch.channels_last)
    return PointTargets(heatmap, cells.long(), points - cells)


def _compute_axis_profiles(length: int, centers: Tensor, intervals: Tensor, objects: Objects) -> Tensor:
    """Compute one axis ``[B, N, length]`` of each object's Gaussian, or of a crowd region's mask.

    ``centers [B, N]`` are the keypoints' cells on that axis, and ``intervals [B, N, 2]`` the boxes' start and end.
    """
    positions = torch.arange(length, device=centers.device, dtype=centers.dtype)
    distances = (positions - centers[..., None]).abs()
    gaussians = torch.exp(-0.5 * (distances / objects.sigmas[..., None]).square())
    gaussians = gaussians * (distances <= objects.radii[..., None])
    is_in_box = (positions >= intervals[..., :1].floor()) & (positions <= intervals[..., 1:])
    return torch.where(objects.crowd[..., None], is_in_box, gaussians)
