"""Corrupt images, killed ranks, signals to an entire job, and running out of memory."""

import os
import shutil
import signal

import psutil
import pytest
import torch
from mmdet.registry import DATASETS
from mmengine.hooks import Hook

from cornernet_mmdet.engine.hooks.checkpoint_hook import find_latest_checkpoint
from cornernet_mmdet.utils.errors import InputError

from ..helpers import ROOT, load_config
from ..runs import TINY_CONFIG, make_short_run_args, start_process
from .helpers import build_stub_runner, read_checkpoint_step

pytestmark = pytest.mark.slow


def start_two_ranks(data_root, work_dir):
    """Start ``dist_train.sh``, and return its process after the second step."""
    arguments = make_short_run_args(data_root, work_dir, 10_000, 'train_dataloader.num_workers=1', 'size=64')
    return start_process('bash', ROOT / 'tools/dist_train.sh', TINY_CONFIG, 2, *arguments, until=' 2/10000]')


def read_remaining_output(job):
    """Return the job's output once its pipe closes, which requires the ranks and their workers to exit too."""
    descendants = psutil.Process(job.pid).children(recursive=True)
    try:
        return job.communicate(timeout=150)[0]
    finally:
        for process in filter(psutil.Process.is_running, descendants):
            process.kill()


def test_ranks_skip_corrupt_image_and_save_on_sigterm_to_all_processes(scenes, tmp_path):
    data_root = shutil.copytree(scenes, tmp_path / 'data')
    job = start_two_ranks(data_root, tmp_path)
    os.truncate(data_root / 'train/00003.jpg', 3000)
    assert any('00003.jpg: the image cannot be read' in line for line in job.stdout)
    assert any('/10000]' in line for line in job.stdout)
    for process in [*reversed(psutil.Process(job.pid).children(recursive=True)), job]:  # as Slurm does
        process.terminate()
    output = read_remaining_output(job)
    assert job.returncode == 128 + signal.SIGTERM
    assert 'Stopped and saved' in output
    assert 'Traceback' not in output
    assert read_checkpoint_step(find_latest_checkpoint(tmp_path)) > 2


@pytest.mark.thorough
def test_killed_rank_fails_job(scenes, tmp_path):
    job = start_two_ranks(scenes, tmp_path)
    psutil.Process(job.pid).children()[1].kill()
    assert 'Error: Rank' in read_remaining_output(job)
    assert job.returncode == 1


@pytest.mark.thorough
def test_ranks_save_and_exit_when_launcher_is_killed(scenes, tmp_path):
    job = start_two_ranks(scenes, tmp_path)
    os.killpg(job.pid, signal.SIGKILL)
    assert 'Stopped and saved' in read_remaining_output(job)


@pytest.mark.parametrize('split, corrupt_count', [('train', 12), ('val', 1)])
def test_dataset_raises_if_one_val_image_or_all_train_images_are_corrupt(split, corrupt_count, scenes, tmp_path):
    data_root = shutil.copytree(scenes, tmp_path / 'data')
    dataset_cfg = load_config('cornernet_tiny')[f'{split}_dataloader'].dataset
    dataset = DATASETS.build(dataset_cfg | dict(data_root=str(data_root)))
    for file in sorted(data_root.glob(f'{split}/*'))[:corrupt_count]:
        file.write_bytes(b'')
    with pytest.raises(InputError, match=rf'{split}/000\d\d\.jpg: the image cannot be read'):
        dataset[0]


@pytest.mark.parametrize('stage, setting', [('train', 'train_dataloader.batch_size'), ('val', 'max_side')])
def test_out_of_memory_error_names_setting(stage, setting, scenes, tmp_path):
    runner = build_stub_runner(scenes, tmp_path)
    device = next(runner.model.parameters()).device
    allocating_hook = Hook()
    setattr(allocating_hook, f'before_{stage}_iter', lambda *args, **kwargs: torch.empty(2**58, device=device))
    runner.register_hook(allocating_hook)
    with pytest.raises(MemoryError, match=f'Out of memory. Lower .*{setting}'):
        runner.train()
