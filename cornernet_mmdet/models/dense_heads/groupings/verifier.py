"""Grouping with a verifier: a small network that classifies and refines the box that two corners span."""

import torch
from mmcv.cnn import ConvModule
from mmengine.model import bias_init_with_prob
from torch import Tensor, nn

from ....keypoints.losses import quality_focal_loss, regression_loss
from ....keypoints.pairing import best_pairs
from ....keypoints.peaks import extract_peaks
from ....keypoints.proposals import compute_box_targets, sample_proposals
from ....keypoints.sampling import sample_box_features
from ....keypoints.structures import REJECTED, Candidates, Peaks, Targets, sides
from ....registry import MODELS
from ...layers import SparseBranch
from ...task_modules import DecodeSettings
from ..keypoint_branch import HeadSpec
from .base import Grouping, StackMaps

# Features are sampled on a 5x5 grid from edge to edge of the box, plus one ring of points outside it.
_GRID_SIZE = 7
_GRID_MARGIN = 0.25
# The classification target rises from 0 at this IoU with an object.
_ZERO_QUALITY_IOU = 0.3
# Only boxes above this IoU with an object contribute to the refinement loss.
_MIN_REFINE_IOU = 0.45
# The typical log of a side in cells. Subtracting it centers the size targets at 0.
_LOG_SIZE_OFFSET = 2.5
# The typical shift of an edge as a fraction of the box's side, which an output of 1 stands for.
_SHIFT_SCALE = 0.2
_MAX_BOXES_PER_CORNER = 10


def encode_box_sizes(box_sizes: Tensor) -> Tensor:
    """Convert widths and heights in cells to the centered log scale on which the corners predict them."""
    return box_sizes.clamp(min=0.5).log() - _LOG_SIZE_OFFSET


def _get_shift_scales(boxes: Tensor) -> Tensor:
    """Return the side ``[B, P, 4]`` relative to which each box coordinate's shift is measured."""
    return sides(boxes).clamp(min=1).repeat(1, 1, 2)


