"""Batch norm folding in arbitrary networks, and bf16 inference with the folded copy."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cornernet_mmdet import Detector, compat, evaluate
from cornernet_mmdet.models.fast.folding import fold_batch_norms

from ..helpers import (
    build_small_model,
    calibrate_batch_norms,
    compute_match_ratio,
    make_random_batch,
    predict_instances,
)
from ..stored import FORMAT_1

NECK = dict(type='cornernet_mmdet.TopDownNeck', channels=[16, 16])
BACKBONES = dict(
    resnet18=dict(type='ResNet', depth=18, base_channels=8, out_indices=(0, 1), norm_eval=False),
    resnet50=dict(type='ResNet', depth=50, base_channels=4, out_indices=(0, 1), norm_eval=False),
    resnet50d=dict(type='ResNetV1d', depth=50, base_channels=4, out_indices=(0, 1), norm_eval=False),
    cspnext=dict(type='CSPNeXt', deepen_factor=0.1, widen_factor=0.125, out_indices=(1, 2), norm_eval=False),
    mobilenet=dict(type='MobileNetV2', widen_factor=0.25, out_indices=(1, 2)),
)


def count_batch_norms(module):
    return sum(isinstance(layer, _BatchNorm) for layer in module.modules())


@pytest.mark.parametrize('name', BACKBONES)
def test_all_norms_of_mmdet_backbones_are_folded(name, float32):
    model, batch = build_small_model(backbone=BACKBONES[name], neck=NECK), make_random_batch()
    before = copy.deepcopy(calibrate_batch_norms(model, batch).state_dict())
    actual = predict_instances(model, batch)[0]
    assert count_batch_norms(model) > 15
    assert count_batch_norms(model._fast_inference.folded.network) == 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model.fast = False
    assert compute_match_ratio(predict_instances(model, batch)[0], actual, score=1e-3) > 0.9


class ConvNormNetwork(nn.Module):
    """Two convolutions and two batch norms, which ``forward_function(self, x)`` connects."""

    def __init__(self, forward_function, conv_class=nn.Conv2d):
        super().__init__()
        self.conv = conv_class(3, 3, 1, bias=False)
        self.conv2 = nn.Conv2d(3, 3, 1)
        self.norm = nn.BatchNorm2d(3)
        self.norm2 = nn.BatchNorm2d(3)
        self.alias = self.norm
        self.forward_function = forward_function
        for values in (self.norm.running_mean, self.norm.running_var, self.norm2.running_mean):
            values.uniform_(1, 3)

    def forward(self, x):
        return self.forward_function(self, x)


class MeanCenteredConv(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean())


@pytest.mark.parametrize(
    'network, folded_count',
    [
        (ConvNormNetwork(lambda m, x: m.norm(m.conv(x))), 1),
        (ConvNormNetwork(lambda m, x: m.norm(m.conv(x)) + m.alias(m.conv(-x))), 1),
        (ConvNormNetwork(lambda m, x: m.norm(m.conv(x)), nn.ConvTranspose2d), 1),
        (ConvNormNetwork(lambda m, x: m.norm(y := m.conv(x)) * y.shape[1]), 1),
        (ConvNormNetwork(lambda m, x: m.norm2(m.conv2(m.norm(m.conv(x))))), 2),
        (ConvNormNetwork(lambda m, x: m.norm(y := m.conv(x)) + y), 0),
        (ConvNormNetwork(lambda m, x: torch.cat(tensors=[m.norm(y := m.conv(x)), y])), 0),
        (ConvNormNetwork(lambda m, x: m.norm(m.conv(x).relu_())), 0),
        (ConvNormNetwork(lambda m, x: m.norm(m.conv(x)) + m.norm2(m.conv(x))), 0),
        (ConvNormNetwork(lambda m, x: m.norm(m.conv(x)) + m.norm(m.conv2(x))), 0),
        (ConvNormNetwork(lambda m, x: m.norm(m.conv(x)) + m.norm(x)), 0),
        (ConvNormNetwork(lambda m, x: m.norm(m.conv(x)) + F.conv2d(x, m.conv.weight)), 0),
        (ConvNormNetwork(lambda m, x: m.norm(m.conv(x)), MeanCenteredConv), 0),
    ],
)
def test_norm_is_folded_only_if_output_is_preserved(network, folded_count):
    x = torch.randn(1, 3, 4, 4)
    expected = network.eval()(x)
    fold_batch_norms(network, lambda: network(x))
    assert count_batch_norms(network) == 2 - folded_count
    torch.testing.assert_close(network(x), expected)


def test_bf16_preserves_scores_and_ap(scenes, monkeypatch):
    scores = []
    average_precisions = []
    for has_bf16 in (False, True):  # oneDNN or PyTorch emulates bf16 on a CPU without it
        monkeypatch.setattr(compat, 'has_bf16', lambda device, answer=has_bf16: answer)
        detector = Detector(FORMAT_1, 'cpu')
        scores.append(detector(scenes / 'val/00001.jpg', 0).scores[:5])
        average_precisions.append(evaluate(detector, scenes)['AP'])
        assert detector.model._fast_inference.folded.dtype == (torch.bfloat16 if has_bf16 else torch.float32)
        assert {weight.dtype for weight in detector.model.parameters()} == {torch.float32}
    assert np.allclose(*scores, atol=0.02)
    assert abs(average_precisions[0] - average_precisions[1]) < 0.01
