"""Test training under random kills or over a long run: ``python -m benchmarks.endurance kills`` or ``memory``."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cornernet_mmdet.checkpoints.checkpoint_io import read_checkpoint  # isort: split

import psutil
import torch

from cornernet_mmdet.data.synthetic import write_scenes
from cornernet_mmdet.engine.hooks.checkpoint_hook import find_latest_checkpoint
from cornernet_mmdet.utils.fileio import TEMPORARY_FILE_PATTERN

from . import report
from .training_runs import ROOT

_KILL_COUNT = 20
_KILLED_RUN_STEPS = 400
_LONG_RUN_STEPS = 5000
_LOG_INTERVAL = 5
_SEGMENT_COUNT = 5


def _start_training(data_root: Path, work_dir: Path, steps: int, checkpoint_interval: int) -> subprocess.Popen[str]:
    """Start or resume a run of the tiny model in its own process group."""
    cfg_options = [
        f'data_root={data_root}',
        f'train_cfg.max_iters={steps}',
        f'train_cfg.val_interval={4 * checkpoint_interval}',
        f'default_hooks.checkpoint.interval={checkpoint_interval}',
        f'default_hooks.logger.interval={_LOG_INTERVAL}',
        'randomness.seed=0',
        'train_dataloader.batch_size=2',
        'train_dataloader.num_workers=1',
    ]
    script_args = [ROOT / 'tools/train.py', ROOT / 'configs/cornernet_tiny.py', '--resume', '--work-dir', work_dir]
    command = [sys.executable, '-u', *map(str, script_args), '--cfg-options', *cfg_options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def _iterate_training_logs(process: subprocess.Popen[str]) -> Iterator[str]:
    """Yield the log line that the run prints every ``_LOG_INTERVAL`` steps."""
    assert process.stdout is not None
    return (line for line in process.stdout if 'Iter(train)' in line)


def _wait_for_success(process: subprocess.Popen[str]) -> None:
    process.communicate()
    if process.returncode:
        raise RuntimeError(f'A training run exited with status {process.returncode}; expected 0.')


def _read_saved_step(work_dir: Path) -> int:
    path = find_latest_checkpoint(work_dir)
    return read_checkpoint(path)['meta']['iter'] if path else 0


def _read_saved_weights(work_dir: Path) -> dict[str, torch.Tensor]:
    return read_checkpoint(str(find_latest_checkpoint(work_dir)))['state_dict']


def _run_kill_trial(data_root: Path, directory: Path) -> dict[str, Any]:
    """Kill and resume a run repeatedly, and compare its final weights with those of an uninterrupted run.

    SIGKILL is sent after a random delay. Every second kill then also waits until a checkpoint is being written.
    """
    rng = random.Random(0)
    reference_dir = directory / 'reference'
    killed_dir = directory / 'killed'
    resume_steps = []
    interrupted_write_count = 0
    _wait_for_success(_start_training(data_root, reference_dir, _KILLED_RUN_STEPS, 5))
    for kill_index in range(_KILL_COUNT):
        process = _start_training(data_root, killed_dir, _KILLED_RUN_STEPS, 5)
        if next(_iterate_training_logs(process), None) is None:
            raise RuntimeError(f'The run did not resume after {kill_index} kills.')
        time.sleep(rng.uniform(0, 3))
        if kill_index % 2:
            while process.poll() is None and not any(killed_dir.glob(f'{TEMPORARY_FILE_PATTERN}.pth')):
                time.sleep(0.001)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        interrupted_write_count += any(killed_dir.glob(TEMPORARY_FILE_PATTERN))
        resume_steps.append(_read_saved_step(killed_dir))
    _wait_for_success(_start_training(data_root, killed_dir, _KILLED_RUN_STEPS, 5))
    expected_weights = _read_saved_weights(reference_dir)
    actual_weights = _read_saved_weights(killed_dir)
    return dict(
        kills=len(resume_steps),
        during_a_write=interrupted_write_count,
        resumed_from=resume_steps,
        same_weights=all(torch.equal(value, actual_weights[key]) for key, value in expected_weights.items()),
        files=[sorted(path.name for path in work_dir.glob('*.pth')) for work_dir in (reference_dir, killed_dir)],
    )


def _run_memory_trial(data_root: Path, directory: Path) -> dict[str, Any]:
    """Return the median memory of the trainer and its worker, and the checkpoint size, for each fifth of a run."""
    work_dir = directory / 'long'
    process = _start_training(data_root, work_dir, _LONG_RUN_STEPS, 250)
    samples_per_segment = _LONG_RUN_STEPS // (_LOG_INTERVAL * _SEGMENT_COUNT)
    memory_mib = []
    checkpoint_mib = []
    for _ in _iterate_training_logs(process):
        trainer = psutil.Process(process.pid)
        memory_mib.append(sum(member.memory_full_info().pss for member in [trainer, *trainer.children()]) / 2**20)
        if len(memory_mib) % samples_per_segment == 0:
            checkpoint_mib.append(round(os.path.getsize(str(find_latest_checkpoint(work_dir))) / 2**20, 2))
    _wait_for_success(process)
    segments = torch.tensor(memory_mib).chunk(_SEGMENT_COUNT)
    return dict(mib=[round(segment.median().item()) for segment in segments], checkpoint_mib=checkpoint_mib)


_TRIALS = dict(kills=_run_kill_trial, memory=_run_memory_trial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('trial', choices=list(_TRIALS))
    report.add_output_argument(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        data_root = Path(directory, 'scenes')
        write_scenes(data_root, train=200, val=10)
        results = _TRIALS[args.trial](data_root, Path(directory))
    table = report.format_table(['Measure', 'Value'], [[name, str(value)] for name, value in results.items()])
    report.save_results(args.out / args.trial, results, table)
    print(table)


if __name__ == '__main__':
    main()