@MODELS.register_module()
class VerifierGrouping(Grouping):
    """Proposes pairs from the box size that each corner predicts, then classifies and refines each proposed box.

    A pair's score is ``sqrt(top_left_score * bottom_right_score) * exp(-size_error)``. A box's score is the geometric
    mean of its pair's score and its class probability, which the layer ``rating`` predicts. Classifying pairs follows
    Duan et al., "Corner Proposal Network" (2020).

    Args:
        spec: The head's settings, which the head passes.
        channels: The channel count to which the stack's feature map is reduced before boxes are sampled from it.
            ``None`` samples it without a reduction.
        hidden: The size of the verifier's hidden layer.
        samples: The number of training boxes per image. Of every 15, 6 are jittered objects, 4 are the top predicted
            pairs, 3 join the corners of two objects and 2 are random.
        size_weight: The weight of the loss on the box sizes that the corners predict.
        verify_weight: The weight of the classification loss.
        refine_weight: The weight of the box refinement loss.
        boxes_per_corner: At test time, ``boxes_per_corner * corner_topk`` pairs are classified.
    """

    size_error_weight = 1.0

    def __init__(
        self,
        spec: HeadSpec,
        channels: int | None = 32,
        hidden: int = 256,
        samples: int = 240,
        size_weight: float = 0.5,
        verify_weight: float = 1.0,
        refine_weight: float = 2.0,
        boxes_per_corner: int = 3,
    ) -> None:
        super().__init__()
        if boxes_per_corner not in range(1, _MAX_BOXES_PER_CORNER + 1):
            raise ValueError(f'boxes_per_corner must be from 1 to {_MAX_BOXES_PER_CORNER}, got {boxes_per_corner!r}.')
        self.boxes_per_corner = boxes_per_corner
        self.sample_unit = max(samples // 15, 1)  # each source of training boxes yields a multiple of this
        self.centroid_radius = spec.centroid_radius
        self.size_weight = size_weight
        self.verify_weight = verify_weight
        self.refine_weight = refine_weight
        self.top_left_size = SparseBranch(spec.in_channels, spec.feat_channels, 2)
        self.bottom_right_size = SparseBranch(spec.in_channels, spec.feat_channels, 2)
        self.reduce = ConvModule(spec.in_channels, channels, 1, norm_cfg=spec.norm_cfg) if channels else nn.Identity()
        self.hidden = nn.Linear((channels or spec.in_channels) * _GRID_SIZE**2, hidden)
        self.rating = nn.Linear(hidden, spec.num_classes)
        self.shift = nn.Linear(hidden, 4)
        nn.init.constant_(self.rating.bias, bias_init_with_prob(spec.prior))
        for weight in self.shift.parameters():
            nn.init.zeros_(weight)

    def _propose_pairs(self, top_left: Peaks, bottom_right: Peaks, count: int) -> Candidates:
        """Return the ``count`` top pairs, by their corner scores and the error of their predicted sizes."""
        # All sizes have x and y on the first axis, as best_pairs stores them.
        tl_sizes = self.top_left_size(top_left.patches).permute(2, 0, 1).contiguous()
        br_sizes = self.bottom_right_size(bottom_right.patches).permute(2, 0, 1).contiguous()

        def score_pairs(rows: slice, box_sizes: Tensor) -> Tensor:
            encoded_sizes = encode_box_sizes(box_sizes.permute(3, 0, 1, 2))
            tl_error = (encoded_sizes - tl_sizes[:, :, rows, None]).abs()
            br_error = (encoded_sizes - br_sizes[:, :, None]).abs()
            size_error = (tl_error + br_error).mean(0)
            corner_scores = (top_left.scores[:, rows, None] * bottom_right.scores[:, None]).abs().sqrt()
            return corner_scores * torch.exp(-self.size_error_weight * size_error)

        return best_pairs(top_left, bottom_right, score_pairs, count)

    def _compute_box_features(self, maps: StackMaps, boxes: Tensor) -> Tensor:
        """Return the hidden layer's activations ``[B, P, hidden]`` before the ReLU."""
        return self.hidden(sample_box_features(self.reduce(maps.features), boxes, _GRID_SIZE, _GRID_MARGIN))

    def _score_boxes(self, maps: StackMaps, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class logits ``[B, P, C]`` and relative edge shifts ``[B, P, 4]`` for ``boxes [B, P, 4]``."""
        hidden = self._compute_box_features(maps, boxes).relu()
        return self.rating(hidden).float(), self.shift(hidden).float() * _SHIFT_SCALE

    def _classify_and_refine(self, maps: StackMaps, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class logits ``[B, P, C]`` and the refined boxes ``[B, P, 4]``."""
        logits, shifts = self._score_boxes(maps, boxes)
        return logits, boxes + shifts * _get_shift_scales(boxes)

    @torch.no_grad()
    def _sample_training_boxes(self, maps: StackMaps, targets: Targets) -> Tensor:
        unit = self.sample_unit
        height, width = maps.features.shape[2:]
        top_left = extract_peaks(maps.top_left, 3 * unit, 3, self.centroid_radius)
        bottom_right = extract_peaks(maps.bottom_right, 3 * unit, 3, self.centroid_radius)
        # The peaks have no offsets yet, so add the mean offset of half a cell.
        predicted_boxes = self._propose_pairs(top_left, bottom_right, 4 * unit).boxes + 0.5
        sampled_boxes = sample_proposals(
            targets.objects, (height, width), jittered_count=6 * unit, mispaired_count=3 * unit, random_count=2 * unit
        )
        return torch.cat([sampled_boxes, predicted_boxes], 1)

    def loss(self, maps: StackMaps, targets: Targets, top_left: Tensor, bottom_right: Tensor) -> dict[str, Tensor]:
        objects = targets.objects
        sizes = torch.cat([self.top_left_size(top_left), self.bottom_right_size(bottom_right)], 1)
        target_sizes = encode_box_sizes(sides(objects.boxes)).repeat(1, 2, 1)

        boxes = self._sample_training_boxes(maps, targets)
        logits, shifts = self._score_boxes(maps, boxes)
        box_targets = compute_box_targets(boxes, objects, logits.shape[-1], _ZERO_QUALITY_IOU)
        target_shifts = (box_targets.matched_boxes - boxes) / _get_shift_scales(boxes)
        refine_weights = box_targets.iou * (box_targets.iou > _MIN_REFINE_IOU)
        return dict(
            size_loss=self.size_weight * regression_loss(sizes, target_sizes, objects.valid.repeat(1, 2), beta=0.1),
            verify_loss=self.verify_weight * quality_focal_loss(logits, box_targets.quality, box_targets.loss_mask),
            refine_loss=self.refine_weight * regression_loss(shifts, target_shifts, refine_weights, beta=0.02),
        )

    def pair(
        self, maps: StackMaps, top_left: Peaks, bottom_right: Peaks, settings: DecodeSettings, stride: float
    ) -> Candidates:
        pairs = self._propose_pairs(top_left, bottom_right, self.boxes_per_corner * settings.corner_topk)
        logits, boxes = self._classify_and_refine(maps, pairs.boxes)
        class_scores = logits.gather(2, pairs.labels[..., None])[..., 0].sigmoid()
        scores = torch.where(pairs.scores >= 0, (pairs.scores * class_scores).sqrt(), REJECTED)
        return pairs._replace(boxes=boxes, scores=scores)
