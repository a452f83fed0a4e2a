"""``cornernet export``, in float32 and int8.

Tracing dominates the cost of an export, so all tests of the ``checkpoint`` fixture are in this module and share one
trace.
"""

import copy
import json
import re
import shutil
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import pytest
import torch
from mmengine.structures import InstanceData

from cornernet_mmdet import Detector, evaluate
from cornernet_mmdet.export import quantization, verification
from cornernet_mmdet.export.metadata import is_unmodified_export
from cornernet_mmdet.export.onnx_graph import trace_graphs
from cornernet_mmdet.inference.backends.onnx import open_session
from cornernet_mmdet.utils.errors import InputError

from .. import original_weights
from ..dataset_writers import EXAMPLE_DATASET, LAYOUTS
from ..helpers import (
    ROOT,
    build_small_model,
    calibrate_batch_norms,
    compute_match_ratio,
    make_detector,
    make_random_batch,
)
from ..processes import run_subprocess
from ..runs import NARROW_DINO, invoke_cli
from ..stored import FORMAT_1, write_edited_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures('float32')]


@pytest.fixture(scope='module')
def shared_export(checkpoint, tmp_path_factory):
    """The output path, the standard error and the traced graphs of one ``cornernet export`` of ``checkpoint``."""
    traces = []

    def record_trace(*args):
        traces.append(trace_graphs(*args))
        return traces[-1]

    path = tmp_path_factory.mktemp('onnx') / 'model.onnx'
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(verification, 'trace_graphs', record_trace)
        stderr = invoke_cli('export', checkpoint, '--out', path).stderr
    (traced,) = traces
    return SimpleNamespace(path=path, stderr=stderr, traced=traced)


@pytest.fixture
def onnx_path(shared_export):
    return shared_export.path


@pytest.fixture
def reuse_trace(shared_export, monkeypatch):
    """Make further exports of ``checkpoint`` use the shared graphs. Verification still runs."""
    monkeypatch.setattr(verification, 'trace_graphs', lambda backend, size: shared_export.traced)


@pytest.fixture(scope='module')
def detector(checkpoint):
    return Detector(checkpoint)


def export_backend(backend, path, size=None):
    traced, result = verification.trace_and_verify(backend, path, size)
    path.write_bytes(traced.serialize())
    return result


def read_scenes(scenes, width, height, count=1):
    paths = [scenes / f'val/{index + 1:05}.jpg' for index in range(count)]
    return np.stack([cv2.resize(cv2.imread(str(path)), (width, height)) for path in paths])


def to_instances(boxes, scores, labels):
    return InstanceData(bboxes=torch.tensor(boxes), scores=torch.tensor(scores), labels=torch.tensor(labels))


def compute_min_match_ratio(detector, onnx_path, images, **tolerances):
    """Return the lowest ratio, over a batch, of the detector's boxes that the ONNX file reproduces."""
    outputs = open_session(onnx_path, 'cpu').run(None, dict(images=images))
    ratios = []
    for image, boxes, scores, labels in zip(images, *outputs, strict=True):
        expected = to_instances(*detector(image, 0)[:3])
        is_box = labels >= 0
        assert len(expected) > 0
        assert not scores[~is_box].any()
        actual = to_instances(boxes[is_box], scores[is_box], labels[is_box])
        ratios.append(compute_match_ratio(expected, actual, **tolerances))
    return min(ratios)


def test_export_reports_verified_box_count(shared_export):
    reproduced_count, box_count = map(int, re.search(r"(\d+) of PyTorch's (\d+)", shared_export.stderr).groups())
    assert reproduced_count >= 0.95 * box_count > 20


def test_export_is_single_file_with_standard_operators_and_class_names(onnx_path, detector):
    model = onnx.load(onnx_path)
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == ['']
    assert not model.functions
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata['classes']) == detector.classes
    assert list(onnx_path.parent.iterdir()) == [onnx_path]
    assert '.py' not in str(model.graph.node)  # no stack traces


@pytest.mark.parametrize('size, batch_size', [((320, 240), 3), ((640, 480), 1), ((97, 320), 2), ((320, 320), 1)])
def test_graph_matches_detector_for_any_batch_and_image_size(size, batch_size, onnx_path, detector, scenes):
    assert compute_min_match_ratio(detector, onnx_path, read_scenes(scenes, *size, batch_size)) > 0.97


def test_export_preserves_spec_and_ap(onnx_path, detector, scenes):
    onnx_detector = Detector(onnx_path)
    assert onnx_detector.spec == detector.spec
    assert evaluate(onnx_detector, scenes)['AP'] == pytest.approx(evaluate(detector, scenes)['AP'], abs=2e-3)


