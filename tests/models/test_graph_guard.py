"""A CUDA graph that cannot be captured, or that replays other results, gives way to eager PyTorch.

The graphs are imitated on the CPU: a capture runs its block, and a replay does what the test injects.
"""

import contextlib
from unittest.mock import MagicMock

import pytest
import torch

from cornernet_mmdet.models.fast import inference, training
from cornernet_mmdet.models.network import Network
from cornernet_mmdet.models.task_modules import DecodeSettings
from cornernet_mmdet.models.utils import get_image_transforms, pad_ground_truth

from ..helpers import build_small_model, calibrate_batch_norms, make_random_batch


@pytest.fixture
def graph(monkeypatch, float32):
    graph = MagicMock()
    graph.capture = MagicMock(side_effect=lambda *args: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, 'CUDAGraph', lambda: graph)
    for name in ('device', 'stream'):
        monkeypatch.setattr(torch.cuda, name, lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, 'current_stream', MagicMock())
    monkeypatch.setattr(training, 'get_side_stream', MagicMock())
    for module in (inference, training):
        monkeypatch.setattr(module, 'capture_graph', graph.capture)
    return graph


@pytest.mark.parametrize('failure, cause', [('capture', 'injected'), ('replay', 'gave other scores')])
def test_prediction_falls_back_with_one_line(failure, cause, graph, capsys):
    if failure == 'capture':
        graph.capture.side_effect = RuntimeError('injected\ndetails')
    model = calibrate_batch_norms(build_small_model('VerifierGrouping'), make_random_batch())
    batch = model.data_preprocessor(make_random_batch())
    images = batch['inputs']
    transforms = get_image_transforms(batch['data_samples'], True, images.device)
    arguments = images, transforms, DecodeSettings.from_cfg(model.test_cfg), True
    with torch.no_grad():
        network = inference._FoldedNetwork(model, *arguments)
        scores = [network.run_with_graphs(*arguments).scores for _ in range(4)]
    assert all(torch.equal(later_scores, scores[0]) for later_scores in scores)
    assert graph.capture.call_count == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith('CUDA graphs are off for prediction')
    assert cause in line


@pytest.mark.parametrize(
    'failure, cause', [('capture', 'injected'), ('gradients', 'gave other gradients'), (None, None)]
)
def test_training_falls_back_with_one_line(failure, cause, graph, capsys, monkeypatch):
    def copy_network(network, build_unit):
        return network, list(network.parameters())

    monkeypatch.setattr(training, 'build_fused_copy', copy_network)
    monkeypatch.setattr(torch, 'empty_like', torch.zeros_like if failure else torch.ones_like)  # the gradient's seed
    if failure == 'capture':
        graph.capture.side_effect = RuntimeError('injected')
    model = build_small_model().train()
    batch = model.data_preprocessor(make_random_batch(), True)
    arguments = Network(model), batch['inputs'], pad_ground_truth(batch['data_samples'], 3, torch.device('cpu'))
    fast_training = training.FastTraining()
    for _ in range(2):
        losses = fast_training(*arguments)
        sum(losses.values()).backward()
    torch.testing.assert_close(losses, arguments[0].loss(*arguments[1:]))
    lines = capsys.readouterr().err.splitlines()
    assert (fast_training.step is None) == bool(failure)
    assert [cause in line for line in lines] == ([True] if failure else [])
