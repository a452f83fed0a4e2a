"""The Muon optimizer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.engine import Muon
from cornernet_mmdet.engine.optimizers.muon import orthogonalize_matrices

from ..helpers import build_test_optim_wrapper, compute_relative_error


@given(st.integers(1, 40), st.integers(1, 40), st.integers(-6, 6), st.booleans())
def test_orthogonalization_keeps_singular_vectors_and_equalizes_values(row_count, column_count, exponent, use_bf16):
    rank = min(row_count, column_count)
    left, right = (torch.linalg.qr(torch.randn(2, side, rank)).Q for side in (row_count, column_count))
    matrices = left * torch.logspace(exponent, exponent - 1.5, rank) @ right.mT
    projected = left.mT @ orthogonalize_matrices(matrices, use_bf16).float() @ right
    singular_values = projected.diagonal(dim1=1, dim2=2)
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25
    assert (projected - singular_values.diag_embed()).abs().max() < (0.25 if use_bf16 else 1e-2)


@pytest.mark.skipif(not hasattr(torch.optim, 'Muon'), reason='this torch has no Muon')
@pytest.mark.parametrize('memory_format', [torch.contiguous_format, torch.channels_last])
def test_updates_match_torch_muon_and_adamw(memory_format):
    shapes = [(16, 4, 3, 3), (16, 4, 3, 3), (48, 20), (4, 32), (16,), (32, 32)]
    initial_values = [torch.randn(shape) for shape in shapes]
    params = [torch.nn.Parameter(value.to(memory_format=memory_format, copy=True)) for value in initial_values[:2]]
    params += [torch.nn.Parameter(value.clone()) for value in initial_values[2:]]
    reference_params = [torch.nn.Parameter(value.reshape(len(value), -1).clone()) for value in initial_values]
    adamw_groups = [
        dict(params=[reference_params[3], reference_params[5]]),
        dict(params=[reference_params[4]], weight_decay=0),
    ]
    optimizers = [
        Muon([dict(params=params[:5]), dict(params=params[5:], muon=False)], lr=0.01),
        torch.optim.Muon(
            reference_params[:3], lr=0.01, weight_decay=0.05, momentum=0.9, adjust_lr_fn='match_rms_adamw'
        ),
        torch.optim.AdamW(adamw_groups, lr=0.01, weight_decay=0.05, betas=(0.9, 0.99)),
    ]
    for _ in range(3):
        for param, reference in zip(params, reference_params, strict=True):
            param.grad = torch.randn_like(param)
            reference.grad = param.grad.reshape(reference.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    errors = [
        compute_relative_error(param - initial, reference.view(initial.shape) - initial)
        for param, reference, initial in zip(params, reference_params, initial_values, strict=True)
    ]
    assert max(errors[:3]) < 0.05  # torch orthogonalizes in bf16
    assert max(errors[3:]) < 1e-4


def test_zero_gradient_changes_nothing_and_large_gradient_is_clipped():
    model = torch.nn.Linear(16, 16, bias=False)
    wrapper = build_test_optim_wrapper(model, optimizer=dict(type='cornernet_mmdet.Muon', lr=4e-3, weight_decay=0))
    initial_weight = model.weight.detach().clone()
    wrapper.update_params(0 * model.weight.sum())
    assert torch.equal(model.weight, initial_weight)
    wrapper.update_params(1e6 * model.weight.sum())
    assert wrapper.optimizer.state[model.weight]['momentum_buffer'].norm().item() == pytest.approx(0.05, rel=1e-3)


def test_found_inf_leaves_weights_and_state_unchanged_and_grad_scale_divides():
    def run_steps(steps):
        params = [torch.nn.Parameter(torch.linspace(-1, 1, 400).view(shape)) for shape in ((20, 20), (400,))]
        optimizer = Muon(params)
        for seed, factor, found_inf in steps:
            for param in params:
                param.grad = factor * torch.randn(param.shape, generator=torch.Generator().manual_seed(seed))
            optimizer.grad_scale = torch.tensor(float(factor))
            optimizer.found_inf = torch.tensor(float(found_inf))
            optimizer.step()
        return params, optimizer.state_dict()['state']

    expected = run_steps([(0, 1, False), (1, 1, False)])
    torch.testing.assert_close(run_steps([(0, 4, False), (5, torch.nan, True), (1, 1, False)]), expected)
