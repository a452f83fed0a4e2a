"""Traces a detector into ONNX graphs, and assembles them into the content of one file."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import torch
from onnx.helper import make_graph, make_node
from onnxscript import ir
from torch import Tensor, nn

from ..compat.onnxscript import patch_onnxscript
from ..inference.backends.pytorch import TorchBackend
from ..spec import ModelSpec
from .box_limits import nest_box_limits, trim_empty_slots
from .detection_module import OUTPUT_NAMES, EndToEndDetector
from .metadata import serialize_with_digest, set_metadata
from .operator_translations import build_translation_table

INPUT_NAME = 'images'
_OPSET_VERSION = 18
# The example's dimensions must all differ, and its sides must need padding. Otherwise tracing specializes on them.
_EXAMPLE_BATCH_SIZE = 2
_EXAMPLE_IMAGE_SIZE = (203, 301)


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Silence the warnings and log records of the exporter and the quantizer, on which a user cannot act."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action='ignore'):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _trace_module(
    module: nn.Module, inputs: dict[str, Tensor], output_names: list[str], **export_options: Any
) -> onnx.ModelProto:
    with suppress_warnings(), patch_onnxscript():
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            opset_version=_OPSET_VERSION,
            verbose=False,
            **export_options,
        )
    assert program is not None
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)  # removes stack traces, which contain local paths
    return program.model_proto


def _prepend_preprocessing(preprocessing: onnx.GraphProto, graph: onnx.GraphProto) -> None:
    """Insert ``preprocessing`` at the start of ``graph``, in place, connecting its outputs to the inputs by name."""
    (image_input,) = preprocessing.input
    prefixed = onnx.compose.add_prefix_graph(preprocessing, 'preprocessing/')
    nodes = [
        make_node('Identity', [image_input.name], [prefixed.input[0].name]),
        *prefixed.node,
        *(make_node('Identity', [f'preprocessing/{output.name}'], [output.name]) for output in preprocessing.output),
        *graph.node,
    ]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    graph.input.append(image_input)
    graph.initializer.extend(prefixed.initializer)


def _wrap_in_batch_loop(body: onnx.GraphProto) -> onnx.GraphProto:
    """Return a graph for any batch size that runs ``body``, a graph for batch size 1, once per image."""
    value_infos = [copy.deepcopy(value_info) for value_info in (*body.input, *body.output)]
    for value_info, name in zip(value_infos, [INPUT_NAME, *(f'batch/{name}' for name in OUTPUT_NAMES)], strict=True):
        value_info.name = name
        value_info.type.tensor_type.shape.dim[0].dim_param = 'batch'
    nodes = [
        make_node('Constant', [], ['loop/axis'], value_ints=[1]),
        make_node('Unsqueeze', [INPUT_NAME, 'loop/axis'], ['loop/images']),
        make_node('Scan', ['loop/images'], [f'loop/{name}' for name in OUTPUT_NAMES], body=body, num_scan_inputs=1),
        *(make_node('Squeeze', [f'loop/{name}', 'loop/axis'], [f'batch/{name}']) for name in OUTPUT_NAMES),
    ]
    return make_graph(nodes, body.name, value_infos[:1], value_infos[1:])


def _rename_outputs(graph: onnx.GraphProto) -> None:
    for output, name in zip(graph.output, OUTPUT_NAMES, strict=True):
        graph.node.append(make_node('Identity', [output.name], [name]))
        output.name = name


class TracedGraphs(NamedTuple):
    """A detector as two ONNX graphs, which are kept separate until after quantization."""

    preprocessing: onnx.ModelProto  # from images to ``canvas`` (the network input) and ``frame`` (the transform)
    detection: onnx.ModelProto  # from those two to the boxes of each box limit
    is_batched: bool  # False if the graphs only take a batch size of 1
    spec: ModelSpec
    box_limits: list[int]

    def serialize(self) -> bytes:
        """Merge the graphs, add the metadata, and return the content of the ONNX file."""
        model = copy.deepcopy(self.detection)
        nest_box_limits(model.graph)
        _prepend_preprocessing(self.preprocessing.graph, model.graph)
        if not self.is_batched:
            model.graph.CopyFrom(_wrap_in_batch_loop(model.graph))
        if len(self.box_limits) > 1:
            trim_empty_slots(model.graph, OUTPUT_NAMES, self.box_limits[0])
        else:
            _rename_outputs(model.graph)
        set_metadata(model, self.spec, self.box_limits[-1])
        return serialize_with_digest(model)


@torch.no_grad()
def trace_graphs(backend: TorchBackend, size: Sequence[int] | None = None) -> TracedGraphs:
    """Trace a model on the CPU, for any batch size and for images of ``size`` (height, width) or of any size."""
    # A fixed-size file is for runtimes that need the shapes of the outputs in advance.
    model = EndToEndDetector(backend, raises_box_limit=not size).eval()
    # Tracing makes a transformer's batch size a constant, so a transformer is traced for a single image.
    is_batched = not any(
        isinstance(layer, nn.Linear | nn.LayerNorm) for layer in model.detection.network.body.modules()
    )
    image_axes: dict[int, str] = {}
    canvas_axes: dict[int, str] = {}
    if is_batched:
        input_name, batch_size = INPUT_NAME, _EXAMPLE_BATCH_SIZE
        image_axes[0] = canvas_axes[0] = 'batch'
    else:
        input_name, batch_size = f'one_{INPUT_NAME}', 1
    if not size:
        image_axes |= {1: 'height', 2: 'width'}
        canvas_axes |= {2: 'canvas_height', 3: 'canvas_width'}
    images = torch.zeros(batch_size, *(size or _EXAMPLE_IMAGE_SIZE), 3, dtype=torch.uint8)
    inputs, transform = model.preprocessing(images)

    # With two traces, the sides of the network input are plain symbols. In a single trace they would be expressions of
    # the image's sides, which take minutes to simplify.
    preprocessing = _trace_module(
        model.preprocessing, {input_name: images}, ['canvas', 'frame'], dynamic_shapes=(image_axes,)
    )
    detection = _trace_module(
        model.detection,
        dict(canvas=inputs.contiguous(), frame=transform),
        model.detection.list_output_names(),
        dynamic_shapes=(canvas_axes, {}),
        custom_translation_table=build_translation_table(backend),
    )
    return TracedGraphs(preprocessing, detection, is_batched, backend.spec, model.detection.box_limits)
