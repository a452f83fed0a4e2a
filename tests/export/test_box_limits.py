"""An exported graph raises its box limit for crowded images, as a checkpoint does."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from cornernet_mmdet import Detector
from cornernet_mmdet.export import box_limits
from cornernet_mmdet.export.detection_module import EndToEndDetector
from cornernet_mmdet.export.metadata import is_unmodified_export
from cornernet_mmdet.export.onnx_graph import trace_graphs
from cornernet_mmdet.inference.backends.onnx import open_session

from ..helpers import make_detector
from ..processes import BIN_DIRECTORY, run_subprocess
from ..scripted_model import build_scripted_model
from ..stored import FORMAT_1


@pytest.mark.parametrize('object_count', [0, 20, 176, 420])
def test_traced_module_raises_box_limit_like_detector(object_count, monkeypatch):
    monkeypatch.setattr(box_limits, '_MAX_RAISED_BOX_LIMIT', 1600)
    origins = [(40 + 12 * (index % 21), 40 + 12 * (index // 21)) for index in range(object_count)]
    rows = [[x, y, x + 8, y + 8, 0, 0.9 - index / 2000] for index, (x, y) in enumerate(origins)]
    detector = make_detector(build_scripted_model(lambda view: rows))
    image = np.zeros((320, 320, 3), np.uint8)
    expected = detector(image)
    boxes, scores, _ = EndToEndDetector(detector.backend)(torch.from_numpy(image[None]))
    assert len(expected.boxes) == object_count
    np.testing.assert_allclose(boxes[scores >= detector.score_thr], expected.boxes, atol=0.01)


@pytest.mark.parametrize('value, expected_label', [(0, 0), (1, 2), (2, 6)])
def test_nested_limits_stop_at_first_false_condition(value, expected_label):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        limits (int64[1] x) => (
            int64[1] b0, int64[1] s0, int64[1] l0, bool[1] c1,
            int64[1] b1, int64[1] s1, int64[1] l1, bool[1] c2,
            int64[1] b2, int64[1] s2, int64[1] l2
        ) <int64[1] one = {1}> {
            b0 = Neg(x)  s0 = Neg(x)  l0 = Abs(x)  c1 = GreaterOrEqual(x, one)
            b1 = Neg(x)  s1 = Neg(x)  l1 = Add(l0, x)  c2 = Greater(x, one)
            b2 = Neg(x)  s2 = Neg(x)  l2 = Add(l1, x)
        }
    """)
    box_limits.nest_box_limits(model.graph)
    assert 'Add' not in [node.op_type for node in model.graph.node]
    _, _, labels = open_session(model.SerializeToString(), 'cpu').run(None, dict(x=np.array([value])))
    assert labels.tolist() == [expected_label]


def test_nested_branch_can_read_dequantized_value():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        limits (uint8[2, 2] x, bool c) => (
            float[2, 2] b0, float[2, 2] s0, float[2, 2] l0, bool c1, float[2, 2] b1, float[2, 2] s1, float[2, 2] l1
        ) <float scale = {0.5}, uint8 zero = {0}> {
            features = DequantizeLinear(x, scale, zero)
            transposed = Transpose<perm = [1, 0]>(features)
            b0 = Neg(transposed)  s0 = Neg(b0)  l0 = Neg(s0)  c1 = Not(c)
            b1 = Abs(transposed)  s1 = Neg(b1)  l1 = Neg(s1)
        }
    """)
    box_limits.nest_box_limits(model.graph)
    inputs = dict(x=np.uint8([[0, 2], [4, 6]]), c=np.array(False))
    assert open_session(model.SerializeToString(), 'cpu').run(None, inputs)[0].tolist() == [[0, 2], [1, 3]]


@pytest.mark.slow
@pytest.mark.usefixtures('float32')
def test_exported_file_matches_checkpoint_on_crowded_image(tmp_path, monkeypatch):
    monkeypatch.setattr(box_limits, '_MAX_RAISED_BOX_LIMIT', 400)
    monkeypatch.setattr('cornernet_mmdet.inference.box_limits.get_next_box_limit', lambda box_limit: 400)
    backend = Detector(FORMAT_1, 'cpu').backend
    backend.spec = replace(backend.spec, score_thr=0.04)
    images = np.full((2, 320, 320, 3), 90, np.uint8)
    rng = np.random.default_rng(0)
    for row, column in np.ndindex(11, 16):
        images[0, 4 + 21 * row : 18 + 21 * row, 3 + 20 * column : 17 + 20 * column] = rng.integers(120, 256, 3)
    path = tmp_path / 'model.onnx'
    path.write_bytes(trace_graphs(backend).serialize())

    expected = Detector(backend)(images[0])
    session = open_session(path, 'cpu')
    _, scores, _ = session.run(None, dict(images=images))
    assert len(expected.boxes) > 100
    np.testing.assert_allclose(scores[0, : len(expected.boxes)], expected.scores, atol=2e-3)
    assert session.run(None, dict(images=images[1:]))[1].shape == (1, 100)

    assert is_unmodified_export(path)
    model = onnx.load(path)
    model.doc_string = 'edited by the user'
    onnx.save(model, path)
    assert not is_unmodified_export(path)


@pytest.mark.slow
@pytest.mark.thorough
def test_export_command_enables_raised_box_limits(tmp_path):
    run_subprocess(BIN_DIRECTORY / 'cornernet', 'export', FORMAT_1, '--out', tmp_path / 'model.onnx')
    assert open_session(tmp_path / 'model.onnx', 'cpu').get_modelmeta().custom_metadata_map['max_boxes'] == '1600'
