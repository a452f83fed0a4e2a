"""Grouping of class-agnostic corners, in which the verifier predicts the class."""

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn

from ....keypoints.sampling import sample_box_features
from ....keypoints.structures import REJECTED, Candidates, Peaks, concatenate_candidates, sides
from ....registry import MODELS
from ...layers.conv_blocks import reset_conv_weights
from ...task_modules import DecodeSettings
from ..keypoint_branch import HeadSpec
from .base import StackMaps
from .verifier import VerifierGrouping, encode_box_sizes

# The context map is sampled at the cell centers of a 3x3 partition of the box.
_CONTEXT_GRID_SIZE = 3
# A box's score is pair_score^e * class_score^(1 - e), with this exponent e.
_PAIR_SCORE_EXPONENT = 0.4
_CLASSES_PER_BOX = 2


@MODELS.register_module()
class SharedVerifierGrouping(VerifierGrouping):
    """A :class:`VerifierGrouping` for single-channel heatmaps, which all classes share.

    A corner carries little information about the class, and a shared heatmap is trained on all objects. The verifier
    also receives the box's size, and the head's context map if there is one. Each box is returned for its two top
    classes. The second one gets the first one's score times ``(second_class_score / first_class_score)^2``.

    Args:
        spec: The head's settings, which the head passes.
        context_channels: The channel count to which the context map is reduced before it is sampled.
        **kwargs: The arguments of :class:`VerifierGrouping`.
    """

    shares_corners = True
    size_error_weight = 0.5

    def __init__(self, spec: HeadSpec, context_channels: int = 64, **kwargs: int) -> None:
        super().__init__(spec, **kwargs)
        hidden_size = self.hidden.out_features
        self.from_size = nn.Linear(2, hidden_size, bias=False)
        if spec.context_channels:
            self.reduce_context = ConvModule(spec.context_channels, context_channels, 1, norm_cfg=spec.norm_cfg)
            self.from_context = nn.Linear(context_channels * _CONTEXT_GRID_SIZE**2, hidden_size, bias=False)
        reset_conv_weights(self)

    def _compute_box_features(self, maps: StackMaps, boxes: Tensor) -> Tensor:
        hidden = super()._compute_box_features(maps, boxes) + self.from_size(encode_box_sizes(sides(boxes)))
        if maps.context is None:
            return hidden
        context = self.reduce_context(maps.context)
        samples = sample_box_features(
            context, boxes, _CONTEXT_GRID_SIZE, -0.5 / _CONTEXT_GRID_SIZE, maps.features.shape[2:]
        )
        return hidden + self.from_context(samples)

    def pair(
        self, maps: StackMaps, top_left: Peaks, bottom_right: Peaks, settings: DecodeSettings, stride: float
    ) -> Candidates:
        pairs = self._propose_pairs(top_left, bottom_right, self.boxes_per_corner * settings.corner_topk)
        logits, boxes = self._classify_and_refine(maps, pairs.boxes)
        class_scores, labels = logits.sigmoid().topk(min(_CLASSES_PER_BOX, logits.shape[2]))
        top_scores = class_scores[..., :1]
        scores = pairs.scores.abs()[..., None] ** _PAIR_SCORE_EXPONENT * top_scores ** (1 - _PAIR_SCORE_EXPONENT)
        scores = scores * (class_scores / top_scores.clamp(min=1e-12)) ** 2
        scores = torch.where(pairs.scores[..., None] >= 0, scores, REJECTED)
        return concatenate_candidates(
            [
                Candidates(boxes, rank_scores, rank_labels, pairs.corner_scores)
                for rank_scores, rank_labels in zip(scores.unbind(2), labels.unbind(2), strict=True)
            ]
        )
