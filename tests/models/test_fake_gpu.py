"""Every preset on fake CUDA tensors, which have a device and a shape but no data.

An operation that mixes devices or reads a value back to the host raises. The backward pass needs a driver.
"""

import contextlib
import copy

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.optim import build_optim_wrapper
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from cornernet_mmdet.config_files import get_preset_paths
from cornernet_mmdet.keypoints.structures import GroundTruth
from cornernet_mmdet.models.network import Network
from cornernet_mmdet.models.utils import pad_ground_truth
from cornernet_mmdet.ops import nms, pooling

from ..helpers import make_random_batch
from ..runs import make_small_config

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='the GPU tests cover this')


@contextlib.contextmanager
def use_fake_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, 'is_current_stream_capturing', lambda: False)
    monkeypatch.setattr(torch.cuda, 'is_bf16_supported', lambda **_: True)
    monkeypatch.setattr(torch.Tensor, 'pin_memory', lambda tensor: tensor)
    for module in (nms, pooling):
        monkeypatch.setattr(module, 'is_triton_available', lambda device: False)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        yield mode


def move_to_fake_gpu(model):
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.empty_like(param, device='cuda'), param.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device='cuda'))


@pytest.mark.parametrize('preset', get_preset_paths())
def test_preset_keeps_to_device(preset, scenes, tmp_path, monkeypatch):
    cfg = make_small_config(get_preset_paths()[preset].stem, scenes, tmp_path)
    cfg.model.test_cfg.max_per_img = 3
    model = MODELS.build(cfg.model)
    batch = make_random_batch(size=(128, 128))
    ground_truth = pad_ground_truth(batch['data_samples'], 3, torch.device('cpu'))
    with use_fake_gpu(monkeypatch):
        move_to_fake_gpu(model)
        with torch.no_grad():
            images = model.data_preprocessor(copy.copy(batch), True)['inputs']
            losses = Network(model).loss(images, GroundTruth(*(field.to('cuda') for field in ground_truth)))
            assert all(loss.is_cuda for loss in losses.values())
            test_batch = model.eval().data_preprocessor(batch, False)
            model.fast = False
            assert model.detect(test_batch['inputs'], test_batch['data_samples']).boxes.is_cuda
            model.fast = True

        wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
        for _ in range(2):
            for param in model.parameters():
                param.grad = torch.zeros_like(param) if param.requires_grad else None
            wrapper.step()
            wrapper.load_state_dict(wrapper.state_dict())
        assert all(value.is_cuda for state in wrapper.optimizer.state.values() for value in state.values())
        with pytest.raises(DataDependentOutputException):  # the check can fail
            wrapper.grad_norm.item()
