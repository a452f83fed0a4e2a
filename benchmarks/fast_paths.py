"""The speed benchmark's comparisons of each fast path with the same model without it."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from cornernet_mmdet import compat
from cornernet_mmdet.compat import patch_attribute
from cornernet_mmdet.models.backbones import dinov2
from cornernet_mmdet.models.fast import inference, units
from cornernet_mmdet.models.network import Network
from cornernet_mmdet.ops import winograd

from .timing import HAS_GPU, Comparison, InferenceTimer, Measurement, measure_training
from .workload import build_plugin_config

# Takes the name of a model preset.
type _MeasureFunction = Callable[[str], Measurement]
# The arguments of patch_attribute: an object, an attribute name and its replacement.
type _Patch = tuple[object, str, object]

_IMAGE_SIZES = dict(tiny=(320, 240), dino=(448, 336), r18=(640, 480), hg104=(511, 511))


def _predict_without_folding(_self: object, detector: Any, images: torch.Tensor, *args: Any) -> Any:
    """Run the detector's original layers in the same precision. They need no check for changed weights."""
    dtype = inference.select_compute_dtype(images.device, images.dtype)
    with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
        return Network(detector)(images, *args)


def _apply_plain_batch_norm(
    features: torch.Tensor, norm: torch.nn.BatchNorm2d, relu: bool, residual: torch.Tensor | None
) -> torch.Tensor:
    output = norm(features)
    if residual is not None:
        output.add_(residual)
    return output.relu_() if relu else output


_DISABLE_FOLDING: _Patch = (inference.FastInference, '__call__', _predict_without_folding)


def _measure_inference(preset: str) -> Measurement:
    timer = InferenceTimer(build_plugin_config(preset))
    timer.model.prepare_for_training()  # gives the unfolded layers channels-last, and Winograd where it is faster
    repeat_count = 3 if preset == 'hg104' and not HAS_GPU else 21
    return timer.measure_batches([_IMAGE_SIZES[preset]], 1, repeat_count)


def _build_comparison(title: str, measure: _MeasureFunction, preset: str, baseline_patch: _Patch) -> Comparison:
    """Compare ``measure(preset)`` with the same call under ``baseline_patch``, which disables one fast path."""

    def measure_baseline() -> Measurement:
        with patch_attribute(*baseline_patch):
            return measure(preset)

    return Comparison(f'{title}, {preset}', measure_baseline, functools.partial(measure, preset))


def generate_gpu_comparisons(data_root: Path) -> Iterator[Comparison]:
    from cornernet_mmdet.ops import batch_norm_triton

    def measure_step(preset: str) -> Measurement:
        return measure_training(build_plugin_config(preset), data_root, 60, 12)

    disable_triton = (batch_norm_triton, 'batch_norm_act', _apply_plain_batch_norm)
    yield _build_comparison('Triton batch norm', measure_step, 'hg104', disable_triton)
    disable_side_stream = (units, '_MAX_SIDE_STREAM_NUMEL', 0)
    yield _build_comparison('weight gradient on a side stream', measure_step, 'hg104', disable_side_stream)
    yield _build_comparison('folded copy with weight check and graphs', _measure_inference, 'hg104', _DISABLE_FOLDING)


def _measure_in_float32(measure: _MeasureFunction, preset: str, use_winograd: bool) -> Measurement:
    with (
        patch_attribute(compat, 'has_bf16', lambda device: False),
        patch_attribute(winograd, 'should_use_winograd', lambda: use_winograd),
    ):
        return measure(preset)


def generate_cpu_comparisons(data_root: Path) -> Iterator[Comparison]:
    def measure_step(preset: str) -> Measurement:
        cfg = build_plugin_config(preset, **{'optim_wrapper.dtype': None})
        cfg.train_dataloader.update(num_workers=0, persistent_workers=False, batch_size=1)
        return measure_training(cfg, data_root, 2 if preset == 'hg104' else 6, 1)

    for preset in _IMAGE_SIZES:
        yield _build_comparison('folded copy with weight check', _measure_inference, preset, _DISABLE_FOLDING)
    if compat.has_bf16(torch.device('cpu')):
        use_torch_attention = (dinov2, 'compute_attention', F.scaled_dot_product_attention)
        yield _build_comparison('per-head attention', _measure_inference, 'dino', use_torch_attention)

    # Winograd is measured on every CPU, so that the results also show why it is disabled on some.
    measure_by_task: dict[str, _MeasureFunction] = dict(inference=_measure_inference, training=measure_step)
    for preset in ('r18', 'hg104'):
        for task, measure in measure_by_task.items():
            yield Comparison(
                f'Winograd in float32 {task}, {preset}',
                functools.partial(_measure_in_float32, measure, preset, use_winograd=False),
                functools.partial(_measure_in_float32, measure, preset, use_winograd=True),
            )
