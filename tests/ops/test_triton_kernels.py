"""The Triton kernels, checked against PyTorch on a GPU or, without one, in Triton's interpreter."""

import copy
import re
import sys

import pytest
import torch

from cornernet_mmdet.ops import corner_pool, nms, pooling, soft_nms

from ..helpers import DEVICE, ROOT, compute_relative_error, make_random_boxes
from ..processes import run_subprocess
from .test_corner_pool import DIRECTIONS, pool_with_cummax

pytest.importorskip('triton')
DTYPES = [torch.float32, torch.float16]
if DEVICE == 'cuda':  # the interpreter has no bf16 arithmetic
    DTYPES.append(torch.bfloat16)
# Spans several tiles of rows and of channels, each with a partial last tile.
MULTI_TILE_SHAPE = (3, 70, 33, 13) if DEVICE == 'cuda' else (3, 37, 7, 13)


@pytest.fixture(autouse=True)
def _force_triton(monkeypatch):
    for module in (pooling, nms):
        monkeypatch.setattr(module, 'is_triton_available', lambda device: True)


@pytest.mark.parametrize('direction', DIRECTIONS)
@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize('dtype', [*DTYPES, torch.float64])
def test_pooling_kernel_matches_cummax(direction, layout, dtype, monkeypatch):
    if DEVICE == 'cpu':  # the interpreter scans every element of a tile in Python, including the masked ones
        monkeypatch.setattr('cornernet_mmdet.ops.pooling_triton._TILE_SIZE', 32)
    shape = (3, 21, 37, 50) if DEVICE == 'cuda' else (1, 3, 4, 3)
    features = torch.randint(-4, 4, shape, device=DEVICE).to(dtype, memory_format=layout)
    features[0, 0, 1, 1] = torch.nan
    features[0, 1, 2, 1] = -torch.inf
    features.requires_grad_()
    grad = torch.randint(-3, 3, shape, device=DEVICE).to(dtype)
    actual, expected = corner_pool(features, direction), pool_with_cummax(features, direction)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(*(torch.autograd.grad(pooled, features, grad)[0] for pooled in (actual, expected)))
    torch.testing.assert_close(corner_pool(features.detach(), direction), expected, equal_nan=True)


@pytest.mark.parametrize('method', nms.METHODS)
@pytest.mark.parametrize('count, max_out', [(1, None), (37, None), (300, 20)])
def test_nms_kernel_matches_pytorch(method, count, max_out, monkeypatch):
    boxes = torch.stack([make_random_boxes(count), make_random_boxes(count)]).to(DEVICE)
    scores, labels = torch.rand(2, count, device=DEVICE), torch.randint(3, (2, count), device=DEVICE)
    scores[1, ::2] = -1
    actual = soft_nms(boxes, scores, labels, method=method, min_score=0.05, max_out=max_out)
    monkeypatch.setattr(nms, 'is_triton_available', lambda device: False)
    torch.testing.assert_close(actual, soft_nms(boxes, scores, labels, method=method, min_score=0.05, max_out=max_out))


@pytest.mark.parametrize('relu, with_residual', [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize('shape', [(2, 5, 3, 7), MULTI_TILE_SHAPE])
@pytest.mark.parametrize('dtype', DTYPES)
def test_batch_norm_kernels_match_pytorch(relu, with_residual, shape, dtype):
    from cornernet_mmdet.ops.batch_norm_triton import batch_norm_act

    norm = torch.nn.BatchNorm2d(shape[1]).to(DEVICE)
    for weight in norm.parameters():
        torch.nn.init.normal_(weight)
    reference = copy.deepcopy(norm).double()
    x, residual, grad = (torch.randn(shape, device=DEVICE).to(dtype) for _ in range(3))
    x = (x + 20).requires_grad_()
    inputs = [x, residual.requires_grad_()] if with_residual else [x]

    actual = batch_norm_act(x, norm, relu, residual if with_residual else None)
    expected = reference(x.double()) + (residual if with_residual else 0)
    if relu:
        expected = expected.relu()
    pairs = [(actual, expected), *zip(norm.buffers(), reference.buffers(), strict=True)]
    pairs += zip(
        torch.autograd.grad(actual, [*inputs, *norm.parameters()], grad),
        torch.autograd.grad(expected, [*inputs, *reference.parameters()], grad.double()),
        strict=True,
    )
    assert actual.dtype == dtype
    assert max(compute_relative_error(*pair) for pair in pairs) < max(torch.finfo(dtype).eps, 2e-5)


@pytest.mark.slow
def test_every_kernel_compiles_for_turing_ampere_and_hopper(tmp_path):
    command = [sys.executable, '-m', 'tests.ops.compile_kernels', 75, 80, 90]
    output = run_subprocess(*command, cwd=ROOT, TRITON_INTERPRET='0', TRITON_CACHE_DIR=str(tmp_path)).stdout
    source = ''.join(path.read_text() for path in ROOT.glob('cornernet_mmdet/ops/*_triton.py'))
    kernel_names = re.findall(r'@triton.jit\ndef (\w+_kernel)', source)
    assert len(kernel_names) >= 7
    assert set(output.splitlines()) == {f'{name} sm_{arch}' for name in kernel_names for arch in (75, 80, 90)}
