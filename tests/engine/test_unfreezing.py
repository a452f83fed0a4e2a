"""The second stage of a long ``dino`` run, in which the transformer trains."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import MODELS
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.engine.loops.replay import ReplaySchedule
from cornernet_mmdet.models import DinoV2
from cornernet_mmdet.models.backbones.dinov2 import estimate_training_memory
from cornernet_mmdet.training.auto_batch import fill_batch_size
from cornernet_mmdet.training.config_builder import build_training_config
from cornernet_mmdet.training.options import TrainOptions
from cornernet_mmdet.training.provenance import load_marked_config
from cornernet_mmdet.utils.errors import SignalExit

from ..helpers import CONFIGS, load_config
from ..runs import NARROW_DINO, build_checkpointing_runner, read_final_weights
from ..training.planning import plan_cpu_run
from .helpers import SignalHook, assert_same_weights, cpu_only, run_ranks
from .test_timed_loop import FakeClockHook, build_timed_runner

TWO_STAGES = {
    'model.backbone.frozen': False,
    'train_cfg.frozen_steps': 4,
    'train_cfg.replay': dict(repeats=3, megapixels=1),
    'val_dataloader.dataset.indices': 1,
    'default_hooks.checkpoint.save_best': None,
    'custom_hooks': [],
}
STEP_LOOP = {'train_cfg.type': 'cornernet_mmdet.StepLoop', 'train_cfg.val_interval': 9}
TRANSFORMER_WEIGHT = 'backbone.encoder.layer.0.mlp.fc1.weight'


class WeightChangeHook(Hook):
    """Records for each step whether it changed the transformer."""

    def __init__(self):
        self.changes = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.weight = runner.model.get_parameter(TRANSFORMER_WEIGHT).clone()

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.changes.append(not self.weight.equal(runner.model.get_parameter(TRANSFORMER_WEIGHT)))


@cpu_only
@pytest.mark.slow
def test_transformer_trains_after_frozen_steps_and_resumes_exactly(scenes, tmp_path):
    def build_runner(directory_name, hook):
        runner = build_checkpointing_runner(
            scenes, tmp_path / directory_name, name='cornernet_dino', resume=True, **TWO_STAGES, **STEP_LOOP
        )
        runner.register_hook(hook)
        return runner

    build_runner('uninterrupted', hook := WeightChangeHook()).train()
    assert hook.changes[:-1] == [False] * 4 + [True] * 4  # the last step has a learning rate of 0
    for step in (3, 6):
        with pytest.raises(SignalExit):
            build_runner('interrupted', SignalHook(step)).train()
    build_runner('interrupted', Hook()).train()
    assert_same_weights(tmp_path / 'uninterrupted', tmp_path / 'interrupted')


@pytest.mark.parametrize('step_seconds, unfreezes', [(35, True), (55, False)])
def test_timed_run_unfreezes_only_if_most_of_the_time_remains(step_seconds, unfreezes, scenes, tmp_path, monkeypatch):
    clock = FakeClockHook(monkeypatch, lambda step: step_seconds)
    options = TWO_STAGES | {'train_cfg.frozen_steps': 5, 'default_hooks.checkpoint': None}
    del options['default_hooks.checkpoint.save_best']
    runner = build_timed_runner(scenes, tmp_path, clock, build_checkpointing_runner, name='cornernet_dino', **options)
    runner.register_hook(hook := WeightChangeHook())
    runner.train()
    assert hook.changes[:8] == [False] * 5 + [unfreezes] * 3


def train_rank(scenes, work_dir):
    distributed = {'launcher': 'pytorch', 'env_cfg.dist_cfg.backend': 'gloo', 'train_cfg.max_iters': 6}
    runner = build_checkpointing_runner(scenes, work_dir, name='cornernet_dino', **TWO_STAGES | STEP_LOOP | distributed)
    initial_weight = runner.model.module.get_parameter(TRANSFORMER_WEIGHT).detach().clone()
    weight = runner.train().module.get_parameter(TRANSFORMER_WEIGHT).detach()
    torch.save((initial_weight, weight), work_dir / f'rank_{runner.rank}.pt')


@pytest.mark.slow
def test_ranks_agree_after_unfreezing(scenes, tmp_path):
    run_ranks(2, train_rank, scenes, tmp_path)
    (initial_weight, weight), (_, other_weight) = (torch.load(tmp_path / f'rank_{rank}.pt') for rank in range(2))
    assert not weight.equal(initial_weight)
    assert weight.equal(other_weight)
    assert weight.cpu().equal(read_final_weights(tmp_path)[0][TRANSFORMER_WEIGHT].cpu())


@given(st.integers(1, 5), st.integers(1, 30), st.integers(1, 100))
def test_every_sample_after_replay_ends_is_a_new_view(repeats, capacity, end_index):
    schedule = ReplaySchedule(repeats, capacity)
    frozen_views = list(itertools.islice(schedule.iterate_views(0, 0), end_index))
    schedule.end_index = end_index
    views = list(itertools.islice(schedule.iterate_views(0, 0), end_index + 10))
    assert views == frozen_views + [max(frozen_views) + 1 + offset for offset in range(10)]


def test_transformer_layers_use_adamw_at_decaying_rates():
    cfg = load_config('cornernet_dino', **{'optim_wrapper.layer_decay': dict(lr_mult=0.01, rate=0.5)})
    cfg.model.backbone.update(NARROW_DINO, frozen=False)
    model = MODELS.build(cfg.model)
    optimizer = build_optim_wrapper(model, cfg.optim_wrapper).optimizer
    groups = {id(param): (group['lr'], group['muon']) for group in optimizer.param_groups for param in group['params']}
    first_layer, last_layer = model.backbone.encoder['layer']
    assert {groups[id(param)] for param in first_layer.parameters()} == {(2e-5, False)}
    assert {groups[id(param)] for param in last_layer.parameters()} == {(4e-5, False)}
    assert {groups[id(param)] for param in model.neck.parameters()} == {(4e-3, True)}


@pytest.mark.parametrize(
    'options, frozen_steps',
    [
        ({}, None),
        (dict(set=['train_cfg.max_iters=1200']), None),
        (dict(set=['train_cfg.max_iters=1300']), 500),
        (dict(minutes=6), 500),
        (dict(set=['train_cfg.frozen_steps=7']), 7),
        (dict(minutes=600, set=['model.backbone.frozen=True']), None),
        (dict(minutes=600, set=['optim_wrapper.constructor=DefaultOptimWrapperConstructor']), None),
    ],
)
def test_planner_unfreezes_in_long_runs(options, frozen_steps, scenes):
    cfg = plan_cpu_run(scenes, 'dino', **options)
    assert (cfg.model.backbone.frozen, cfg.train_cfg.get('frozen_steps')) == (frozen_steps is None, frozen_steps)


def pretend_gpu(monkeypatch, memory_gib):
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 1)
    monkeypatch.setattr(torch.cuda, 'get_device_properties', lambda _: SimpleNamespace(total_memory=memory_gib * 2**30))


def test_planner_unfreezes_on_gpu(scenes, monkeypatch):
    pretend_gpu(monkeypatch, 24)
    cfg = build_training_config(DatasetReader(scenes), TrainOptions('dino'))
    assert (cfg.model.backbone.frozen, cfg.train_cfg.frozen_steps, cfg.train_cfg.max_iters) == (False, 500, 2000)


@pytest.mark.parametrize(
    'memory_gib, image_count, crop_size, token_channels, expected',
    [
        (80, 5000, 256, 384, 32),
        (80, 5000, 512, 384, 16),
        (80, 5000, 512, 768, 8),
        (4, 5000, 512, 384, 8),
        (80, 100, 256, 384, 12),
        (80, 10, 256, 384, 4),
    ],
)
def test_gpu_batch_fits_memory_and_dataset(memory_gib, image_count, crop_size, token_channels, expected, monkeypatch):
    pretend_gpu(monkeypatch, memory_gib)
    cfg = load_marked_config(CONFIGS / 'cornernet_dino.py')
    cfg.train_dataloader.dataset.pipeline[2].size = crop_size
    cfg.model.backbone.token_channels = token_channels
    fill_batch_size(cfg, image_count, 1)
    assert cfg.train_dataloader.batch_size == expected


def test_memory_estimate_covers_saved_activations(monkeypatch):
    monkeypatch.setattr(torch.cpu, '_is_amx_tile_supported', lambda: True)  # selects fused attention, as on a GPU
    arguments = dict(token_channels=128, out_layers=(2, 4), token_stride=20)
    backbone = DinoV2(**arguments, frozen=False)

    def count_saved_bytes(batch_size):
        storages = {}

        def record_storage(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor), torch.autocast('cpu'):
            backbone.compute_tokens(torch.randn(batch_size, 3, 160, 160))
        return sum(storage.nbytes() for storage in storages.values())

    bytes_per_pixel = (count_saved_bytes(2) - count_saved_bytes(1)) / 160**2
    assert 0.85 < bytes_per_pixel / estimate_training_memory(**arguments)[1] <= 1
