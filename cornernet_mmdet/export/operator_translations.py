"""ONNX translations of the PyTorch operators that the exporter lacks or translates inefficiently."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_div_mode

from ..inference.backends.pytorch import TorchBackend

# onnxscript's annotations do not cover the Python constants that its operators accept.
_op: Any = opset18


def _make_cumulative_max_translation(max_distance: int) -> Callable[..., Any]:
    """Return a translation of corner pooling's cumulative maximum, which ONNX lacks.

    It takes the maximum with copies that are shifted by 1, 2, 4, ... cells, and is exact up to ``max_distance`` cells.
    """

    def compute_cumulative_max(features: Any, axis: int, reverse: bool, return_mask: bool) -> tuple[Any, Any]:
        for shift in (2**power for power in range(max_distance.bit_length())):
            # List all axes, because onnxruntime's optimizer miscompiles a Pad that has an `axes` input.
            pads = np.zeros((2, 4), int)
            pads[int(reverse), axis] = shift
            padded = _op.Pad(features, pads.flatten().tolist(), mode='edge')
            start, end = (shift, 2**62) if reverse else (0, -shift)
            features = _op.Max(features, _op.Slice(padded, [start], [end], [axis]))
        # The second output is only used by the backward pass.
        return features, _op.Constant(value=onnx.helper.make_tensor('no_marks', onnx.TensorProto.BOOL, [0], []))

    return compute_cumulative_max


def _translate_gelu(values: Any, approximate: str = 'none') -> Any:
    """Emit GELU in the operator order that onnxruntime fuses into one kernel. The exporter's default is not fused."""
    if approximate == 'tanh':
        polynomial = _op.Add(values, _op.Mul(_op.Pow(values, 3.0), 0.044715))
        erf = _op.Tanh(_op.Mul(polynomial, math.sqrt(2 / math.pi)))
    else:
        erf = _op.Erf(_op.Div(values, math.sqrt(2)))
    return _op.Mul(_op.Mul(values, _op.Add(erf, 1.0)), 0.5)


def _translate_division(dividend: Any, divisor: Any, rounding_mode: str | None = None) -> Any:
    """Divide integers as integers. The exporter's default goes through float32, which is inexact for large indices."""
    if rounding_mode == 'trunc' and dividend.dtype.is_integer() and not isinstance(divisor, float):
        return _op.Div(dividend, divisor)
    return aten_div_mode(dividend, divisor, rounding_mode)


def _compute_max_pooling_distance(backend: TorchBackend) -> int:
    """Return an upper bound on the distance between two cells of a row or column, in any feature map of the head."""
    model = backend.model
    preprocessor = model.data_preprocessor
    long_side = preprocessor.max_side
    if backend.spec.preprocessing.size:
        long_side = min(long_side, backend.spec.preprocessing.size[0])
    # A network for stretched images, such as SSD's, may fail on any smaller one.
    feature_shapes = model.get_feature_shapes(
        **({} if backend.spec.preprocessing.keep_ratio else dict(image_size=long_side))
    )
    if model.bbox_head.pyramid is None and not model.bbox_head.uses_finest_map:
        feature_shapes = [feature_shapes[index] for index in model.bbox_head.in_indices]
    cell_count = math.ceil(preprocessor.get_padded_side(long_side) / min(shape.stride for shape in feature_shapes))
    if model.bbox_head.pyramid is not None:
        cell_count *= max(model.bbox_head.pyramid.upscale_factors, default=1)
    return cell_count - 1


def build_translation_table(backend: TorchBackend) -> dict[Callable[..., Any], Callable[..., Any]]:
    """Return the ``custom_translation_table`` of ``torch.onnx.export`` for the backend's model."""
    return {
        torch.ops.cornernet_mmdet.scan.default: _make_cumulative_max_translation(
            _compute_max_pooling_distance(backend)
        ),
        torch.ops.aten.div.Tensor_mode: _translate_division,
        torch.ops.aten.gelu.default: _translate_gelu,
    }
