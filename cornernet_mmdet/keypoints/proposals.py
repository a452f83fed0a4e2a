"""Sample training boxes for a verifier, the network that classifies a pair of corners, and compute their targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import box_iou
from .structures import Objects, gather_rows, get_box_centers, make_xy_tensor, sides


class BoxTargets(NamedTuple):
    """A verifier's targets for P boxes."""

    quality: Tensor  # [B, P, C] soft class targets in [0, 1]
    loss_mask: Tensor  # [B, P, C] bool: false for a negative inside a crowd region of the class
    matched_boxes: Tensor  # [B, P, 4] the object with the highest IoU
    iou: Tensor  # [B, P] the IoU with that object


def sample_proposals(
    objects: Objects, map_size: tuple[int, int], jittered_count: int, mispaired_count: int, random_count: int
) -> Tensor:
    """Sample boxes ``Tensor[B, jittered_count + mispaired_count + random_count, 4]``.

    Args:
        objects: The ground truth.
        map_size: The height and width of the feature map.
        jittered_count: The number of object boxes with Gaussian noise.
        mispaired_count: The number of boxes that join the corners of two independently sampled objects.
        random_count: The number of boxes with a random position and size.
    """
    boxes = objects.boxes
    valid_first_order = objects.valid.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    valid_counts = objects.valid.sum(1, keepdim=True)

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(len(boxes), *shape, device=boxes.device)

    def sample_objects(count: int) -> Tensor:
        ranks = (sample_uniform(count) * valid_counts).long().clamp(max=valid_first_order.shape[1] - 1)
        return gather_rows(boxes, gather_rows(valid_first_order, ranks))

    jittered = sample_objects(jittered_count)
    noise = torch.randn_like(jittered) * sides(jittered).repeat(1, 1, 2) * 0.25 * sample_uniform(jittered_count, 1)
    mispaired = torch.cat([sample_objects(mispaired_count)[..., :2], sample_objects(mispaired_count)[..., 2:]], -1)
    map_extent = make_xy_tensor(boxes, map_size[1], map_size[0])
    centers = sample_uniform(random_count, 2) * map_extent
    half_sizes = map_extent * torch.exp(-3 * sample_uniform(random_count, 1) - sample_uniform(random_count, 2)) / 2
    random_boxes = torch.cat([centers - half_sizes, centers + half_sizes], -1)
    corners = torch.cat([jittered + noise, mispaired, random_boxes], 1).split(2, -1)
    return torch.cat([torch.minimum(*corners), torch.maximum(*corners)], -1)


def compute_box_targets(boxes: Tensor, objects: Objects, num_classes: int, min_iou: float) -> BoxTargets:
    """Compute the targets of boxes ``Tensor[B, P, 4]``. Quality is linear in IoU: 0 at ``min_iou``, and 1 at 1."""

    def reduce_max_per_class(values: Tensor) -> Tensor:
        maxima = values.new_zeros(*values.shape[:2], num_classes)
        return maxima.scatter_reduce_(2, objects.labels[:, None].expand_as(values), values, 'amax')

    iou = box_iou(boxes, objects.boxes) * objects.valid[:, None]
    quality = ((reduce_max_per_class(iou) - min_iou) / (1 - min_iou)).clamp(min=0)
    centers = get_box_centers(boxes)[:, :, None]
    regions = objects.boxes[:, None]
    is_in_crowd = ((centers >= regions[..., :2]) & (centers <= regions[..., 2:])).all(-1) & objects.crowd[:, None]
    max_iou, matched_indices = iou.max(2)
    loss_mask = (reduce_max_per_class(is_in_crowd.to(iou.dtype)) == 0) | (quality > 0)
    return BoxTargets(quality, loss_mask, gather_rows(objects.boxes, matched_indices), max_iou)
