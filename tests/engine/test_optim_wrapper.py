"""GuardedOptimWrapper, its constructor, and the weight average."""

import copy

import pytest
import torch
from mmengine.optim import build_optim_wrapper

from cornernet_mmdet import compat
from cornernet_mmdet.models import WeightAverage

from ..helpers import DEVICE, build_small_model, build_test_optim_wrapper, compute_relative_error, make_random_batch

MUON = dict(type='cornernet_mmdet.Muon', lr=4e-3)


def test_fused_clipping_matches_unfused():
    fused_model = torch.nn.Linear(4, 4).to(DEVICE)
    unfused_model = copy.deepcopy(fused_model)
    unfused_model.fast = False
    models = [fused_model, unfused_model]
    wrappers = [build_test_optim_wrapper(model) for model in models]
    for scale in (100, 0.01, 5):
        inputs = torch.randn(3, 4, device=DEVICE)
        for model, wrapper in zip(models, wrappers, strict=True):
            wrapper.update_params(scale * model(inputs).square().mean())
    assert [bool(wrapper.defaults['fused']) for wrapper in wrappers] == [True, False]
    torch.testing.assert_close(fused_model.state_dict(), unfused_model.state_dict())


@pytest.mark.parametrize(
    'fast, options', [(True, {}), (False, {}), (True, dict(optimizer=MUON))], ids=['fused', 'unfused', 'muon']
)
@pytest.mark.parametrize(
    'corrupt_loss', [lambda loss: loss + torch.inf, lambda loss: (0 * loss).sqrt()], ids=['loss', 'gradient']
)
def test_non_finite_step_changes_no_state(fast, options, corrupt_loss):
    model = torch.nn.Linear(16, 16).to(DEVICE)
    model.fast = fast
    inputs = torch.randn(3, 16, device=DEVICE)
    wrapper = build_test_optim_wrapper(model, **copy.deepcopy(options))
    wrapper.update_params(model(inputs).sum())
    expected = copy.deepcopy((model.state_dict(), wrapper.optimizer.state_dict()['state']))
    wrapper.update_params(corrupt_loss(model(inputs).square().sum()))
    torch.testing.assert_close((model.state_dict(), wrapper.optimizer.state_dict()['state']), expected, rtol=0, atol=0)


@pytest.mark.parametrize('saved_fast', [True, False])
def test_state_loads_after_fast_is_toggled(saved_fast):
    batch = make_random_batch()
    saved_model = build_small_model(fast=saved_fast)
    resumed_model = build_small_model(fast=not saved_fast)
    saved_wrapper = build_test_optim_wrapper(saved_model)
    resumed_wrapper = build_test_optim_wrapper(resumed_model)
    saved_model.train_step(batch, saved_wrapper)
    saved_weights = copy.deepcopy(saved_model.state_dict())
    resumed_model.load_state_dict(saved_weights)
    resumed_wrapper.load_state_dict(copy.deepcopy(saved_wrapper.state_dict()))
    updates = []
    for model, wrapper in [(saved_model, saved_wrapper), (resumed_model, resumed_wrapper)]:
        model.train_step(batch, wrapper)
        updates.append([param - saved_weights[name] for name, param in model.named_parameters()])
    assert compute_relative_error(*updates) < 1e-2


@pytest.mark.parametrize(
    'has_bf16, fast, expected_dtype',
    [(True, True, torch.bfloat16), (False, True, torch.float32), (True, False, torch.float32)],
)
def test_cpu_trains_in_bf16_if_supported_and_fast(has_bf16, fast, expected_dtype, monkeypatch):
    monkeypatch.setattr(compat, 'has_bf16', lambda device: has_bf16)
    model = build_small_model('SharedVerifierGrouping', fast=fast)
    model.prepare_for_training()
    output_dtypes = set()
    model.backbone.stem[0].conv.register_forward_hook(lambda layer, inputs, output: output_dtypes.add(output.dtype))
    wrapper = build_optim_wrapper(
        model, dict(optimizer=dict(MUON), constructor='cornernet_mmdet.FastOptimWrapperConstructor')
    )
    batch = make_random_batch()
    losses = [model.train_step(batch, wrapper)['det_loss'] for _ in range(8)]
    assert output_dtypes == {expected_dtype}
    assert losses[-1] < 0.8 * losses[0]
    assert {param.dtype for param in model.parameters()} == {torch.float32}


def test_weight_average_covers_parameters_and_buffers():
    norm = torch.nn.BatchNorm1d(1)
    model = torch.nn.Sequential(norm)
    average = WeightAverage(model, span=4, interval=2)
    expected = 0
    for step in range(12):
        norm.bias.data.fill_(step)
        norm.running_mean.fill_(step)
        average.update_parameters(model)
        if step % 2 == 0:
            expected += max(0.5, 4 / (4 + step)) * (step - expected)
    assert average.module[0].bias.item() == average.module[0].running_mean.item() == pytest.approx(expected)
