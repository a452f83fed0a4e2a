"""The PyTorch modules that are traced: a ``Detector``'s computation from pixels to final boxes, on tensors only."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..inference.backends import DEFAULT_SCORE_THR
from ..inference.backends.pytorch import TorchBackend
from ..keypoints.structures import Candidates
from ..keypoints.suppression import apply_nms
from ..models.data_preprocessor import get_centered_offset
from ..models.network import Network
from ..models.task_modules.decode_settings import DecodeSettings
from ..spec import compute_resized_shape
from .box_limits import PaddedBoxes, find_crowded_images, list_box_limits, pad_boxes, select_boxes

OUTPUT_NAMES = ['boxes', 'scores', 'labels']
# OpenCV's resize rounds x.5 up. Adding slightly more than 0.5 before floor() makes every runtime do the same.
_ROUNDING_OFFSET = 0.501


class _Preprocessing(nn.Module):
    """Resizes, normalizes and pads images, as the test pipeline and the data preprocessor do."""

    def __init__(self, backend: TorchBackend) -> None:
        super().__init__()
        self.size = backend.spec.preprocessing.size
        self.keep_ratio = backend.spec.preprocessing.keep_ratio
        self.preprocessor = backend.model.data_preprocessor

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Preprocess uint8 BGR ``images`` ``[B, H, W, 3]``.

        Returns:
            The network's input ``[B, 3, H', W']``, and the transform ``[1, 3, 2]`` that all images share. Its rows are
            the offset in the input, the scale, and the original size, each as x, y.
        """
        preprocessor = self.preprocessor
        pixels = images.permute(0, 3, 1, 2).float()
        if self.size:
            target_shape = self.size
            if self.keep_ratio:
                target_shape = compute_resized_shape(pixels.shape[2:], self.size, torch.sym_max, torch.sym_min)
            pixels = (F.interpolate(pixels, target_shape, mode='bilinear') + _ROUNDING_OFFSET).floor()
        if not self.size or self.size[0] > preprocessor.max_side:
            pixels = preprocessor.downscale_images(pixels)
        height, width = images.shape[1:3]
        resized_shape = pixels.shape[2:]
        padded_shape = [preprocessor.get_padded_side(side) for side in resized_shape]
        offset = get_centered_offset(resized_shape, padded_shape)
        scale = (resized_shape[1] / width, resized_shape[0] / height)
        transform = torch.tensor([[offset, scale, (width, height)]], dtype=torch.float32)
        return preprocessor.pad_images(preprocessor.normalize(pixels), *offset, *padded_shape), transform


def _format_outputs(padded: PaddedBoxes) -> list[Tensor]:
    """Return boxes, scores and labels, with 0, 0 and -1 in the empty slots."""
    is_box = padded.scores >= 0
    return [
        torch.where(is_box[..., None], padded.boxes, 0),
        padded.scores.clamp(min=0),
        padded.labels.where(is_box, -1),
    ]


class _Detection(nn.Module):
    """Runs the network once, then decoding and NMS for each box limit."""

    def __init__(self, backend: TorchBackend, raises_box_limit: bool) -> None:
        super().__init__()
        self.network = Network(backend.model)
        self.score_thr = backend.spec.score_thr or DEFAULT_SCORE_THR
        first_limit = backend.spec.get_box_limit()
        self.box_limits = (
            list_box_limits(first_limit) if backend.can_raise_box_limit and raises_box_limit else [first_limit]
        )
        self.decode_settings = [
            DecodeSettings.from_cfg({**backend.model.test_cfg, 'max_per_img': limit}) for limit in self.box_limits
        ]

    def forward(self, inputs: Tensor, transform: Tensor) -> list[Tensor]:
        """Detect objects in the result of :class:`_Preprocessing`.

        Returns:
            The outputs that :func:`box_limits.nest_box_limits` expects. The last three are the final boxes
            ``[B, M, 4]`` in the original images' pixels, and their scores and labels ``[B, M]``.
        """
        views = torch.cat([inputs, inputs.flip(3)]) if self.decode_settings[0].flip else inputs
        features = self.network.body(views)
        input_size = inputs.shape[2], inputs.shape[3]

        def decode_boxes(settings: DecodeSettings) -> Candidates:
            candidates = self.network.head.decode_candidates(features, transform, input_size, settings)
            return apply_nms(candidates, settings.nms)

        def count_confident_boxes(scores: Tensor) -> Tensor:
            return (scores >= self.score_thr).sum(1)

        candidates = decode_boxes(self.decode_settings[0])
        best = pad_boxes(candidates, self.box_limits[-1])
        outputs = _format_outputs(best)
        is_improved = torch.ones_like(best.scores[:, 0], dtype=torch.bool)
        image_area = transform[:, 2, 0] * transform[:, 2, 1]
        for box_limit, next_settings in zip(self.box_limits[:-1], self.decode_settings[1:], strict=True):
            is_crowded = is_improved & find_crowded_images(candidates, self.score_thr, box_limit, image_area)
            if not torch.compiler.is_exporting() and not is_crowded.any():
                break
            candidates = decode_boxes(next_settings)
            is_improved = is_crowded & (count_confident_boxes(candidates.scores) > count_confident_boxes(best.scores))
            best = select_boxes(is_improved, pad_boxes(candidates, self.box_limits[-1]), best)
            outputs += [is_crowded.any(), *_format_outputs(best)]
        return outputs

    def list_output_names(self) -> list[str]:
        names = [f'{name}_{limit}' for limit in self.box_limits for name in ('needs_limit', *OUTPUT_NAMES)]
        return names[1:]  # the first limit is unconditional


class EndToEndDetector(nn.Module):
    """The PyTorch equivalent of an exported graph: from uint8 BGR images ``[B, H, W, 3]`` to ``OUTPUT_NAMES``."""

    def __init__(self, backend: TorchBackend, raises_box_limit: bool = True) -> None:
        super().__init__()
        self.preprocessing = _Preprocessing(backend)
        self.detection = _Detection(backend, raises_box_limit)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.detection(*self.preprocessing(images))[-len(OUTPUT_NAMES) :]
