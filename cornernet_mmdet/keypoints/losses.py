"""Loss functions without loss weights. They compute in at least float32, whatever the network's precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .targets import CROWD_VALUE


def _promote_to_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def corner_focal_loss(logits: Tensor, heatmap: Tensor, alpha: float = 2.0, gamma: float = 4.0) -> Tensor:
    """Compute the penalty-reduced focal loss of logits ``Tensor[B, C, H, W]``, divided by the number of keypoints."""
    is_positive = heatmap == 1
    logits = _promote_to_float32(logits)
    # With the sign flipped for positives, one formula covers positive and negative cells.
    signed_logits = torch.where(is_positive, -logits, logits)
    weight = torch.where(heatmap < CROWD_VALUE, (1 - heatmap).pow(gamma), is_positive)
    cell_losses = weight * signed_logits.sigmoid().pow(alpha) * F.softplus(signed_logits)
    return cell_losses.sum() / is_positive.sum().clamp(min=1)


def regression_loss(predicted: Tensor, target: Tensor, weight: Tensor, beta: float = 1.0) -> Tensor:
    """Compute the smooth L1 loss of ``Tensor[B, N, D]``, summed over D and averaged with ``weight [B, N]``."""
    predicted = _promote_to_float32(predicted)
    errors = F.smooth_l1_loss(predicted, target.to(predicted.dtype), reduction='none', beta=beta).sum(-1)
    return (errors * weight).sum() / weight.sum().clamp(min=1)


def pull_push_loss(
    top_left: Tensor, bottom_right: Tensor, valid: Tensor, groups: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Pull an object's two embeddings together, and push those of different objects a distance of 1 apart.

    Args:
        top_left: The embeddings ``Tensor[B, N, D]`` of the top-left corners.
        bottom_right: The embeddings ``Tensor[B, N, D]`` of the bottom-right corners.
        valid: A bool ``Tensor[B, N]`` that is false for the slots to ignore.
        groups: Group indices ``Tensor[B, N]``. If given, only objects of the same group push each other.

    Returns:
        The pull loss and the push loss, each averaged within an image and **summed** over the images.
    """
    top_left = _promote_to_float32(top_left)
    bottom_right = _promote_to_float32(bottom_right)
    pull_terms = (top_left - bottom_right).square().sum(-1) / 2
    pull = (pull_terms * valid).sum(1) / valid.sum(1).clamp(min=1)

    means = (top_left + bottom_right) / 2
    pair_mask = valid[:, :, None] & valid[:, None] & ~torch.eye(valid.shape[1], dtype=torch.bool, device=valid.device)
    if groups is not None:
        pair_mask &= groups[:, :, None] == groups[:, None]
    push_terms = F.relu(1 - torch.linalg.vector_norm(means[:, :, None] - means[:, None], dim=-1))
    push = (push_terms * pair_mask).sum((1, 2)) / pair_mask.sum((1, 2)).clamp(min=1)
    return pull.sum(), push.sum()


def quality_focal_loss(logits: Tensor, quality: Tensor, weight: Tensor) -> Tensor:
    """Compute the focal loss for soft targets (Li et al., 2020), divided by the sum of ``quality``.

    All arguments are ``Tensor[B, P, C]``.
    """
    logits = _promote_to_float32(logits)
    cross_entropy = F.softplus(logits) - logits * quality
    return (cross_entropy * (logits.sigmoid() - quality).square() * weight).sum() / quality.sum().clamp(min=1)
