"""Raises the box limit for crowded images inside an exported graph, as ``Detector`` does for a checkpoint.

Tracing makes the box limit a constant, so decoding is traced once per limit. The nodes of each higher limit are then
moved into a branch of an ``If`` node, which does not run for an image that is not crowded.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx
import torch
import torch.nn.functional as F
from onnx.helper import make_graph, make_node
from torch import Tensor

from ..inference.box_limits import CROWDED_CORNER_SCORE, MAX_COVERAGE, get_next_box_limit
from ..keypoints.structures import REJECTED, Candidates, sides

# Pairing is traced in chunks, whose count grows with the square of the limit.
_MAX_RAISED_BOX_LIMIT = 2560
# The operators through which onnxruntime propagates a DequantizeLinear.
_LAYOUT_OPERATORS = ('MaxPool', 'Reshape', 'Slice', 'Squeeze', 'Transpose', 'Unsqueeze')


class PaddedBoxes(NamedTuple):
    """A batch of boxes with M slots per image. Empty slots have the score ``REJECTED``."""

    boxes: Tensor  # [B, M, 4]
    scores: Tensor  # [B, M]
    labels: Tensor  # [B, M]


def list_box_limits(first_limit: int) -> list[int]:
    """Return ``first_limit`` and the successive limits that a crowded image is decoded with."""
    box_limits = [first_limit]
    while box_limits[-1] < (next_limit := get_next_box_limit(box_limits[-1])) <= _MAX_RAISED_BOX_LIMIT:
        box_limits.append(next_limit)
    return box_limits


def pad_boxes(candidates: Candidates, slot_count: int) -> PaddedBoxes:
    padding = max(slot_count - candidates.scores.shape[1], 0)
    return PaddedBoxes(
        F.pad(candidates.boxes, (0, 0, 0, padding)),
        F.pad(candidates.scores, (0, padding), value=REJECTED),
        F.pad(candidates.labels, (0, padding)),
    )


def select_boxes(mask: Tensor, if_true: PaddedBoxes, if_false: PaddedBoxes) -> PaddedBoxes:
    """Select each image's boxes from ``if_true`` or ``if_false``, according to ``mask`` ``[B]``."""
    return PaddedBoxes(
        torch.where(mask[:, None, None], if_true.boxes, if_false.boxes),
        torch.where(mask[:, None], if_true.scores, if_false.scores),
        torch.where(mask[:, None], if_true.labels, if_false.labels),
    )


def find_crowded_images(candidates: Candidates, score_thr: float, box_limit: int, image_area: Tensor) -> Tensor:
    """Return ``inference.box_limits.is_crowded`` for a batch after NMS, as a traceable mask ``[B]``."""
    assert candidates.cutoff is not None
    is_confident = candidates.scores >= score_thr
    box_counts = is_confident.sum(1)
    extents = sides(candidates.boxes)
    areas = torch.where(is_confident, extents[..., 0] * extents[..., 1], torch.inf).sort(1).values
    middle_indices = torch.stack([(box_counts - 1).clamp(min=0), box_counts], 1) // 2
    median_areas = areas.gather(1, middle_indices).mean(1)  # infinite without confident boxes
    is_saturated = (candidates.cutoff[:, 0] >= CROWDED_CORNER_SCORE) | (box_counts >= box_limit)
    return is_saturated & (box_limit * median_areas <= MAX_COVERAGE * image_area)


