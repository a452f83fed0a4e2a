"""Reproducibility, stopping on a signal, and exact resumption."""

import os
import shutil
import signal

import pytest
import torch

from cornernet_mmdet.engine.hooks import stop_hook
from cornernet_mmdet.engine.hooks.checkpoint_hook import find_latest_checkpoint
from cornernet_mmdet.utils.errors import InputError, SignalExit

from ..processes import BIN_DIRECTORY, read_logged_records
from ..runs import build_checkpointing_runner, invoke_cli, start_process
from .helpers import (
    SignalHook,
    assert_same_weights,
    build_stub_runner,
    cpu_only,
    list_checkpoint_names,
    read_checkpoint_step,
)

pytestmark = pytest.mark.slow


@cpu_only
def test_weights_depend_on_seed_but_not_on_worker_count(scenes, tmp_path):
    variants = dict(baseline={}, workers={'train_dataloader.num_workers': 2}, seed={'randomness.seed': 6})
    for name, overrides in variants.items():
        build_stub_runner(scenes, tmp_path / name, by_epoch=True, **overrides).train()
    assert_same_weights(tmp_path / 'baseline', tmp_path / 'workers')
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / 'baseline', tmp_path / 'seed')


@cpu_only
@pytest.mark.parametrize('by_epoch', [False, True])
def test_interrupted_run_ends_with_same_weights(by_epoch, scenes, tmp_path):
    # Each update accumulates two batches, so some stops fall inside one. Only every second validation has a checkpoint.
    options = {
        'optim_wrapper.accumulative_counts': 2,
        'default_hooks.checkpoint.interval': 2 if by_epoch else 6,
        'val_dataloader.batch_size': 1,
        'val_dataloader.dataset.indices': 2,
    }
    expected_dir = tmp_path / 'uninterrupted'
    work_dir = tmp_path / 'interrupted'
    build_checkpointing_runner(scenes, expected_dir, by_epoch, **options).train()
    original_handler = signal.getsignal(signal.SIGTERM)
    for hook in (SignalHook(1), SignalHook(3, in_validation=True), SignalHook(5, signal.SIGINT), SignalHook(6)):
        runner = build_checkpointing_runner(scenes, work_dir, by_epoch, resume=True, **options)
        runner.register_hook(hook)
        with pytest.raises(SignalExit) as exit_info:
            runner.train()
        assert exit_info.value.code == 128 + hook.signal_number
        assert signal.getsignal(signal.SIGTERM) == original_handler
        assert read_checkpoint_step(find_latest_checkpoint(work_dir)) == hook.step
        options['randomness.seed'] = None  # the checkpoint stores the seed
    build_checkpointing_runner(scenes, work_dir, by_epoch, resume=True, **options).train()
    assert_same_weights(expected_dir, work_dir)
    assert list_checkpoint_names(work_dir) == list_checkpoint_names(expected_dir)
    assert len(list_checkpoint_names(work_dir)) == 2
    assert sum('coco/bbox_mAP' in record for record in read_logged_records(work_dir)) == 3


@pytest.mark.parametrize(
    'signal_names, is_delayed, expected_exception, expected_step',
    [
        ('SIGINT SIGINT', False, SignalExit, 4),
        ('SIGINT SIGINT', True, KeyboardInterrupt, 3),
        ('SIGINT SIGTERM', True, KeyboardInterrupt, 3),
        ('SIGTERM SIGTERM', True, SignalExit, 4),
    ],
)
def test_only_delayed_second_ctrl_c_exits_without_saving(
    signal_names, is_delayed, expected_exception, expected_step, scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr(stop_hook, '_DUPLICATE_SIGNAL_SECONDS', -1 if is_delayed else 60)
    runner = build_stub_runner(scenes, tmp_path)
    runner.register_custom_hooks([SignalHook(4, signal.Signals[name]) for name in signal_names.split()])
    with pytest.raises(expected_exception):
        runner.train()
    assert read_checkpoint_step(find_latest_checkpoint(tmp_path)) == expected_step


@pytest.fixture
def single_thread():
    """Match the thread count of a subprocess, on which the exact weights depend."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def test_command_resumes_moved_run_after_ctrl_c(scenes, tmp_path, single_thread):
    out = tmp_path / 'run'
    arguments = ['train', scenes, '--out', out, '--model', 'tiny', '--epochs', 4, '--batch-size', 2]
    arguments += ['--seed', 0, '--size', 64]
    job = start_process(BIN_DIRECTORY / 'cornernet', *arguments, until='Step 2 of')
    os.killpg(job.pid, signal.SIGINT)
    output = job.communicate(timeout=120)[0]
    assert job.returncode == 128 + signal.SIGINT
    assert '--resume' in output
    assert 'Traceback' not in output
    with pytest.raises(InputError, match='Add --resume'):
        invoke_cli(*arguments)
    with pytest.raises(InputError, match='with --epochs 4'):
        invoke_cli(*arguments, '--resume', '--epochs', 5)
    with pytest.raises(InputError, match='with --seed 0'):
        invoke_cli(*arguments, '--resume', '--seed', 1)

    stopped_step = read_checkpoint_step(find_latest_checkpoint(out))
    moved_out = out.rename(tmp_path / 'moved')
    moved_data = shutil.copytree(scenes, tmp_path / 'data')
    assert f'after step {stopped_step}' in invoke_cli('train', moved_data, '--out', moved_out, '--resume').stderr
    assert list_checkpoint_names(moved_out) == ['best.pth', 'iter_18.pth', 'iter_24.pth']
    if not torch.cuda.is_available():
        invoke_cli(*arguments)
        assert_same_weights(out, moved_out)

    best_weights = torch.load(moved_out / 'best.pth')['state_dict']
    assert invoke_cli('train', moved_data, '--out', moved_out, '--resume').exit_code == 0  # the run is finished
    torch.testing.assert_close(torch.load(moved_out / 'best.pth')['state_dict'], best_weights, rtol=0, atol=0)


def test_resume_rejects_directory_without_run(scenes, tmp_path):
    (tmp_path / 'config.py').write_text('user_value = 1\n')
    with pytest.raises(InputError, match='no run'):
        invoke_cli('train', scenes, '--out', tmp_path, '--resume')
    assert (tmp_path / 'config.py').read_text() == 'user_value = 1\n'