@pytest.mark.parametrize('height, width', [(1, 1), (3000, 2), (3000, 4000)])
def test_boxes_stay_inside_image_of_extreme_size(height, width, onnx_path):
    onnx_detector = Detector(onnx_path)
    image = np.full((height, width, 3), 99, np.uint8)
    graph_boxes = onnx_detector.backend.session.run(None, dict(images=image[None]))[0]
    assert (graph_boxes <= (width, height) * 2).all()
    assert (onnx_detector(image, 0, False).boxes <= (width, height) * 2).all()


def test_tiled_prediction_matches_checkpoint(onnx_path, detector, scenes):
    wide_image = np.hstack(list(read_scenes(scenes, 320, 240, 5)))[:200]
    boxes = Detector(onnx_path)(wide_image).boxes
    assert len(boxes) > 9
    assert np.allclose(boxes, detector(wide_image).boxes, atol=0.1)


def test_docs_example_runs_without_torch(onnx_path, detector, scenes, tmp_path):
    example = re.search(r'```python\n(.*?)```', (ROOT / 'docs/export.md').read_text(), re.S)[1]
    shutil.copy(onnx_path, tmp_path)
    image = read_scenes(scenes, 320, 240)[0]
    np.save(tmp_path / 'photo.npy', image)
    block_imports = "import sys; sys.modules.update(dict.fromkeys(['torch', 'cv2', 'onnx', 'cornernet_mmdet']))\n"
    lines = run_subprocess(sys.executable, '-c', block_imports + example, cwd=tmp_path).stdout.splitlines()
    assert lines
    assert [line.split()[0] for line in lines] == detector(image).names


def test_original_cornernet_exports_with_flip_black_padding_and_downscaling(scenes, tmp_path):
    network = original_weights.Network(channels=(16, 16), blocks=(1, 1), classes=3)
    network(read_scenes(scenes, 320, 240)[0])
    detector = Detector(network.save(tmp_path / 'a.pkl'))
    detector.model.data_preprocessor.max_side = 383
    export_backend(detector.backend, tmp_path / 'a.onnx')
    for size in [(383, 255), (120, 125), (800, 500)]:
        images = read_scenes(scenes, *size, 2)
        assert compute_min_match_ratio(detector, tmp_path / 'a.onnx', images, pixels=0.1, score=1e-3) > 0.9


@pytest.mark.thorough
def test_triplet_model_with_hard_nms_exports_at_fixed_size(scenes, tmp_path):
    overrides = {
        'bbox_head.pooling.type': 'cornernet_mmdet.CascadeCornerPooling',
        'test_cfg': dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=150),
    }
    detector = make_detector(
        calibrate_batch_norms(build_small_model('TripletGrouping', **overrides), make_random_batch())
    )
    export_backend(detector.backend, tmp_path / 'a.onnx', (224, 320))
    assert open_session(tmp_path / 'a.onnx', 'cpu').get_inputs()[0].shape == ['batch', 224, 320, 3]
    images = read_scenes(scenes, 320, 224, 3)
    assert compute_min_match_ratio(detector, tmp_path / 'a.onnx', images, pixels=0.1, score=1e-3) > 0.9


@pytest.mark.thorough
def test_verification_accepts_untrained_model_with_tied_scores(tmp_path):
    detector = make_detector(build_small_model().eval())
    stack = detector.model.bbox_head.stacks[0]
    with torch.no_grad():
        for branch in (stack.top_left, stack.bottom_right):
            branch.heatmap.out.bias.fill_(30)
    result = export_backend(detector.backend, tmp_path / 'a.onnx', (64, 64))
    assert result.unstable_count > result.box_count / 2
    assert Detector(tmp_path / 'a.onnx').spec == detector.spec


def suppress_heatmaps(traced):
    """Return a copy of the graphs that detects nothing."""
    detection = copy.deepcopy(traced.detection)
    for weight in detection.graph.initializer:
        if weight.name.endswith('heatmap.out.bias'):
            weight.CopyFrom(onnx.numpy_helper.from_array(np.full(weight.dims, -100, np.float32), weight.name))
    return traced._replace(detection=detection)


def disable_corner_pooling(traced):
    """Return a copy of the graphs in which each step of the cumulative maximum returns its input."""
    detection = copy.deepcopy(traced.detection)
    slice_outputs = {node.output[0] for node in detection.graph.node if node.op_type == 'Slice'}
    for node in detection.graph.node:
        if node.op_type == 'Max' and node.input[-1] in slice_outputs:
            node.input[-1] = node.input[0]
    return traced._replace(detection=detection)