def _iter_input_names(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the input names of ``node`` and of its subgraphs' nodes, which may read from the enclosing scope."""
    yield from node.input
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from _iter_input_names(inner_node)


def _split_nodes(
    nodes: Sequence[onnx.NodeProto], output_names: Iterable[str]
) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Split topologically sorted ``nodes`` into those that ``output_names`` depend on and the remaining ones."""
    required_names = set(output_names)
    required_nodes = []
    remaining_nodes = []
    for node in reversed(nodes):
        if required_names.isdisjoint(node.output):
            remaining_nodes.append(node)
        else:
            required_nodes.append(node)
            required_names.update(filter(None, _iter_input_names(node)))
    return required_nodes[::-1], remaining_nodes[::-1]


def _copy_dequantized_inputs(
    outer_nodes: Sequence[onnx.NodeProto], branch_nodes: Sequence[onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """Make ``branch_nodes`` read copies of the outer scope's dequantized values, and return the copy nodes.

    onnxruntime 1.32 aborts if its QDQPropagationTransformer reaches a value that a subgraph reads. A ``Max`` of one
    input stops the propagation, whereas an ``Identity`` would be optimized away.
    """
    dequantized_names: set[str] = set()
    for node in outer_nodes:
        is_propagated = node.op_type in _LAYOUT_OPERATORS and node.input[0] in dequantized_names
        if is_propagated or node.op_type == 'DequantizeLinear':
            dequantized_names.add(node.output[0])
    copy_nodes = {}
    for node in branch_nodes:
        for index, name in enumerate(node.input):
            if name in dequantized_names:
                copy_nodes[name] = make_node('Max', [name], [f'{name}/copy'])
                node.input[index] = f'{name}/copy'
    return list(copy_nodes.values())


def _make_branch(name: str, nodes: Sequence[onnx.NodeProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.GraphProto:
    """Build a subgraph of ``nodes`` that returns a copy of ``outputs``, which may come from the enclosing scope."""
    copies = [onnx.helper.make_value_info(f'{name}/{output.name}', output.type) for output in outputs]
    identities = [make_node('Identity', [output.name], [f'{name}/{output.name}']) for output in outputs]
    return make_graph([*nodes, *identities], name, [], copies)


def _nest_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[onnx.ValueInfoProto]
) -> tuple[list[onnx.NodeProto], list[onnx.ValueInfoProto]]:
    """Move every limit but the first into an ``If``. Return the top-level nodes and the values of the final boxes."""
    field_count = len(PaddedBoxes._fields)
    results = list(outputs[:field_count])
    if len(outputs) == field_count:
        return list(nodes), results
    condition, *later_outputs = outputs[field_count:]
    required_nodes, later_nodes = _split_nodes(nodes, [value.name for value in (*results, condition)])
    required_nodes += _copy_dequantized_inputs(required_nodes, later_nodes)
    final_results = [onnx.helper.make_value_info(f'final/{value.name}', value.type) for value in results]
    if_node = make_node(
        'If',
        [condition.name],
        [value.name for value in final_results],
        then_branch=_make_branch(f'{condition.name}/then', *_nest_nodes(later_nodes, later_outputs)),
        else_branch=_make_branch(f'{condition.name}/else', [], results),
    )
    return [*required_nodes, if_node], final_results


def nest_box_limits(graph: onnx.GraphProto) -> None:
    """Make the higher box limits conditional, in place.

    The outputs of ``graph`` are boxes, scores and labels for each limit. A boolean scalar between two limits indicates
    whether the next one is needed. After the call, the outputs are the final boxes, scores and labels.
    """
    nodes, results = _nest_nodes(copy.deepcopy(list(graph.node)), copy.deepcopy(list(graph.output)))
    outer_names = {name for node in nodes for name in node.output}
    value_infos = [copy.deepcopy(value) for value in graph.value_info if value.name in outer_names]
    del graph.node[:], graph.output[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.output.extend(results)
    graph.value_info.extend(value_infos)


def trim_empty_slots(graph: onnx.GraphProto, output_names: Sequence[str], min_slot_count: int) -> None:
    """Slice the outputs ``[B, M, ...]`` to the batch's highest box count, at least ``min_slot_count``, in place."""
    labels_name = graph.output[-1].name
    constants = dict(zero=0, one=1, minimum=min_slot_count)
    graph.node.extend(
        make_node('Constant', [], [f'trim/{name}'], value_ints=[value]) for name, value in constants.items()
    )
    graph.node.extend(
        [
            make_node('GreaterOrEqual', [labels_name, 'trim/zero'], ['trim/is_box']),
            make_node('Cast', ['trim/is_box'], ['trim/ones'], to=onnx.TensorProto.INT64),
            make_node('ReduceSum', ['trim/ones', 'trim/one'], ['trim/counts'], keepdims=0),
            make_node('ReduceMax', ['trim/counts'], ['trim/max_count']),
            make_node('Max', ['trim/max_count', 'trim/minimum'], ['trim/end']),
        ]
    )
    for output, name in zip(graph.output, output_names, strict=True):
        graph.node.append(make_node('Slice', [output.name, 'trim/zero', 'trim/end', 'trim/one'], [name]))
        output.name = name
        output.type.tensor_type.shape.dim[1].dim_param = 'slots'
