"""A requested device is either used or rejected, and never silently replaced."""

from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail

from cornernet_mmdet import Detector
from cornernet_mmdet.inference.backends import pytorch
from cornernet_mmdet.utils.errors import InputError

from ..stored import FORMAT_1, FORMAT_1_ONNX

both_backends = pytest.mark.parametrize('model', [FORMAT_1, FORMAT_1_ONNX], ids=['pth', 'onnx'])
CUDA_PROVIDERS = ['CUDAExecutionProvider', 'CPUExecutionProvider']


@both_backends
@pytest.mark.parametrize('device', [0, np.int64(0), '0', 'cuda', 'cuda:7', 'mps', torch.device('cuda', 0)], ids=repr)
def test_unavailable_device_is_rejected(model, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)
    monkeypatch.setattr(torch.mps, 'is_available', lambda: False)
    monkeypatch.setattr(onnxruntime, 'get_available_providers', lambda: CUDA_PROVIDERS[1:])
    with pytest.raises(InputError, match='device='):
        Detector(model, device)


@both_backends
@pytest.mark.parametrize('device', ['gpu', '', 'cuda:', 'cuda:-1', 'meta', -1, True, False, 0.0, [0]], ids=repr)
def test_invalid_device_is_rejected(model, device):
    with pytest.raises(InputError, match='device must be'):
        Detector(model, device)


@both_backends
def test_torch_device_is_accepted(model, small_detector):
    assert Detector(model, torch.device('cpu')).classes == small_detector.classes


def test_gpu_index_is_checked_against_device_count(monkeypatch):
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 2)
    assert [pytorch._select_device(device) for device in (0, 'cuda:1', None)] == ['cuda:0', 'cuda:1', 'cuda']
    with pytest.raises(InputError, match='finds 2 cuda devices'):
        pytorch._select_device(2)


@pytest.fixture
def broken_cuda_provider(monkeypatch):
    """Make onnxruntime list the CUDA provider but create sessions on the CPU. The value is the real session class."""
    create_session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, 'get_available_providers', lambda: CUDA_PROVIDERS)
    monkeypatch.setattr(
        onnxruntime, 'InferenceSession', lambda model, options, providers: create_session(model, options, providers[1:])
    )
    return create_session


def test_provider_load_failure_is_an_error_only_if_cuda_was_requested(broken_cuda_provider):
    with pytest.raises(InputError, match='could not load CUDAExecutionProvider'):
        Detector(FORMAT_1_ONNX, 'cuda')
    assert Detector(FORMAT_1_ONNX).backend.session.get_providers() == CUDA_PROVIDERS[1:]


def test_provider_failure_at_run_time_does_not_fall_back(broken_cuda_provider, monkeypatch):
    monkeypatch.setattr(broken_cuda_provider, 'get_providers', lambda session: CUDA_PROVIDERS)
    detector = Detector(FORMAT_1_ONNX, 'cuda')
    session = detector.backend.session
    session._sess = Mock(wraps=session._sess, run=Mock(side_effect=EPFail('CUDA failure')))
    with pytest.raises(EPFail):
        detector(np.zeros((32, 32, 3), np.uint8))
