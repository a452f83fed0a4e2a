"""The backend that runs a checkpoint in PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.conversion import NATIVE_ORIGIN
from ...checkpoints.spec_builder import was_trained_without_flip
from ...models import CornerNet
from ...models.dense_heads.corner_head import find_finest_level
from ...models.detectors.array_inference import choose_batch_size, detect_batch, preprocess_arrays
from ...models.fast.inference import select_compute_dtype
from ...models.utils.data_samples import get_image_transforms
from ...spec import ModelSpec
from ...utils.box_predictions import BoxPredictions
from ...utils.errors import InputError
from ...utils.logging import logger
from ..devices import parse_device
from .base import Backend


class TorchBackend(Backend):
    """A ``CornerNet`` module in eval mode, on any device."""

    has_heatmaps = True

    def __init__(
        self, model: CornerNet, spec: ModelSpec, can_raise_box_limit: bool = True, config_text: str = ''
    ) -> None:
        self.model = model
        self.spec = spec
        self.can_raise_box_limit = can_raise_box_limit
        self.config_text = config_text  # of the training run

    def apply_settings(self, size: int | None, flip: bool | None) -> None:
        if size is not None:
            self.spec = self.spec.copy_with_size(size)
            self.model.tiling = self.spec.tiling
            self.model.data_preprocessor.max_side = self.spec.preprocessing.max_side
        if flip is not None:
            self.spec = replace(self.spec, decoding=self.spec.decoding | dict(flip=bool(flip)))
            self.model.test_cfg['flip'] = bool(flip)
        if flip and was_trained_without_flip(self.config_text):
            logger.warning('The model was trained without flips, so flip testing may confuse left and right.')

    def get_box_limit(self, box_count: int | None = None) -> int:
        # The user may have edited model.test_cfg since the spec was read.
        return replace(self.spec, decoding=self.model.test_cfg).get_box_limit(box_count)

    def get_batch_size(self, shape: Sequence[int], scale_factor: float | None = None) -> int:
        scale_factor = scale_factor or self.spec.preprocessing.get_scale_factor(shape[:2])
        return choose_batch_size(self.model, shape[0] * shape[1] * scale_factor**2)

    @torch.inference_mode()
    def detect(
        self, images: Sequence[NDArray[np.uint8]], scale_factor: float | None, max_boxes: int, min_score: float
    ) -> list[tuple[BoxPredictions, float]]:
        batch = self._preprocess_images(images, scale_factor)
        views, corner_cutoffs = detect_batch(self.model, batch, max_boxes=max_boxes, min_score=min_score)
        if any(map(math.isnan, corner_cutoffs)):
            raise FloatingPointError("The model's outputs are not finite, so its weights cannot be used.")
        return list(zip(views, corner_cutoffs, strict=True))

    @torch.no_grad()
    def compute_heatmaps(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        batch = self._preprocess_images([pixels], None)
        inputs = batch['inputs']
        uses_bf16 = self.model.fast and select_compute_dtype(inputs.device, inputs.dtype) == torch.bfloat16
        with torch.autocast('cpu', enabled=uses_bf16):
            stacks = self.model(inputs)
        logits = torch.cat(stacks[find_finest_level([top_left for top_left, _ in stacks])])  # [2, C, h, w]
        heatmaps = logits.amax(1).float().sigmoid().cpu().numpy()

        origin, scale, _ = get_image_transforms(batch['data_samples'], True, torch.device('cpu'))[0].numpy()
        cells_per_pixel = np.array(heatmaps.shape[:0:-1]) / inputs.shape[:1:-1]  # x, y
        image_to_heatmap = np.column_stack(
            [np.diag(scale * cells_per_pixel), (origin + scale / 2) * cells_per_pixel - 0.5]
        )
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        warped = [cv2.warpAffine(heatmap, image_to_heatmap, pixels.shape[1::-1], flags=flags) for heatmap in heatmaps]
        return np.stack(warped, dtype=np.float32)

    def _preprocess_images(self, images: Sequence[NDArray[np.uint8]], scale_factor: float | None) -> dict[str, Any]:
        resized = [self.resize_image(pixels, scale_factor) for pixels in images]
        return preprocess_arrays(self.model, resized, images[0].shape[:2])


def _select_device(device: object) -> str:
    """Return the torch name of ``device``. Only ``None`` may fall back to the CPU."""
    if device is None:
        return 'cuda' if torch.cuda.is_available() else 'cpu'
    requested = parse_device(device)
    if requested.type == 'cpu':
        return 'cpu'
    runtime = getattr(torch, requested.type)
    device_count = runtime.device_count() if runtime.is_available() else 0
    if (requested.device_index or 0) >= device_count:
        raise InputError(
            f'device={device!r} is not available: torch {torch.__version__} finds {device_count} {requested.type} '
            "devices. To run on the CPU, pass device='cpu'."
        )
    return str(requested)


def load_torch_backend(path: Path, device: object) -> TorchBackend:
    """Load a checkpoint from training, or any file that ``cornernet convert`` accepts."""
    device_name = _select_device(device)
    checkpoint = Checkpoint.read(path)
    model = checkpoint.build().to(device_name)
    # External weights keep the number of corners that their authors tested with.
    can_raise_box_limit = checkpoint.origin == NATIVE_ORIGIN
    return TorchBackend(model, checkpoint.spec, can_raise_box_limit, checkpoint.config_text)
