"""Grouping with the center keypoint of Duan et al., "CenterNet: Keypoint Triplets for Object Detection" (2019)."""

from typing import Any

import torch
from mmdet.utils import ConfigType
from torch import Tensor

from ....keypoints.pairing import find_center_scores
from ....keypoints.structures import REJECTED, Candidates, Peaks, Targets, get_box_centers
from ....keypoints.targets import compute_point_targets
from ....registry import MODELS
from ...task_modules import DecodeSettings
from ..keypoint_branch import HeadSpec, KeypointBranch
from .base import StackMaps
from .embedding import EmbeddingGrouping


@MODELS.register_module()
class TripletGrouping(EmbeddingGrouping):
    """Pairs by embedding, and keeps a box only if a center keypoint of its class lies in its central region.

    A box's score is the mean of its three keypoints' scores.

    Args:
        spec: The head's settings, which the head passes.
        large_side: If the area of a box exceeds ``large_side**2`` input pixels, its central region spans a fifth of
            each side instead of a third.
        pooling: The config of the block that precedes the center's branches.
        **kwargs: The arguments of :class:`EmbeddingGrouping`.
    """

    def __init__(
        self,
        spec: HeadSpec,
        large_side: float = 150,
        pooling: ConfigType = dict(type='cornernet_mmdet.CornerPooling'),
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.large_side = large_side
        # Pooling in both directions gives the maximum of the whole column or row.
        self.centre = KeypointBranch(spec, pooling, ['top', 'bottom'], ['left', 'right'])

    def loss(self, maps: StackMaps, targets: Targets, top_left: Tensor, bottom_right: Tensor) -> dict[str, Tensor]:
        objects = targets.objects
        _, num_classes, height, width = maps.top_left.logits.shape
        center_targets = compute_point_targets(get_box_centers(objects.boxes), objects, (num_classes, height, width))
        heatmap_loss, offset_loss, _ = self.centre.loss(self.centre(maps.features), center_targets, objects.valid)
        # Halved, so that the center has the same weight as one corner.
        return super().loss(maps, targets, top_left, bottom_right) | dict(centre_loss=(heatmap_loss + offset_loss) / 2)

    def pair(
        self, maps: StackMaps, top_left: Peaks, bottom_right: Peaks, settings: DecodeSettings, stride: float
    ) -> Candidates:
        pairs = super().pair(maps, top_left, bottom_right, settings, stride)
        center_peaks = self.centre.decode_peaks(self.centre(maps.features), settings)
        center_scores = find_center_scores(pairs, center_peaks, (self.large_side / stride) ** 2)
        is_confirmed = (pairs.scores >= 0) & (center_scores >= 0)
        return pairs._replace(scores=torch.where(is_confirmed, (2 * pairs.scores + center_scores) / 3, REJECTED))
