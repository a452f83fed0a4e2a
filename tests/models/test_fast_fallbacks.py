"""The cases in which the fast path must rebuild its copy or fall back to plain PyTorch."""

import sys
import sysconfig

import pytest
import torch

from cornernet_mmdet.models.fast import inference
from cornernet_mmdet.ops import backend

from ..helpers import (
    build_small_model,
    calibrate_batch_norms,
    compute_match_ratio,
    make_random_batch,
    predict_instances,
)


@pytest.fixture
def model_and_batch(float32):
    batch = make_random_batch()
    return calibrate_batch_norms(build_small_model('VerifierGrouping'), batch), batch


@pytest.mark.parametrize('target', ['head', 'branches'])
def test_attribute_change_invalidates_folded_copy(target, model_and_batch):
    model, batch = model_and_batch
    before = predict_instances(model, batch)[0]
    if target == 'head':
        model.bbox_head.centroid_radius = 3
    else:
        stack = model.bbox_head.stacks[0]
        stack.top_left.centroid_radius = stack.bottom_right.centroid_radius = 3
    after = predict_instances(model, batch)[0]
    model.fast = False
    assert compute_match_ratio(predict_instances(model, batch)[0], after, 0.5, 0.02) > 0.8
    assert compute_match_ratio(before, after, 0.5, 0.02) < 0.8


def test_late_forward_hook_runs_once_per_prediction(model_and_batch):
    model, batch = model_and_batch
    predict_instances(model, batch)
    calls = []
    conv = next(module for module in model.modules() if isinstance(module, torch.nn.Conv2d))
    conv.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        predict_instances(model, batch)
    assert len(calls) == 2


def test_float16_overflow_falls_back_to_float32(model_and_batch, monkeypatch):
    class Float16Network(inference._FoldedNetwork):  # as on a GPU
        def __call__(self, images, *args):
            self.is_float16 = True
            with torch.autocast(images.device.type, torch.float16):
                return self.network(images, *args)

    model, batch = model_and_batch
    monkeypatch.setattr(inference, '_FoldedNetwork', Float16Network)
    predict_instances(model, batch)
    assert model._fast_inference.folded.is_usable
    heatmap = model.bbox_head.stacks[0].top_left.heatmap
    with torch.no_grad():  # the same function, with hidden activations that overflow float16
        for weight in heatmap.hidden.parameters():
            weight *= 2**17
        heatmap.out.weight /= 2**17
    actual = predict_instances(model, batch)[0]
    model.fast = False
    assert len(actual)
    assert compute_match_ratio(predict_instances(model, batch)[0], actual) > 0.9


@pytest.mark.parametrize('has_headers', [False, True])
def test_triton_requires_python_headers(has_headers, tmp_path, monkeypatch):
    (tmp_path / ('Python.h' if has_headers else 'other.h')).touch()
    monkeypatch.setattr(sysconfig, 'get_paths', lambda: dict(include=str(tmp_path)))
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda device: (9, 0))
    monkeypatch.setenv('CC', sys.executable)
    monkeypatch.delenv('CPATH', raising=False)
    assert backend.is_triton_available.__wrapped__(torch.device('cuda')) == has_headers
