"""The layers, loss and decoding of one type of keypoint."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmdet.utils import ConfigType
from mmengine.model import bias_init_with_prob
from torch import Tensor, nn

from ...keypoints.peaks import extract_peaks
from ...keypoints.sampling import gather_patches
from ...keypoints.structures import Peaks, PointMaps, PointTargets
from ...registry import MODELS
from ..layers import DenseBranch, SparseBranch
from ..task_modules import DecodeSettings


@dataclass(frozen=True)
class HeadSpec:
    """The settings from which the head's branches and groupings are built. ``CornerHead`` documents each one."""

    num_classes: int
    in_channels: int
    feat_channels: int
    prior: float
    centroid_radius: int
    norm_cfg: ConfigType
    loss_heatmap: ConfigType
    loss_offset: ConfigType
    context_channels: int | None = None


class KeypointBranch(nn.Module):
    """Predicts the heatmap and offsets of one type of keypoint: top-left corners, bottom-right corners or centers.

    Args:
        spec: The head's settings.
        pooling: The config of the pooling block.
        vertical: The directions in which that block pools along columns.
        horizontal: The directions in which that block pools along rows.
    """

    def __init__(self, spec: HeadSpec, pooling: ConfigType, vertical: Sequence[str], horizontal: Sequence[str]) -> None:
        super().__init__()
        pooling_args = dict(
            in_channels=spec.in_channels, vertical=vertical, horizontal=horizontal, norm_cfg=spec.norm_cfg
        )
        self.centroid_radius = spec.centroid_radius
        self.pooling = MODELS.build(pooling, default_args=pooling_args)
        self.heatmap = DenseBranch(spec.in_channels, spec.feat_channels, spec.num_classes)
        self.offset = SparseBranch(spec.in_channels, spec.feat_channels, 2)
        self.loss_heatmap = MODELS.build(spec.loss_heatmap)
        self.loss_offset = MODELS.build(spec.loss_offset)
        assert self.heatmap.out.bias is not None
        nn.init.constant_(self.heatmap.out.bias, bias_init_with_prob(spec.prior))

    def forward(self, features: Tensor) -> PointMaps:
        pooled = self.pooling(features)
        return PointMaps(pooled, self.heatmap(pooled))

    def loss(self, maps: PointMaps, targets: PointTargets, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the heatmap loss, the offset loss, and the patches ``[B, N, 9 F]`` at the ground-truth keypoints."""
        patches = gather_patches(maps.features, targets.cells)
        offset_loss = self.loss_offset(self.offset(patches), targets.offsets, valid)
        return self.loss_heatmap(maps.logits, targets.heatmap), offset_loss, patches

    def decode_peaks(self, maps: PointMaps, settings: DecodeSettings) -> Peaks:
        """Return the top-scoring keypoints, refined by the predicted offsets."""
        peaks = extract_peaks(maps, settings.corner_topk, settings.local_maximum_kernel, self.centroid_radius)
        return peaks._replace(points=peaks.points + self.offset(peaks.patches))
