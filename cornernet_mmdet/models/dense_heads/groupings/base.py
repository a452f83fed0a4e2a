"""The interface between the head and a grouping."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from ....keypoints.structures import Candidates, Peaks, PointMaps, Targets
from ...task_modules import DecodeSettings


class StackMaps(NamedTuple):
    """The feature maps and heatmaps of one ``CornerStack``."""

    features: Tensor  # [B, F, H, W], before any pooling
    top_left: PointMaps
    bottom_right: PointMaps
    context: Tensor | None = None  # [B, F', H', W'], the coarser feature map at the head's context_index


class Grouping(nn.Module, ABC):
    """The base class of modules that pair corners into scored boxes. A grouping has its own layers and losses.

    The head builds one for each stack, and passes a ``HeadSpec`` as ``spec``. Both methods run inside CUDA graphs, so
    their shapes must not depend on the data, and they must not copy values to the host.
    """

    #: If true, each heatmap has one channel for all classes, every peak has label 0, and ``pair`` sets the labels.
    shares_corners = False

    @abstractmethod
    def loss(self, maps: StackMaps, targets: Targets, top_left: Tensor, bottom_right: Tensor) -> dict[str, Tensor]:
        """Compute the grouping's losses, by name.

        Args:
            maps: The stack's outputs.
            targets: The stack's training targets.
            top_left: The feature patches ``[B, N, 9 F]`` at the ground-truth top-left corners.
            bottom_right: The feature patches ``[B, N, 9 F]`` at the ground-truth bottom-right corners.
        """

    @abstractmethod
    def pair(
        self, maps: StackMaps, top_left: Peaks, bottom_right: Peaks, settings: DecodeSettings, stride: float
    ) -> Candidates:
        """Pair the peaks into scored boxes, in cells of ``stride`` input pixels."""
