"""The layers of the corner head for one feature map."""

from dataclasses import replace

import torch
from mmdet.utils import ConfigType
from torch import Tensor, nn

from ...keypoints.structures import Candidates, Targets
from ...ops.streams import run_on_side_stream
from ...registry import MODELS
from ..task_modules import DecodeSettings
from .groupings import Grouping, StackMaps
from .keypoint_branch import HeadSpec, KeypointBranch


class CornerStack(nn.Module):
    """The top-left branch, the bottom-right branch and the grouping for one feature map, such as one hourglass's."""

    def __init__(self, spec: HeadSpec, pooling: ConfigType, grouping: ConfigType) -> None:
        super().__init__()
        grouping_class = MODELS.get(grouping['type']) if isinstance(grouping['type'], str) else grouping['type']
        self.heatmap_channels = 1 if getattr(grouping_class, 'shares_corners', False) else spec.num_classes
        corner_spec = replace(spec, num_classes=self.heatmap_channels)
        self.top_left = KeypointBranch(corner_spec, pooling, ['top'], ['left'])
        self.bottom_right = KeypointBranch(corner_spec, pooling, ['bottom'], ['right'])
        self.grouping: Grouping = MODELS.build(grouping, default_args=dict(spec=spec))

    def forward(self, features: Tensor, context: Tensor | None = None) -> StackMaps:
        return StackMaps(features, self.top_left(features), self.bottom_right(features), context)

    def loss(self, maps: StackMaps, targets: Targets) -> dict[str, Tensor]:
        """Compute the heatmap and offset losses, each averaged over the two corners, and the grouping's losses."""
        valid = targets.objects.valid
        tl_heatmap_loss, tl_offset_loss, tl_patches = self.top_left.loss(maps.top_left, targets.top_left, valid)
        br_heatmap_loss, br_offset_loss, br_patches = self.bottom_right.loss(
            maps.bottom_right, targets.bottom_right, valid
        )
        losses = dict(det_loss=(tl_heatmap_loss + br_heatmap_loss) / 2, off_loss=(tl_offset_loss + br_offset_loss) / 2)
        return losses | self.grouping.loss(maps, targets, tl_patches, br_patches)

    def decode_boxes(self, maps: StackMaps, settings: DecodeSettings, stride: float) -> Candidates:
        """Return scored boxes, in cells of ``stride`` input pixels."""
        with run_on_side_stream('peaks', *maps.top_left) as wait_for_side_stream:
            top_left = self.top_left.decode_peaks(maps.top_left, settings)
        bottom_right = self.bottom_right.decode_peaks(maps.bottom_right, settings)
        wait_for_side_stream()
        candidates = self.grouping.pair(maps, top_left, bottom_right, settings, stride)
        # Decoding drops non-finite values, so an overflow would silently lose boxes. Adding 0 * checksum makes the
        # cutoff NaN in that case, without a device-to-host synchronization.
        outputs = (
            maps.top_left.logits,
            maps.bottom_right.logits,
            top_left.points,
            bottom_right.points,
            candidates.boxes,
            candidates.scores,
        )
        checksum = torch.stack([output.sum(dtype=torch.float32) for output in outputs]).sum()
        cutoff = torch.maximum(top_left.scores[:, -1:], bottom_right.scores[:, -1:]) + 0 * checksum
        return candidates._replace(cutoff=cutoff.expand_as(candidates.scores))
