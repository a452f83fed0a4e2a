"""Checkpoint rotation under kills, a full disk and corrupt files."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from mmengine.fileio import LocalBackend
from mmengine.hooks import Hook

from cornernet_mmdet.checkpoints.checkpoint_io import read_checkpoint
from cornernet_mmdet.engine.hooks import runtime_info_hook
from cornernet_mmdet.engine.hooks.checkpoint_hook import find_latest_checkpoint
from cornernet_mmdet.utils.errors import InputError

from ..runs import build_checkpointing_runner
from .helpers import assert_same_weights, build_stub_runner, cpu_only, list_checkpoint_names, read_checkpoint_step

pytestmark = pytest.mark.slow


class RisingScoreHook(Hook):
    """Makes the AP rise until step 6, so that the best checkpoint is replaced once."""

    priority = 'HIGHEST'

    def after_val_epoch(self, runner, metrics=None):
        metrics['coco/bbox_mAP'] = min(runner.iter, 6) / 10


def train_with_rising_score(scenes, work_dir, **overrides):
    runner = build_stub_runner(scenes, work_dir, by_epoch=True, **overrides)
    runner.register_hook(RisingScoreHook())
    runner.train()


class KillSimulator:
    """An audit hook that copies ``work_dir`` before each file operation in it, as a kill would leave it."""

    def __init__(self, work_dir):
        self.work_dir = work_dir
        self.snapshots = []
        self.is_enabled = True

    def __call__(self, event, arguments):
        if not self.is_enabled:
            return
        is_write = event == 'open' and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ('os.rename', 'os.remove')) and Path(str(arguments[0])).parent == self.work_dir:
            self.is_enabled = False
            snapshot = self.work_dir.with_name(f'snapshot_{len(self.snapshots)}')
            shutil.copytree(self.work_dir, snapshot, ignore=shutil.ignore_patterns('2*'))  # without the logs
            if is_write:
                (snapshot / Path(arguments[0]).name).write_bytes(b'')
            self.snapshots.append(snapshot)
            self.is_enabled = True


@cpu_only
def test_run_resumes_after_kill_at_any_file_operation(scenes, tmp_path):
    work_dir = tmp_path / 'run'
    simulator = KillSimulator(work_dir)
    sys.addaudithook(simulator)
    try:
        train_with_rising_score(scenes, work_dir)
    finally:
        simulator.is_enabled = False  # an audit hook cannot be removed
    assert list_checkpoint_names(work_dir) == ['best_coco_bbox_mAP_epoch_2.pth', 'epoch_3.pth']
    assert len(simulator.snapshots) > 20

    distinct_snapshots = {}
    previous_step = 0
    had_best = False
    for snapshot in simulator.snapshots:
        step = 0
        if latest := find_latest_checkpoint(snapshot):
            assert Path(latest).parent == snapshot
            step = read_checkpoint(latest)['meta']['iter']
        best_checkpoints = [read_checkpoint(file) for file in snapshot.glob('best_*')]
        assert step >= previous_step
        assert best_checkpoints or not had_best
        previous_step = step
        had_best = bool(best_checkpoints)
        complete_names = [name for name in list_checkpoint_names(snapshot) if not name.startswith('.')]
        distinct_snapshots[step, *complete_names] = snapshot

    for snapshot in distinct_snapshots.values():
        train_with_rising_score(scenes, snapshot, resume=True)
        assert list_checkpoint_names(snapshot) == list_checkpoint_names(work_dir)
        has_saved_again = Path((snapshot / 'last_checkpoint').read_text()).parent == snapshot
        if has_saved_again and snapshot is not simulator.snapshots[-1]:
            assert_same_weights(work_dir, snapshot)


def test_full_disk_keeps_previous_checkpoint(scenes, tmp_path, monkeypatch):
    def write_until_disk_is_full(backend, content, path):
        if (tmp_path / 'iter_3.pth').exists():
            Path(path).write_bytes(content[:999])
            raise OSError(errno.ENOSPC, 'No space left on device')
        Path(path).write_bytes(content)

    monkeypatch.setattr(LocalBackend, 'put', write_until_disk_is_full)
    with pytest.raises(OSError, match=r'iter_6\.pth could not be written: No space'):
        build_stub_runner(scenes, tmp_path, **{'default_hooks.checkpoint.save_best': None}).train()
    assert list_checkpoint_names(tmp_path) == ['iter_3.pth']
    assert read_checkpoint_step(find_latest_checkpoint(tmp_path)) == 3


def test_resume_skips_corrupt_checkpoint(scenes, tmp_path):
    build_stub_runner(scenes, tmp_path, **{'default_hooks.checkpoint.max_keep_ckpts': 2}).train()
    os.truncate(tmp_path / 'iter_9.pth', (tmp_path / 'iter_9.pth').stat().st_size // 2)
    messages = []
    assert find_latest_checkpoint(tmp_path, messages.append) == str(tmp_path / 'iter_6.pth')
    assert 'iter_9' in messages[0]
    (tmp_path / 'last_checkpoint').write_text('')
    assert find_latest_checkpoint(tmp_path) == str(tmp_path / 'iter_6.pth')
    (tmp_path / 'iter_6.pth').unlink()
    with pytest.raises(InputError, match='no other checkpoint'):
        find_latest_checkpoint(tmp_path)


def test_checkpoint_log_history_is_bounded(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime_info_hook, '_HISTORY_LENGTH', 4)
    build_stub_runner(scenes, tmp_path, **{'log_processor.window_size': 2}).train()
    histories = torch.load(tmp_path / 'iter_9.pth')['message_hub']['log_scalars']
    assert max(len(history.data[0]) for history in histories.values()) == 4


@pytest.mark.slow
def test_checkpoint_before_learning_rate_drop_is_kept(scenes, tmp_path):
    overrides = {
        'param_scheduler': [dict(type='MultiStepLR', milestones=[1], gamma=0.1)],
        'default_hooks.checkpoint.max_keep_ckpts': 1,
    }
    build_checkpointing_runner(scenes, tmp_path, by_epoch=True, **overrides).train()
    assert sorted(path.name for path in tmp_path.glob('epoch_*.pth')) == ['epoch_1.pth', 'epoch_3.pth']
