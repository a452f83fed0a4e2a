"""The CUDA graphs, checked against plain PyTorch."""

import copy
from types import SimpleNamespace

import pytest
import torch

from cornernet_mmdet.engine.loops.seeding import seed_step
from cornernet_mmdet.models.fast import inference, training
from cornernet_mmdet.models.network import Network
from cornernet_mmdet.models.utils.data_samples import pad_ground_truth
from cornernet_mmdet.ops import streams

from ..helpers import (
    GROUPINGS,
    build_small_model,
    build_test_optim_wrapper,
    calibrate_batch_norms,
    compute_losses,
    compute_match_ratio,
    compute_relative_error,
    make_random_batch,
    needs_gpu,
    predict_instances,
)

pytestmark = needs_gpu


@pytest.fixture(autouse=True)
def _disable_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, 'allow_tf32', False)


@pytest.fixture
def captures(monkeypatch):
    """The number of box slots of each training capture."""
    slot_counts, original = [], training._CapturedStep

    def record_capture(network, images, ground_truth, slots, autocast_dtype):
        slot_counts.append(slots)
        return original(network, images, ground_truth, slots, autocast_dtype)

    monkeypatch.setattr(training, '_CapturedStep', record_capture)
    return slot_counts


def build_fast_and_plain_models(*args, **overrides):
    fast, plain = (build_small_model(*args, fast=is_fast, **overrides).cuda() for is_fast in (True, False))
    plain.load_state_dict(fast.state_dict())
    fast.prepare_for_training()
    return fast, plain


def list_gradients(model):
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize('with_cp', [False, True])
@pytest.mark.parametrize('grouping', GROUPINGS)
def test_first_step_matches_plain_step(grouping, with_cp, captures):
    fast, plain = build_fast_and_plain_models(grouping, 2, **{'backbone.with_cp': with_cp})
    batch, results = make_random_batch(), []
    for model in (fast, plain):
        torch.manual_seed(1)
        results.append(compute_losses(model, batch))
        sum(results[-1].values()).backward()
    assert captures == [64]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert compute_relative_error(list_gradients(fast), list_gradients(plain)) < 1e-2
    # Warm-up and capture have changed neither the weights nor the running statistics.
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize('accumulate', [1, 2])
def test_run_with_recaptures_matches_plain_run(accumulate, captures):
    fast, plain = build_fast_and_plain_models()
    initial_weights = [weight.detach().clone() for weight in plain.parameters()]
    box_counts = [(3, 5), (0, 0), (70, 1), (2, 100), (4,), (1, 1), (2, 2), (3, 3), (9, 0), (5, 5)]
    batches = [make_random_batch(count) for count in box_counts]
    for model in (fast, plain):
        wrapper = build_test_optim_wrapper(
            model, 35, optimizer=dict(type='SGD', lr=1e-3), accumulative_counts=accumulate
        )
        for step, batch in enumerate(batches):
            wrapper.optimizer.param_groups[0]['lr'] = 1e-5 * (step + 1)
            model.train().train_step(batch, wrapper)
            if step == 8:
                predict_instances(model.eval(), batch)
    assert captures == [64, 128, 128, 128]  # at the start, for more boxes, after the short batch, after validation
    updates = [
        [weight - initial for weight, initial in zip(model.parameters(), initial_weights, strict=True)]
        for model in (fast, plain)
    ]
    assert compute_relative_error(*updates) < 0.05
    assert compute_relative_error(list(fast.buffers()), list(plain.buffers())) < 1e-3


def test_two_forward_passes_share_one_backward_pass():
    fast, plain = build_fast_and_plain_models()
    batches = make_random_batch(), make_random_batch()
    for model in (fast, plain):
        sum(sum(compute_losses(model, batch).values()) for batch in batches).backward()
    assert compute_relative_error(list_gradients(fast), list_gradients(plain)) < 1e-2


@pytest.mark.parametrize('dtype', ['bfloat16', 'float16'])
@pytest.mark.parametrize('grouping', GROUPINGS)
def test_half_precision_trains_without_synchronization(grouping, dtype, captures):
    model, batch = build_small_model(grouping).cuda(), make_random_batch()
    batch['inputs'] = [image.pin_memory() for image in batch['inputs']]
    wrapper = build_test_optim_wrapper(model, 35, optimizer=dict(type='AdamW', lr=3e-3), dtype=dtype)
    losses = [model.train_step(batch, wrapper)['loss'].detach()]
    torch.cuda.set_sync_debug_mode('error')
    try:
        losses += [model.train_step(batch, wrapper)['loss'].detach() for _ in range(60)]
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert len(captures) == 1
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize('grouping', GROUPINGS)
def test_plain_loss_needs_no_synchronization(grouping):
    network = Network(build_small_model(grouping, fast=False).cuda())
    images = torch.randn(2, 3, 64, 64, device='cuda')
    ground_truth = pad_ground_truth(make_random_batch()['data_samples'], 3, images.device)
    network.loss(images, ground_truth)
    torch.cuda.set_sync_debug_mode('error')
    try:
        total = sum(network.loss(images, ground_truth).values())
        total.backward()
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert total.isfinite()


