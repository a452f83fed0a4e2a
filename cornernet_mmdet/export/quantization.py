"""Quantizes a traced graph to int8 with onnxruntime's quantizer."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime import quantization

from ..inference.backends.onnx import open_session
from .onnx_graph import TracedGraphs, suppress_warnings

# Narrower layers gain no speed. They are the first convolution, and the output layers for scores and coordinates.
_MIN_CONV_CHANNELS = 8
_MIN_MATMUL_FEATURES = 64
# reduce_range limits the weights to 7 bits. With 8, the sums saturate on a CPU without VNNI and give wrong results.
_WEIGHT_OPTIONS: dict[str, Any] = dict(per_channel=True, reduce_range=True, weight_type=quantization.QuantType.QInt8)


class _CalibrationReader(quantization.CalibrationDataReader):
    """Runs the preprocessing graph on one image at a time, to produce inputs for the detection graph."""

    def __init__(self, preprocessing: onnx.ModelProto, images: Iterable[NDArray[np.uint8]]) -> None:
        self.session = open_session(preprocessing.SerializeToString(), 'cpu')
        self.images = iter(images)

    def get_next(self) -> dict[str, NDArray[np.float32]] | None:
        image = next(self.images, None)
        if image is None:
            return None
        outputs = self.session.run(None, {self.session.get_inputs()[0].name: image[None]})
        return dict(zip((output.name for output in self.session.get_outputs()), outputs, strict=True))


def _iter_weighted_nodes(graph: onnx.GraphProto, op_type: str, min_width: int) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of ``op_type`` whose second input is a weight with at least ``min_width`` inputs and outputs."""
    weight_names = {weight.name for weight in graph.initializer if min(weight.dims[:2], default=0) >= min_width}
    return (node for node in graph.node if node.op_type == op_type and node.input[1] in weight_names)


def _list_conv_block_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the convolutions to quantize, and of the following Add and Relu nodes, which stay in int8."""
    node_names_by_output = {
        node.output[0]: node.name
        for node in _iter_weighted_nodes(graph, 'Conv', _MIN_CONV_CHANNELS)
        if not node.input[1].endswith('heatmap.out.weight')
    }
    for node in graph.node:
        if node.op_type in ('Add', 'Relu') and any(name in node_names_by_output for name in node.input):
            node_names_by_output[node.output[0]] = node.name
    return list(node_names_by_output.values())


def quantize_graphs(traced: TracedGraphs, images: Iterable[NDArray[np.uint8]]) -> TracedGraphs:
    """Quantize the detection graph, calibrating its convolutions on BGR ``images``, which are read one at a time.

    Matrix products are quantized dynamically, because a transformer's activation range varies widely between images.
    """
    graph = traced.detection.graph
    conv_block_names = _list_conv_block_nodes(graph)
    matmul_names = [node.name for node in _iter_weighted_nodes(graph, 'MatMul', _MIN_MATMUL_FEATURES)]
    with tempfile.TemporaryDirectory() as directory, suppress_warnings():
        path = Path(directory, 'model.onnx')
        onnx.save(traced.detection, path)
        # The quantizer treats an empty nodes_to_quantize as all nodes.
        if conv_block_names:
            quantization.quantize_static(
                path,
                path,
                _CalibrationReader(traced.preprocessing, images),
                op_types_to_quantize=['Conv', 'Add', 'Relu'],
                nodes_to_quantize=conv_block_names,
                activation_type=quantization.QuantType.QUInt8,
                extra_options=dict(CalibMovingAverage=True),  # so that one outlier image does not determine a range
                **_WEIGHT_OPTIONS,
            )
        if matmul_names:
            quantization.quantize_dynamic(path, path, ['MatMul'], nodes_to_quantize=matmul_names, **_WEIGHT_OPTIONS)
        return traced._replace(detection=onnx.load(path))
