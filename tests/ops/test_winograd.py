"""Winograd convolution, checked against ``F.conv2d``."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.ops import winograd

from ..helpers import compute_relative_error


@pytest.fixture(autouse=True)
def _simulate_avx2(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, 'get_cpu_capability', lambda: 'AVX2')


def test_avx512_uses_direct_convolution(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, 'get_cpu_capability', lambda: 'AVX512')
    features, weight = torch.randn(1, 128, 48, 48), torch.randn(128, 128, 3, 3)
    assert torch.equal(
        winograd.conv2d(features, weight, None, (1, 1), (1, 1), (1, 1), 1), F.conv2d(features, weight, padding=1)
    )


@given(st.integers(1, 3), st.integers(1, 90), st.integers(1, 70), st.booleans())
def test_values_and_gradients_match_for_any_size(batch_size, height, width, with_bias):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(batch_size, 5, height, width), (7, 5, 3, 3), (7,)]]
    features, weight, bias = inputs
    if not with_bias:
        inputs, bias = [features, weight], None
    actual = winograd._WinogradConvolution.apply(features, weight, bias).mul_(2)
    expected = 2 * F.conv2d(features, weight, bias, padding=1)
    grad = torch.randn_like(expected)
    pairs = zip(*([out, *torch.autograd.grad(out, inputs, grad)] for out in (actual, expected)), strict=True)
    assert max(compute_relative_error(*pair) for pair in pairs) < 2e-5


@pytest.mark.parametrize(
    'channels, stride, uses_winograd', [(128, 1, True), (64, 1, True), (128, 2, False), (16, 1, False)]
)
def test_winograd_requires_wide_unstrided_layer(channels, stride, uses_winograd):
    features, weight = torch.randn(1, channels, 48, 48), torch.randn(channels, channels, 3, 3, requires_grad=True)
    actual = winograd.conv2d(features, weight, None, (stride, stride), (1, 1), (1, 1), 1)
    assert ('_WinogradConvolution' in actual.grad_fn.name()) == uses_winograd
    assert compute_relative_error(actual, F.conv2d(features, weight, None, stride, 1)) < 2e-5


@pytest.mark.parametrize('channels, side, uses_winograd', [(128, 32, True), (128, 31, False), (64, 32, False)])
def test_inference_requires_more_channels_than_training(channels, side, uses_winograd):
    features, weight = torch.randn(1, channels, side, side), torch.randn(channels, channels, 3, 3)
    with (
        torch.no_grad(),
        mock.patch.object(winograd, '_convolve_features', wraps=winograd._convolve_features) as convolve,
    ):
        actual = winograd.conv2d(features, weight, None, (1, 1), (1, 1), (1, 1), 1)
    assert convolve.called == uses_winograd
    assert compute_relative_error(actual, F.conv2d(features, weight, padding=1)) < 2e-5
