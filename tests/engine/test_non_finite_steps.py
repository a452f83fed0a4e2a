"""Runs in which a loss or a gradient is not finite."""

import pytest
import torch
from mmdet.registry import RUNNERS
from mmengine.hooks import Hook

from ..processes import read_logged_records
from ..runs import build_checkpointing_runner, make_small_config
from .helpers import build_stub_runner, list_checkpoint_names

pytestmark = pytest.mark.slow


class NanInputHook(Hook):
    """Replaces the images of the given 1-based steps by NaN."""

    def __init__(self, steps):
        self.steps = steps

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter + 1 in self.steps:
            data_batch['inputs'] = [image * torch.nan for image in data_batch['inputs']]


def make_run_options(step_count):
    """Return overrides that log every fourth step, keep all checkpoints, and validate only at the end."""
    return {
        'train_cfg.max_iters': step_count,
        'train_cfg.val_interval': step_count,
        'default_hooks.logger.interval': 4,
        'default_hooks.checkpoint.max_keep_ckpts': -1,
        'default_hooks.checkpoint.save_best': None,
    }


def assert_finite_checkpoint(path):
    assert all(tensor.isfinite().all() for tensor in torch.load(path)['state_dict'].values())


def test_non_finite_step_affects_neither_checkpoint_nor_logged_mean(scenes, tmp_path):
    runner = build_checkpointing_runner(scenes, tmp_path, **make_run_options(8))
    runner.register_hook(NanInputHook({3}))
    runner.train()
    assert_finite_checkpoint(tmp_path / 'iter_3.pth')
    losses = runner.message_hub.get_scalar('train/loss').data[0]
    assert len(losses) == 7
    assert read_logged_records(tmp_path)[-2]['loss'] == pytest.approx(losses.mean())


def test_consecutive_non_finite_steps_stop_run(scenes, tmp_path):
    runner = build_stub_runner(scenes, tmp_path, **make_run_options(40))
    runner.register_hook(NanInputHook(range(2, 41)))
    with pytest.raises(FloatingPointError, match=r'Step 21 has a non-finite loss\. Its images: .*train/0000\d\.jpg'):
        runner.train()


class OverflowHook(Hook):
    """Makes the gradient of the first step overflow, by starting with a loss scale that is far too high."""

    def before_train(self, runner):
        param = next(runner.model.parameters())
        runner.optim_wrapper.loss_scaler = torch.amp.GradScaler(param.device.type, 2.0**120, backoff_factor=2.0**-110)
        param.register_hook(lambda grad: grad * 2**30)


def test_loss_scale_overflow_is_not_attributed_to_images(scenes, tmp_path):
    runner = build_stub_runner(scenes, tmp_path, **make_run_options(4))
    runner.register_hook(OverflowHook())
    runner.train()
    assert runner.optim_wrapper.loss_scaler.get_scale() == 2**10
    assert 'Its images' not in next(tmp_path.glob('*/*.log')).read_text()
    assert len(runner.message_hub.get_scalar('train/loss').data[0]) == 4


def build_swap_runner_with_nan_inputs(scenes, work_dir, **optim_wrapper):
    cfg = make_small_config('swap/centernet_r18', scenes, work_dir)
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', by_epoch=False)
    cfg.optim_wrapper.update(optim_wrapper)
    runner = RUNNERS.build(cfg)
    runner.register_hook(NanInputHook({1, 2}))
    return runner


def test_swap_config_skips_non_finite_steps(scenes, tmp_path):
    build_swap_runner_with_nan_inputs(scenes, tmp_path).train()
    assert_finite_checkpoint(tmp_path / 'iter_2.pth')


def test_non_finite_weights_are_not_saved(scenes, tmp_path):
    runner = build_swap_runner_with_nan_inputs(scenes, tmp_path, type='OptimWrapper')
    with pytest.raises(FloatingPointError, match=r'iter_2\.pth is not written'):
        runner.train()
    assert list_checkpoint_names(tmp_path) == []