@pytest.mark.parametrize('has_fault', [False, True])
def test_model_without_detections_is_verified_without_thresholds(
    has_fault, shared_export, checkpoint, tmp_path, monkeypatch
):
    def raise_score_threshold(content):
        content['meta']['spec']['decoding']['score_thr'] = 0.999

    score_thresholds = []

    def get_graphs(backend, size):
        score_thresholds.append(backend.model.test_cfg.score_thr)
        if score_thresholds[-1] > 0:
            return suppress_heatmaps(shared_export.traced)
        return disable_corner_pooling(shared_export.traced) if has_fault else shared_export.traced

    monkeypatch.setattr(verification, 'trace_graphs', get_graphs)
    edited_checkpoint = write_edited_checkpoint(tmp_path / 'a.pth', raise_score_threshold, checkpoint)
    output_path = tmp_path / 'a.onnx'
    shutil.copy(shared_export.path, output_path)
    arguments = ['export', edited_checkpoint, '--out', output_path, '--size', 240, 320]
    if has_fault:
        with pytest.raises(InputError, match=r'a\.onnx was not written: onnxruntime reproduced only'):
            invoke_cli(*arguments)
        assert output_path.read_bytes() == shared_export.path.read_bytes()
    else:
        invoke_cli(*arguments)
        assert output_path.read_bytes() == suppress_heatmaps(shared_export.traced).serialize()
    assert score_thresholds == [0.999, 0]


@pytest.mark.usefixtures('reuse_trace')
def test_int8_export_has_reported_ap_and_7_bit_weights(checkpoint, detector, scenes, tmp_path):
    output_path = tmp_path / 'a.onnx'
    stderr = invoke_cli('export', checkpoint, '--out', output_path, '--int8', scenes).stderr
    float_ap, int8_ap = (float(text) / 100 for text in re.search(r'AP: (\S+)% in float32, (\S+)% in', stderr).groups())
    assert float_ap == pytest.approx(evaluate(detector, scenes)['AP'], abs=0.02)
    assert int8_ap > float_ap - 0.03 > 0.2
    int8_detector = Detector(output_path)
    assert int8_ap == pytest.approx(evaluate(int8_detector, scenes)['AP'], abs=1e-3)
    assert int8_detector.spec == detector.spec
    assert is_unmodified_export(output_path)

    weights = {weight.name: onnx.numpy_helper.to_array(weight) for weight in onnx.load(output_path).graph.initializer}
    int8_weights = [weight for weight in weights.values() if weight.dtype == np.int8 and weight.ndim > 1]
    assert sum(weight.size for weight in int8_weights) > 0.8 * sum(weight.size for weight in weights.values())
    assert max(np.abs(weight).max() for weight in int8_weights) <= 64
    assert sum(name.endswith('heatmap.out.weight') for name in weights) == 2


@pytest.mark.usefixtures('reuse_trace')
def test_int8_export_is_refused_if_ap_drops(checkpoint, scenes, tmp_path, monkeypatch):
    get_next = quantization._CalibrationReader.get_next

    def get_blank_inputs(reader):
        if inputs := get_next(reader):
            inputs['canvas'] *= 0
        return inputs

    monkeypatch.setattr(quantization._CalibrationReader, 'get_next', get_blank_inputs)
    with pytest.raises(InputError, match=r'the val AP in int8 is \S+; expected at least'):
        invoke_cli('export', checkpoint, '--out', tmp_path / 'a.onnx', '--int8', scenes, '--size', 240, 320)
    assert not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_transformer_is_quantized_inside_batch_loop():
    backbone = dict(type='cornernet_mmdet.DinoV2', channels=(16, 16, 16), **NARROW_DINO)
    model = build_small_model('SharedVerifierGrouping', backbone=backbone, neck=dict(type='cornernet_mmdet.LightNeck'))
    images = torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8).numpy()
    traced = trace_graphs(make_detector(calibrate_batch_norms(model, make_random_batch()), size=(96, 96)).backend)
    quantized = quantization.quantize_graphs(traced, images)
    assert sum(node.op_type == 'MatMulInteger' for node in quantized.detection.graph.node) >= 12
    float_scores, int8_scores = (
        open_session(graphs.serialize(), 'cpu').run(None, dict(images=images))[1] for graphs in (traced, quantized)
    )
    assert float_scores[:, 0].min() > 0
    assert np.allclose(float_scores[:, :5], int8_scores[:, :5], rtol=0.15)


def test_int8_dataset_without_model_classes_is_refused_before_tracing(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, 'trace_graphs', lambda *args: pytest.fail('The model was traced.'))
    LAYOUTS['plain'](tmp_path / 'data', EXAMPLE_DATASET)
    with pytest.raises(InputError, match='class'):
        invoke_cli('export', FORMAT_1, '--out', tmp_path / 'a.onnx', '--int8', tmp_path / 'data')
