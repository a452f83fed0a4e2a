"""The tuples of tensors that pass between target assignment, the head and decoding, and helpers for boxes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

#: The score of a slot that holds no peak or no box.
REJECTED = -1.0


class GroundTruth(NamedTuple):
    """The annotations of a batch, padded with empty boxes."""

    boxes: Tensor  # [B, N, 4] in pixels of the network's input
    labels: Tensor  # [B, N]
    crowd: Tensor  # [B, N] bool


class Objects(NamedTuple):
    """The ground truth in cells of a feature map."""

    boxes: Tensor  # [B, N, 4], clipped to the map
    labels: Tensor  # [B, N]
    valid: Tensor  # [B, N] bool: true for a single object with a positive area
    crowd: Tensor  # [B, N] bool: true for a crowd region with a positive area
    radii: Tensor  # [B, N] the radius at which the object's Gaussian is truncated
    sigmas: Tensor  # [B, N] the standard deviation of the object's Gaussian


class PointTargets(NamedTuple):
    """The training targets for one type of keypoint."""

    heatmap: Tensor  # [B, C, H, W]
    cells: Tensor  # [B, N, 2] int64
    offsets: Tensor  # [B, N, 2] from the cell's origin


class Targets(NamedTuple):
    """The training targets of one feature map."""

    objects: Objects
    top_left: PointTargets
    bottom_right: PointTargets


class PointMaps(NamedTuple):
    """The network's dense output for one type of keypoint."""

    features: Tensor  # [B, F, H, W]
    logits: Tensor  # [B, C, H, W]


class Peaks(NamedTuple):
    """The top-scoring keypoints of one type."""

    scores: Tensor  # [B, K]
    labels: Tensor  # [B, K]
    points: Tensor  # [B, K, 2], including the predicted offsets
    patches: Tensor  # [B, K, 9 F], the input of a SparseBranch


class Candidates(NamedTuple):
    """Scored boxes, padded with the score ``REJECTED``."""

    boxes: Tensor  # [B, P, 4]
    scores: Tensor  # [B, P]
    labels: Tensor  # [B, P]
    corner_scores: Tensor  # [B, P, 2]: top-left, bottom-right
    # [B, P] the score of the last of the top-k corners, or NaN if the network's outputs were not finite.
    # CornerStack sets it after the grouping.
    cutoff: Tensor | None = None

    def map_fields(self, transform: Callable[[Tensor], Tensor]) -> 'Candidates':
        """Apply ``transform`` to each tensor."""
        return Candidates(*(transform(field) for field in self if field is not None))

    def gather_boxes(self, indices: Tensor) -> 'Candidates':
        """Return the candidates at ``indices [B, M]``."""
        return self.map_fields(lambda field: gather_rows(field, indices))


def concatenate_candidates(views: list[Candidates]) -> Candidates:
    """Concatenate several sets of candidates for the same batch along the box dimension."""
    return Candidates(*(torch.cat(fields, 1) for fields in zip(*views, strict=True) if fields[0] is not None))


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Gather ``indices [B, M]`` along dimension 1 of ``Tensor[B, N]`` or ``Tensor[B, N, D]``."""
    if values.dim() == 3:
        indices = indices[..., None].expand(-1, -1, values.shape[2])
    return values.gather(1, indices)


def divide_indices(indices: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """Return ``divmod`` of non-negative ``indices``. ``//`` and ``%`` export as operators that some runtimes lack."""
    quotients = indices.div(divisor, rounding_mode='trunc')
    return quotients, indices - quotients * divisor


def sides(boxes: Tensor) -> Tensor:
    """Return the width and height ``[..., 2]`` of ``boxes [..., 4]``."""
    return boxes[..., 2:] - boxes[..., :2]


def get_box_centers(boxes: Tensor) -> Tensor:
    """Return the centers ``[..., 2]`` of ``boxes [..., 4]``."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def make_xy_tensor(reference: Tensor, x: float, y: float) -> Tensor:
    """Create ``[x, y]`` on the device of ``reference``. A CUDA graph cannot capture a copy from the host."""
    return torch.stack([reference.new_full((), x), reference.new_full((), y)])
