"""The paper's grouping by associative embeddings: the corners of one object have similar embeddings."""

import torch
from mmdet.utils import ConfigType
from torch import Tensor

from ....keypoints.pairing import best_pairs
from ....keypoints.structures import REJECTED, Candidates, Peaks, Targets
from ....registry import MODELS
from ...layers import SparseBranch
from ...task_modules import DecodeSettings
from ..keypoint_branch import HeadSpec
from .base import Grouping, StackMaps


@MODELS.register_module()
class EmbeddingGrouping(Grouping):
    """Pairs corners whose embeddings are at most ``test_cfg.distance_threshold`` apart.

    A box's score is the mean of its corners' scores.

    Args:
        spec: The head's settings, which the head passes.
        dimensions: The number of dimensions of an embedding.
        per_class: Whether each class has separate embedding channels. The push loss then applies only within a class.
        loss: The config of the pull and push losses.
    """

    def __init__(
        self,
        spec: HeadSpec,
        dimensions: int = 1,
        per_class: bool = False,
        loss: ConfigType = dict(type='cornernet_mmdet.PullPushLoss'),
    ) -> None:
        super().__init__()
        if dimensions < 1:
            raise ValueError(f'{type(self).__name__}: dimensions must be at least 1, got {dimensions}.')
        self.dimensions = dimensions
        self.per_class = per_class
        channels = dimensions * (spec.num_classes if per_class else 1)
        self.top_left_embedding = SparseBranch(spec.in_channels, spec.feat_channels, channels)
        self.bottom_right_embedding = SparseBranch(spec.in_channels, spec.feat_channels, channels)
        self.loss_embedding = MODELS.build(loss)

    def _select_embeddings(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Select the embeddings ``[B, K, D]`` for ``labels [B, K]`` from the outputs of an embedding branch."""
        if not self.per_class:
            return outputs
        channel_indices = labels[..., None] * self.dimensions + torch.arange(self.dimensions, device=labels.device)
        return outputs.gather(2, channel_indices)

    def loss(self, maps: StackMaps, targets: Targets, top_left: Tensor, bottom_right: Tensor) -> dict[str, Tensor]:
        labels = targets.objects.labels
        pull, push = self.loss_embedding(
            self._select_embeddings(self.top_left_embedding(top_left), labels),
            self._select_embeddings(self.bottom_right_embedding(bottom_right), labels),
            targets.objects.valid,
            labels if self.per_class else None,
        )
        return dict(pull_loss=pull, push_loss=push)

    def pair(
        self, maps: StackMaps, top_left: Peaks, bottom_right: Peaks, settings: DecodeSettings, stride: float
    ) -> Candidates:
        tl_embeddings = self._select_embeddings(self.top_left_embedding(top_left.patches), top_left.labels)
        br_embeddings = self._select_embeddings(self.bottom_right_embedding(bottom_right.patches), bottom_right.labels)

        def score_pairs(rows: slice, box_sizes: Tensor) -> Tensor:
            distance = torch.linalg.vector_norm(tl_embeddings[:, rows, None] - br_embeddings[:, None], dim=-1)
            mean_scores = (top_left.scores[:, rows, None] + bottom_right.scores[:, None]) / 2
            return torch.where(distance <= settings.distance_threshold, mean_scores, REJECTED)

        return best_pairs(top_left, bottom_right, score_pairs, settings.pairs)
