"""A focal loss without compiled ops, so that RetinaNet's and FCOS's heads can train on a GPU with mmcv-lite."""

from typing import Any

import torch.nn.functional as F
from mmdet.models.losses import FocalLoss
from mmdet.registry import MODELS
from torch import Tensor


@MODELS.register_module()
class PlainFocalLoss(FocalLoss):
    """Passes one-hot targets, for which MMDetection uses its PyTorch implementation instead of the compiled op."""

    def forward(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        class_count = logits.shape[1]
        return super().forward(logits, F.one_hot(labels, class_count + 1)[:, :class_count], *args, **kwargs)
