"""The loss that makes a student's feature map predict its teacher's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.structures import SampleList
from torch import Tensor, nn

from .utils.feature_shapes import MapShape

# The start of the state-dict keys of a detector's :class:`FeatureDistillation`, which only training uses.
_STATE_DICT_PREFIX = 'distillation.'
# The approximate stride of the grid on which the two feature maps are compared.
_TARGET_STRIDE = 16


def get_target_grid_size(input_size: Sequence[int]) -> tuple[int, int]:
    """Return the rows and columns of the comparison grid for a network input of ``input_size`` (height, width)."""
    return math.ceil(input_size[0] / _TARGET_STRIDE), math.ceil(input_size[1] / _TARGET_STRIDE)


def find_distilled_level(shapes: Sequence[MapShape]) -> int:
    """Return the index of the feature map whose stride is nearest to the grid's, the last one if several tie."""
    return min(reversed(range(len(shapes))), key=lambda index: abs(math.log2(shapes[index].stride / _TARGET_STRIDE)))


def delete_distillation_weights(state_dict: dict[str, Tensor]) -> None:
    """Delete the weights of a :class:`FeatureDistillation` from a detector's ``state_dict``, in place."""
    for key in [key for key in state_dict if key.startswith(_STATE_DICT_PREFIX)]:
        del state_dict[key]


class FeatureDistillation(nn.Module):
    """Regresses the teacher's features from the student's with a 1x1 convolution.

    The loss is the fraction of the teacher's variance in the batch that remains unexplained, so one ``weight`` suits
    every teacher.

    Args:
        shapes: The student's feature maps.
        channels: The channel count of the teacher's feature map.
        weight: The weight of the loss.
    """

    def __init__(self, shapes: Sequence[MapShape], channels: int, weight: float = 4.0) -> None:
        super().__init__()
        self.level_index = find_distilled_level(shapes)
        self.loss_weight = weight
        self.projection = nn.Conv2d(shapes[self.level_index].channels, channels, 1, bias=False)

    def forward(self, features: Sequence[Tensor], samples: SampleList, input_size: Sequence[int]) -> Tensor:
        """Compute the loss over the samples that have ``teacher_features``; see ``teacher_targets.warp_features``."""
        grid_size = get_target_grid_size(input_size)
        predicted = self.projection(F.adaptive_avg_pool2d(features[self.level_index], grid_size)).float()
        targets = torch.zeros(len(samples), predicted.shape[1] + 1, *grid_size)
        for target, sample in zip(targets, samples, strict=True):
            if (teacher_features := sample.get('teacher_features')) is not None:
                target[:, : teacher_features.shape[1], : teacher_features.shape[2]] = teacher_features
        targets, mask = targets.to(predicted.device).split(predicted.shape[1], 1)

        def compute_variance(values: Tensor) -> Tensor:
            means = (values * mask).sum((0, 2, 3), keepdim=True) / mask.sum().clamp(min=1)
            return ((values - means).square() * mask).sum()

        target_variance = compute_variance(targets)
        # Blank images have constant features, which carry nothing to learn.
        scale = torch.where(target_variance > mask.sum() * torch.finfo(torch.float16).eps, 1 / target_variance, 0)
        return self.loss_weight * scale * compute_variance(predicted - targets)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.setdefault(f'{prefix}projection.weight', self.projection.weight)  # best.pth omits it
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