@pytest.mark.parametrize('flip', [False, True])
@pytest.mark.parametrize('grouping', GROUPINGS)
def test_replayed_predictions_match_plain_predictions(grouping, flip):
    fast, plain = build_fast_and_plain_models(
        grouping, test_cfg=dict(flip=flip, distance_threshold=100, nms=None, score_thr=0)
    )
    batches = [make_random_batch(size=size) for size in [(64, 64), (96, 64), (64, 64), (96, 64), (64, 64), (96, 64)]]
    plain.load_state_dict(calibrate_batch_norms(fast, batches[0]).state_dict())
    # All results are compared at the end, to show that later replays do not overwrite earlier outputs.
    results = [predict_instances(fast, batch) for batch in batches]
    assert len(fast._fast_inference.folded.cache.graphs) == 2
    for batch, batch_results in zip(batches, results, strict=True):
        for expected, actual in zip(predict_instances(plain.eval(), batch), batch_results, strict=True):
            assert compute_match_ratio(expected, actual, pixels=0.5, score=0.02) > 0.7


def test_graphs_track_weight_changes_and_are_bounded(monkeypatch):
    monkeypatch.setattr(inference, 'MAX_GRAPHS', 2)
    model, batch = build_small_model().cuda(), make_random_batch()
    calibrate_batch_norms(model, batch)
    with torch.inference_mode():
        before = [predict_instances(model, batch) for _ in range(3)][-1]
    assert compute_match_ratio(before[0], predict_instances(model, batch)[0]) == 1
    model.bbox_head.stacks[0].top_left.pooling.out.bn.bias.data += 1
    after = predict_instances(model, batch)
    assert compute_match_ratio(before[0], after[0]) < 0.5
    assert compute_match_ratio(predict_instances(copy.deepcopy(model), batch)[0], after[0]) == 1
    for side in (96, 128, 160, 96, 160, 160):
        predict_instances(model, make_random_batch(size=(side, 64)))
    assert len(model._fast_inference.folded.cache.graphs) == 2


def test_capture_disables_garbage_collection():
    class GraphOwner:
        def __init__(self):
            self.cycle, self.graph = self, torch.cuda.CUDAGraph()
            with streams.capture_graph(self.graph, values.device):
                self.output = values + 1

    values, graph = torch.ones(9, device='cuda'), torch.cuda.CUDAGraph()
    holder = GraphOwner()
    with streams.capture_graph(graph, values.device):
        del holder
        garbage = [[] for _ in range(10**6)]  # enough to start a full collection
        doubled = 2 * values
    graph.replay()
    assert garbage
    assert doubled.sum() == 18


def test_graph_samples_different_boxes_per_rank_and_step():
    model, batch = build_fast_and_plain_models('SharedVerifierGrouping')[0], make_random_batch()

    def compute_verify_loss(rank, step):
        seed_step(SimpleNamespace(seed=0, rank=rank), step)
        (loss := compute_losses(model, batch)['verify_loss']).backward()
        return loss.item()

    first, other_rank, next_step, again = (
        compute_verify_loss(rank, step) for rank, step in [(0, 0), (1, 0), (0, 1), (0, 0)]
    )
    assert abs(first - again) < 0.01 * min(abs(first - other_rank), abs(first - next_step))


def test_overflow_in_graph_falls_back_to_float32():
    fast, plain = build_fast_and_plain_models('VerifierGrouping')
    batch = make_random_batch()
    plain.load_state_dict(calibrate_batch_norms(fast, batch).state_dict())
    for _ in range(3):
        predict_instances(fast, batch)
    overflowing_batch = batch | dict(inputs=[1e7 * image.float() for image in batch['inputs']])
    actual = predict_instances(fast, overflowing_batch)[0]
    assert not fast._fast_inference.folded.is_usable
    assert len(actual) == len(predict_instances(plain.eval(), overflowing_batch)[0])
