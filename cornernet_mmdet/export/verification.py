"""Traces a detector, and verifies that onnxruntime reproduces PyTorch's boxes."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..data.synthetic import draw_scene
from ..image_io.header import MAX_PIXELS
from ..inference.backends.onnx import open_session
from ..inference.backends.pytorch import TorchBackend
from ..utils.errors import InputError
from .detection_module import EndToEndDetector
from .onnx_graph import INPUT_NAME, TracedGraphs, trace_graphs

# The batch size, height and width of each test batch. The sizes differ from that of the traced example.
_TEST_BATCH_SHAPES = ((1, 240, 320), (2, 317, 150))
_BOX_TOLERANCE_PIXELS = 0.5
_SCORE_TOLERANCE = 2e-3
_MAX_MISMATCH_RATIO = 0.05
# The relative error of a long sum in float32.
_ROUNDING_ERROR = 2e-6
# A protobuf message is limited to 2 GiB.
_MAX_PARAMETER_COUNT = 500_000_000


class VerificationResult(NamedTuple):
    """Box counts, summed over the test batches."""

    box_count: int  # of whichever runtime returned more
    reproduced_count: int  # PyTorch's boxes that onnxruntime also returned
    unstable_count: int  # PyTorch's boxes that rounding changes in PyTorch too, such as those with tied scores


def trace_and_verify(
    backend: TorchBackend, out: Path, size: Sequence[int] | None = None
) -> tuple[TracedGraphs, VerificationResult]:
    """Trace a model, and compare the graph's boxes with PyTorch's on generated images.

    Args:
        backend: The model, on the CPU.
        out: The output path, for error messages only.
        size: The fixed height and width of the input. By default, both are dynamic.

    Raises:
        InputError: If ``size`` is invalid, the model is too large for one file, or too many boxes differ.
    """
    if size and not (min(size) >= 1 and size[0] * size[1] <= MAX_PIXELS):
        raise InputError(
            f'--size must have positive sides and at most {MAX_PIXELS // 10**6} megapixels, got {size[0]} {size[1]}.'
        )
    parameter_count = sum(parameter.numel() for parameter in backend.model.parameters())
    if parameter_count > _MAX_PARAMETER_COUNT:
        raise InputError(
            f'The model has {parameter_count:,} parameters; one ONNX file holds at most {_MAX_PARAMETER_COUNT:,}.'
        )
    traced = trace_graphs(backend, size)
    result = _compare_runtimes(backend, traced, size)
    if not result.box_count:  # a comparison without boxes verifies nothing
        unfiltered_backend = _copy_without_thresholds(backend)
        result = _compare_runtimes(unfiltered_backend, trace_graphs(unfiltered_backend, size), size)
    if result.box_count - result.reproduced_count > _MAX_MISMATCH_RATIO * result.box_count + 2 * result.unstable_count:
        raise InputError(
            f'{out} was not written: onnxruntime reproduced only {result.reproduced_count} of {result.box_count} '
            f'boxes; expected at least {1 - _MAX_MISMATCH_RATIO:.0%}.'
        )
    return traced, result


def _copy_without_thresholds(backend: TorchBackend) -> TorchBackend:
    backend = copy.deepcopy(backend)
    test_cfg = backend.model.test_cfg
    test_cfg.update(score_thr=0, distance_threshold=1e9)
    if test_cfg.nms:
        test_cfg.update(nms=dict(test_cfg.nms, min_score=0))
    return backend


class _RoundingNoise(TorchFunctionMode):
    """Simulates another runtime's rounding, by perturbing the outputs of convolutions and sigmoids."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.conv2d, Tensor.sigmoid):
            result *= 1 + _ROUNDING_ERROR * torch.randn(result.shape, generator=self.generator)
        return result


@torch.no_grad()
def _compare_runtimes(backend: TorchBackend, traced: TracedGraphs, size: Sequence[int] | None) -> VerificationResult:
    session = open_session(traced.serialize(), 'cpu')
    rng = np.random.default_rng(0)
    model = EndToEndDetector(backend, raises_box_limit=not size)
    box_count = 0
    reproduced_count = 0
    unstable_count = 0
    for batch_size, *default_size in _TEST_BATCH_SHAPES:
        height, width = size or default_size
        images = np.stack([cv2.resize(draw_scene(rng)[0], (width, height)) for _ in range(batch_size)])
        onnx_outputs = [torch.from_numpy(output) for output in session.run(None, {INPUT_NAME: images})]
        torch_outputs = model(torch.from_numpy(images))
        torch_box_count = _count_boxes(torch_outputs)
        match_count = _count_matching_boxes(torch_outputs, onnx_outputs)
        box_count += max(torch_box_count, _count_boxes(onnx_outputs))
        reproduced_count += match_count
        if match_count < torch_box_count:
            with _RoundingNoise():
                perturbed_outputs = model(torch.from_numpy(images))
            unstable_count += torch_box_count - _count_matching_boxes(torch_outputs, perturbed_outputs)
    return VerificationResult(box_count, reproduced_count, unstable_count)


def _count_boxes(outputs: Sequence[Tensor]) -> int:
    _, _, labels = outputs
    return int((labels >= 0).sum())


def _count_matching_boxes(expected_outputs: Sequence[Tensor], actual_outputs: Sequence[Tensor]) -> int:
    """Count the expected boxes that match an actual box in any slot of the same image."""
    expected_boxes, expected_scores, expected_labels = expected_outputs
    actual_boxes, actual_scores, actual_labels = actual_outputs
    is_match = (
        (torch.cdist(expected_boxes, actual_boxes, p=torch.inf) <= _BOX_TOLERANCE_PIXELS)
        & ((expected_scores[:, :, None] - actual_scores[:, None]).abs() <= _SCORE_TOLERANCE)
        & (expected_labels[:, :, None] == actual_labels[:, None])
    )
    return int(is_match.any(2)[expected_labels >= 0].sum())
