"""Registered loss modules, which add settings and loss weights to the functions in ``keypoints.losses``."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..keypoints.losses import corner_focal_loss, pull_push_loss, regression_loss
from ..registry import MODELS

# From this heatmap size on, torch.compile saves at least a millisecond per step.
_MIN_NUMEL_TO_COMPILE = 2**21


@functools.cache
def _compile_focal_loss() -> Callable[..., Tensor]:
    # Starting a pool of compile workers would take longer than compiling these two small kernels.
    return torch.compile(corner_focal_loss, dynamic=False, options=dict(compile_threads=1))


@MODELS.register_module()
class CornerFocalLoss(nn.Module):
    """The heatmap loss; see :func:`~cornernet_mmdet.keypoints.losses.corner_focal_loss`."""

    def __init__(self, alpha: float = 2.0, gamma: float = 4.0, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha
        self.gamma = gamma
        self.loss_weight = loss_weight
        #: Set by the fast path, whose static shapes limit torch.compile to one compilation.
        self.allow_compile = False

    def forward(self, logits: Tensor, heatmap: Tensor) -> Tensor:
        arguments = logits, heatmap, self.alpha, self.gamma
        if self.allow_compile and logits.numel() >= _MIN_NUMEL_TO_COMPILE:
            return self.loss_weight * _compile_focal_loss()(*arguments)
        # Recompute in the backward pass. Autograd would otherwise store five float32 copies of every heatmap.
        loss = checkpoint(corner_focal_loss, *arguments, use_reentrant=False, preserve_rng_state=False)
        return self.loss_weight * loss


@MODELS.register_module()
class RegressionLoss(nn.Module):
    """The smooth L1 loss for offsets; see :func:`~cornernet_mmdet.keypoints.losses.regression_loss`."""

    def __init__(self, beta: float = 1.0, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.beta = beta
        self.loss_weight = loss_weight

    def forward(self, predicted: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return self.loss_weight * regression_loss(predicted, target, weight, self.beta)


@MODELS.register_module()
class PullPushLoss(nn.Module):
    """The associative embedding loss; see :func:`~cornernet_mmdet.keypoints.losses.pull_push_loss`."""

    def __init__(self, pull_weight: float = 0.1, push_weight: float = 0.1) -> None:
        super().__init__()
        self.pull_weight = pull_weight
        self.push_weight = push_weight

    def forward(
        self, top_left: Tensor, bottom_right: Tensor, valid: Tensor, groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        pull, push = pull_push_loss(top_left, bottom_right, valid, groups)
        return self.pull_weight * pull, self.push_weight * push
