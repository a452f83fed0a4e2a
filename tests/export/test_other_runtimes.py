"""A fixed-size export in OpenCV's dnn and in OpenVINO."""

import cv2
import numpy as np
import onnx
import pytest

from cornernet_mmdet import Detector, compat
from cornernet_mmdet.apis.export import export_onnx
from cornernet_mmdet.export.onnx_graph import trace_graphs
from cornernet_mmdet.inference.backends.onnx import open_session

from ..helpers import build_small_model, calibrate_batch_norms, make_detector, make_random_batch
from ..runs import NARROW_DINO
from ..stored import SCENE_IMAGE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures('float32')]

# Each is in the operator table of onnx-tensorrt, and has an equivalent among the MIL operations of Core ML.
PORTABLE_OPERATORS = set(
    """Abs Add And ArgMax Cast Clip Concat Constant ConstantOfShape Conv Div Equal Erf Exp Expand Floor Gather
    GatherElements Gemm Greater GreaterOrEqual GridSample Identity LayerNormalization Less Log Loop MatMul Max MaxPool
    Min Mul Neg Pad Pow ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Scan ScatterElements
    Shape Sigmoid Slice Softmax Split Sqrt Squeeze Sub Tile TopK Transpose Unsqueeze Where""".split()  # noqa: SIM905
)


def list_operators(graph):
    subgraphs = [attribute.g for node in graph.node for attribute in node.attribute if attribute.g.node]
    return {node.op_type for node in graph.node}.union(*map(list_operators, subgraphs))


@pytest.fixture(scope='module', params=['hourglass', pytest.param('transformer', marks=pytest.mark.thorough)])
def onnx_path(request, checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp('fixed') / 'a.onnx'
    if request.param == 'hourglass':
        export_onnx(checkpoint, path, (240, 320), flip=True)
        assert Detector(path, flip=True).spec.decoding['flip']
        return path
    overrides = {
        'backbone': dict(_delete_=True, type='cornernet_mmdet.DinoV2', channels=(16, 16, 16), **NARROW_DINO),
        'test_cfg': dict(nms=dict(type='soft_nms', method='parallel')),
    }
    model = calibrate_batch_norms(build_small_model('SharedVerifierGrouping', **overrides), make_random_batch())
    path.write_bytes(trace_graphs(make_detector(model).backend, (240, 320)).serialize())
    return path


def run_opencv(path, images):
    network = cv2.dnn.readNetFromONNX(str(path))
    network.setInput(images)
    return network.forward(['boxes', 'scores', 'labels'])


def run_openvino(path, images):
    with compat.hide_unused_packages(['openvino.tools.ovc']):  # importing it would send telemetry
        openvino = pytest.importorskip('openvino')
    return openvino.Core().compile_model(path, 'CPU', dict(INFERENCE_PRECISION_HINT='f32'))(images).to_tuple()


@pytest.mark.parametrize('run_graph', [run_opencv, run_openvino])
def test_runtime_gives_boxes_of_onnxruntime(run_graph, onnx_path):
    images = cv2.resize(cv2.imread(str(SCENE_IMAGE)), (320, 240))[None]
    expected_outputs = open_session(onnx_path, 'cpu').run(None, dict(images=images))
    assert (expected_outputs[2][0, :5] >= 0).all()
    for actual, expected in zip(run_graph(onnx_path, images), expected_outputs, strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual[:, :5], expected[:, :5], atol=0.01)


def test_graph_has_portable_operators_and_static_outputs(onnx_path):
    graph = onnx.load(onnx_path).graph
    assert list_operators(graph) - PORTABLE_OPERATORS == set()
    assert graph.output[0].type.tensor_type.shape.dim[1].dim_value == 100
