"""The losses of a whole model, with every grouping."""

import pytest
import torch

from ..helpers import GROUPINGS, build_small_model, compute_losses, compute_relative_error, make_random_batch

pytestmark = pytest.mark.parametrize('grouping', GROUPINGS)


@pytest.mark.parametrize('stacks', [1, 2])
def test_loss_is_finite_and_reaches_every_parameter(grouping, stacks):
    model = build_small_model(grouping, stacks)
    for box_counts in [(0,), (0, 0), (0, 3), (1,), (1000, 2)]:
        model.zero_grad()
        loss = sum(compute_losses(model, make_random_batch(box_counts, size=(32, 32))).values())
        loss.backward()
        assert loss.isfinite(), box_counts
        for name, weight in model.named_parameters():
            assert weight.grad is not None, (box_counts, name)
            assert weight.grad.isfinite().all(), (box_counts, name)


def test_loss_reads_no_values_on_the_host(grouping):
    """Meta tensors hold no values, so any copy to the host or data-dependent shape raises."""
    model = build_small_model(grouping).to('meta')
    losses = model.loss(torch.empty(2, 3, 64, 64, device='meta'), make_random_batch()['data_samples'])
    for loss in losses.values():
        assert loss.is_meta
        assert loss.shape == ()


def test_bf16_loss_is_float32_and_close_to_float32_loss(grouping):
    model = build_small_model(grouping)
    batch = make_random_batch()
    model.prepare_for_training()
    totals = []
    for use_bf16 in (False, True):
        torch.manual_seed(0)
        with torch.autocast('cpu', torch.bfloat16, enabled=use_bf16):
            totals.append(sum(compute_losses(model, batch).values()))
    expected, actual = totals
    assert actual.dtype == torch.float32
    assert 0 < compute_relative_error(actual, expected) < 0.03
