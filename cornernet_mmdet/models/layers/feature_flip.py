"""Approximate the features of a horizontally flipped image without running the frozen network on it."""

from collections.abc import Callable

import torch
from torch import Tensor

# The ridge penalty, which pulls the linear map toward the identity. It has the weight of this many cells.
_RIDGE_PENALTY = 100.0


class FeatureFlip:
    """Flips a feature map horizontally, and applies a linear map to its channels.

    A spatial flip alone is wrong, because a channel that responds to left edges would then be active on right edges.
    The linear map is fitted by least squares to the features of example images and of their flips.

    Args:
        compute_features: The frozen network, from ``Tensor[1, 3, H, W]`` to ``Tensor[1, C, h, w]``.
        images: The example images, ``Tensor[B, 3, H, W]``.
        groups: The number of equally sized channel groups. Each has a separate linear map.
    """

    @torch.no_grad()
    def __init__(self, compute_features: Callable[[Tensor], Tensor], images: Tensor, groups: int) -> None:
        self.groups = groups
        original = self._to_rows(torch.cat([compute_features(image) for image in images.split(1)]))
        flipped = self._to_rows(torch.cat([compute_features(image.flip(3)).flip(3) for image in images.split(1)]))
        inputs = torch.cat([original, flipped], 1)
        targets = torch.cat([flipped, original], 1)
        penalty = _RIDGE_PENALTY * torch.eye(inputs.shape[2])
        self.matrices = torch.linalg.solve(inputs.mT @ inputs + penalty, inputs.mT @ targets + penalty)

    def _to_rows(self, features: Tensor) -> Tensor:
        """Reshape ``Tensor[B, C, h, w]`` to ``Tensor[groups, B h w, C / groups]``."""
        return features.permute(0, 2, 3, 1).flatten(0, 2).unflatten(1, (self.groups, -1)).transpose(0, 1).float()

    def __call__(self, features: Tensor) -> Tensor:
        batch_size, channels, height, width = features.shape
        rows = (self._to_rows(features.flip(3)) @ self.matrices).transpose(0, 1)
        return rows.reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)
