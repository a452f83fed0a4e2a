"""The fused networks on a CPU, checked against the plain network."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cornernet_mmdet.models.fast import units
from cornernet_mmdet.models.fast.fusion import build_fused_copy
from cornernet_mmdet.models.layers.conv_blocks import WinogradConv2d
from cornernet_mmdet.models.network import Network
from cornernet_mmdet.models.utils.data_samples import pad_ground_truth

from ..helpers import (
    DEVICE,
    GROUPINGS,
    build_small_model,
    calibrate_batch_norms,
    compute_losses,
    compute_match_ratio,
    compute_relative_error,
    make_random_batch,
    predict_instances,
)

pytestmark = pytest.mark.usefixtures('float32')

RESNET = dict(
    backbone=dict(type='ResNet', depth=18, base_channels=8, norm_eval=False, zero_init_residual=False),
    neck=dict(type='cornernet_mmdet.TopDownNeck', in_channels=[8, 16, 32, 64], channels=[16] * 4),
)
GROUP_NORM = {f'{name}.norm_cfg': dict(type='GN', num_groups=2) for name in ('backbone', 'bbox_head')}


def predict_without_fast_path(model, batch):
    plain = copy.deepcopy(model)
    plain.fast = False
    return predict_instances(plain, batch)


@pytest.mark.parametrize('overrides', [{}, RESNET, GROUP_NORM, {'data_preprocessor': dict(type='DetDataPreprocessor')}])
@pytest.mark.parametrize('grouping', GROUPINGS)
def test_folding_preserves_boxes_and_weights(grouping, overrides):
    test_cfg = dict(flip=True, distance_threshold=100)
    model, batch = build_small_model(grouping, test_cfg=test_cfg, **overrides), make_random_batch(size=(84, 100))
    before = copy.deepcopy(calibrate_batch_norms(model, batch).state_dict())
    for expected, actual in zip(predict_without_fast_path(model, batch), predict_instances(model, batch), strict=True):
        assert len(expected)
        assert compute_match_ratio(expected, actual) > 0.95
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def write_through_data(model):
    model.backbone.out_convs[0].bn.bias.data += 0.5


def negate_weights(model):
    with torch.no_grad():
        model.backbone.out_convs[0].conv.weight.neg_()


def load_new_weights(model):
    model.load_state_dict(calibrate_batch_norms(build_small_model(), make_random_batch()).state_dict())


def replace_layer(model):
    model.backbone.out_convs[0].bn = torch.nn.BatchNorm2d(16).eval()


def lower_max_per_img(model):
    model.test_cfg.max_per_img = 3


@pytest.mark.parametrize(
    'change', [write_through_data, negate_weights, load_new_weights, replace_layer, lower_max_per_img]
)
def test_predictions_reflect_model_changes(change):
    model, batch = build_small_model(), make_random_batch([3])
    (before,) = predict_instances(calibrate_batch_norms(model, batch), batch)
    change(model)
    (after,) = predict_instances(model, batch)
    assert compute_match_ratio(before, after) < 0.5
    assert compute_match_ratio(predict_without_fast_path(model, batch)[0], after) > 0.95


def test_folded_copy_is_reused_and_not_pickled():
    model, batch = build_small_model().eval(), make_random_batch()
    size = len(pickle.dumps(model))
    predict_instances(model, batch)
    folded = model._fast_inference.folded
    predict_instances(model.eval(), batch)
    assert model._fast_inference.folded is folded
    assert len(pickle.dumps(model)) == size


def test_fused_training_copy_matches_plain_gradients(monkeypatch):
    pytest.importorskip('triton')
    monkeypatch.setattr(units, 'is_triton_available', lambda device: True)
    monkeypatch.setattr(torch.backends.cudnn, 'allow_tf32', False)
    plain = Network(build_small_model(**{'backbone.downsample_times': 1}).to(DEVICE))
    source = copy.deepcopy(plain)
    fused, leaves = build_fused_copy(source, units.TrainingUnit.try_build)
    images = torch.randn(2, 3, 32, 32, device=DEVICE)
    ground_truth = pad_ground_truth(make_random_batch(size=(32, 32))['data_samples'], 3, images.device)
    for network in (plain, fused):
        sum(network.loss(images, ground_truth).values()).backward()
    assert any(isinstance(module, units.TrainingUnit) for module in fused.modules())
    assert compute_relative_error([leaf.grad for leaf in leaves], [weight.grad for weight in plain.parameters()]) < 1e-3
    torch.testing.assert_close(source.state_dict(), plain.state_dict())


class ConvolutionRecorder(TorchDispatchMode):
    """Counts the convolutions that reach PyTorch's kernels, and fails on a strided 1x1 one in channels-last."""

    def __init__(self):
        super().__init__()
        self.call_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default:
            features, weight, _, stride = args[:4]
            self.call_count += 1
            if weight.shape[2:] == (1, 1) and max(stride) > 1:
                assert features.is_contiguous()
                assert weight.stride(3) == 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize('channels', [4, 8, 12, 16, 24, 200])
@pytest.mark.parametrize('stride, padding', [(2, 0), ((1, 3), 0), (2, 1), (2, 'valid')])
def test_strided_pointwise_conv_avoids_channels_last_kernel(channels, stride, padding):
    plain = torch.nn.Conv2d(channels, 8, 1, stride, padding)
    fast = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    fast.__class__ = WinogradConv2d
    features = torch.randn(2, channels, 31, 32)
    plain(features).square().mean().backward()
    with ConvolutionRecorder() as recorder:
        fast(features.contiguous(memory_format=torch.channels_last)).square().mean().backward()
    assert recorder.call_count == 1
    torch.testing.assert_close(fast.weight.grad, plain.weight.grad)


@pytest.mark.parametrize('conv', ['Conv2d', 'ConvWS'])
def test_prepared_model_avoids_strided_channels_last_kernel(conv):
    model = build_small_model(backbone=dict(RESNET['backbone'], conv_cfg=dict(type=conv)), neck=RESNET['neck'])
    model.prepare_for_training()
    with ConvolutionRecorder() as recorder:
        compute_losses(model, make_random_batch())
    assert recorder.call_count > 20
