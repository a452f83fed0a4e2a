"""TimedLoop, with a fake clock that advances only in training steps and validation batches."""

from types import SimpleNamespace

import pytest
from mmengine.hooks import Hook, ParamSchedulerHook

from cornernet_mmdet.engine.loops import timed_loop
from cornernet_mmdet.utils.errors import InputError, SignalExit

from ..runs import build_checkpointing_runner
from .helpers import SignalHook, build_stub_runner

pytestmark = pytest.mark.slow

TIMED_OPTIONS = {
    'train_cfg.type': 'cornernet_mmdet.TimedLoop',
    'train_cfg.minutes': 10,
    'train_cfg.max_iters': 1000,
    'train_cfg.val_interval': None,
    'default_hooks.checkpoint.interval': 1000,
    'val_dataloader.batch_size': 1,
}
TWELVE_VAL_IMAGES = {'val_dataloader.dataset.split': 'train', 'val_dataloader.dataset.indices': 12}


class FakeClockHook(Hook):
    """Replaces the loop's clock, and records each step's learning rate and each validation's batch count."""

    def __init__(self, monkeypatch, get_step_seconds=lambda step: 20, val_batch_seconds=1):
        self.now = 0
        self.get_step_seconds = get_step_seconds
        self.val_batch_seconds = val_batch_seconds
        self.learning_rates = []
        self.val_batch_counts = []
        monkeypatch.setattr(timed_loop, 'time', SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now))

    def before_run(self, runner):
        runner.model.data_preprocessor.register_forward_hook(self.advance_for_val_batch)

    def advance_for_val_batch(self, preprocessor, inputs, outputs):
        if not preprocessor.training:
            self.now += self.val_batch_seconds

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.learning_rates.append(runner.optim_wrapper.get_lr()['lr'][0])
        self.now += self.get_step_seconds(runner.iter)

    def before_val(self, runner):
        self.val_batch_counts.append(0)

    def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.val_batch_counts[-1] += 1


def build_timed_runner(scenes, work_dir, clock, build_runner=build_stub_runner, **overrides):
    runner = build_runner(scenes, work_dir, **TIMED_OPTIONS | overrides)
    runner.register_hook(clock)
    return runner


@pytest.mark.parametrize(
    'get_step_seconds',
    [lambda step: 20, lambda step: 30 if step < 10 else 10, lambda step: 10 if step < 25 else 30],
    ids=['constant', 'faster', 'slower'],
)
def test_run_ends_on_time_with_complete_schedule(get_step_seconds, scenes, tmp_path, monkeypatch):
    clock = FakeClockHook(monkeypatch, get_step_seconds)
    runner = build_timed_runner(scenes, tmp_path, clock)
    runner.train()
    assert clock.now == pytest.approx(600, rel=0.06)
    assert clock.val_batch_counts == [4] * 5
    assert max(clock.learning_rates) > 3.5e-3
    assert clock.learning_rates[-1] < 8e-4
    assert runner.optim_wrapper.get_lr()['lr'][0] < 1e-5
    assert (tmp_path / 'last_checkpoint').read_text().endswith(f'iter_{len(clock.learning_rates)}.pth')


@pytest.mark.parametrize('val_batch_seconds', [5, 25])
def test_slow_validation_runs_once_within_time(val_batch_seconds, scenes, tmp_path, monkeypatch):
    clock = FakeClockHook(monkeypatch, lambda step: 15, val_batch_seconds)
    build_timed_runner(scenes, tmp_path, clock, **TWELVE_VAL_IMAGES).train()
    assert clock.val_batch_counts == [12]
    assert clock.now == pytest.approx(600, rel=0.05)


def test_validation_longer_than_run_is_not_reserved(scenes, tmp_path, monkeypatch):
    clock = FakeClockHook(monkeypatch, lambda step: 30, val_batch_seconds=50)
    build_timed_runner(scenes, tmp_path, clock, **TWELVE_VAL_IMAGES).train()
    assert clock.val_batch_counts == [12]
    assert clock.now - 12 * 50 == pytest.approx(600, rel=0.06)


def test_explicit_val_interval_is_used(scenes, tmp_path, monkeypatch):
    clock = FakeClockHook(monkeypatch, lambda step: 50)
    build_timed_runner(scenes, tmp_path, clock, **{'train_cfg.val_interval': 8}).train()
    assert 8 < len(clock.learning_rates) < 16
    assert clock.val_batch_counts == [4, 4]


def test_resumed_run_uses_remaining_time(scenes, tmp_path, monkeypatch):
    clock = FakeClockHook(monkeypatch)

    def build_runner():
        options = {
            'train_cfg.replay': dict(repeats=5, megapixels=2),
            'val_dataloader.dataset.indices': 1,
            'default_hooks.checkpoint.save_best': None,
        }
        return build_timed_runner(
            scenes, tmp_path, clock, build_checkpointing_runner, name='cornernet_dino', resume=True, **options
        )

    stopped_runner = build_runner()
    stopped_runner.register_hook(SignalHook(20))
    with pytest.raises(SignalExit):
        stopped_runner.train()
    clock.now += 5000
    resumed_runner = build_runner()
    resumed_runner.train()
    assert clock.now - 5000 == pytest.approx(600, rel=0.06)
    assert clock.learning_rates[3:] == sorted(clock.learning_rates[3:], reverse=True)
    assert 30 <= resumed_runner.train_loop.replay.window_size == stopped_runner.train_loop.replay.window_size < 40

    step_count = len(clock.learning_rates)
    build_runner().train()
    assert len(clock.learning_rates) == step_count


def test_gradient_accumulation_continues_past_max_iters(scenes, tmp_path, monkeypatch):
    clock = FakeClockHook(monkeypatch, lambda step: 50)
    options = {'optim_wrapper.accumulative_counts': 2, 'train_cfg.max_iters': 4}
    runner = build_timed_runner(scenes, tmp_path, clock, **options)
    runner.train()
    update_counts = {state['step'].item() for state in runner.optim_wrapper.optimizer.state.values() if 'step' in state}
    assert update_counts == {len(clock.learning_rates) // 2}
    assert len(clock.learning_rates) >= 10


def test_run_without_time_takes_minimum_steps(scenes, tmp_path, monkeypatch):
    clock = FakeClockHook(monkeypatch)
    build_timed_runner(scenes, tmp_path, clock, **{'train_cfg.minutes': 0.01}).train()
    assert len(clock.learning_rates) == 10
    assert len(clock.val_batch_counts) == 1


def test_mmengine_scheduler_hook_is_rejected(scenes, tmp_path):
    runner = build_stub_runner(scenes, tmp_path, **TIMED_OPTIONS)
    runner.register_hook(ParamSchedulerHook())
    with pytest.raises(InputError, match='TimedSchedulerHook'):
        runner.train()
