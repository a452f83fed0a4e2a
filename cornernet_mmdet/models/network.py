"""The part of a detector that takes and returns only tensors. CUDA graphs capture it, and ONNX export traces it."""

import torch
from torch import Tensor, nn

from ..keypoints.structures import Candidates, GroundTruth
from ..keypoints.suppression import apply_nms
from .dense_heads import CornerHead
from .task_modules import DecodeSettings


class Network(nn.Module):
    """A view of the backbone, neck and corner head of a single-stage ``detector``. It shares their weights.

    In every method, ``images`` is a normalized and padded ``Tensor[B, 3, H, W]``, and ``image_transforms`` is the
    ``Tensor[B, 3, 2]`` from ``get_image_transforms``.
    """

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        modules = [getattr(detector, name, None) for name in ('backbone', 'neck')]
        self.body = nn.Sequential(*(module for module in modules if module is not None))
        assert isinstance(detector.bbox_head, CornerHead)
        self.head = detector.bbox_head

    def loss(self, images: Tensor, ground_truth: GroundTruth) -> dict[str, Tensor]:
        return self.head.compute_losses(self.body(images), ground_truth, (images.shape[2], images.shape[3]))

    def decode_candidates(self, images: Tensor, image_transforms: Tensor, settings: DecodeSettings) -> Candidates:
        """Return the boxes before NMS. With ``settings.flip``, the images and their flips run as one batch."""
        views = torch.cat([images, images.flip(3)]) if settings.flip else images
        return self.head.decode_candidates(
            self.body(views), image_transforms, (images.shape[2], images.shape[3]), settings
        )

    def forward(
        self, images: Tensor, image_transforms: Tensor, settings: DecodeSettings, with_nms: bool = True
    ) -> Candidates:
        """Return the boxes after NMS, or before it if ``with_nms`` is false."""
        candidates = self.decode_candidates(images, image_transforms, settings)
        return apply_nms(candidates, settings.nms) if with_nms else candidates
