"""Training and testing with several ranks, and through each launcher."""

import json
import signal
import subprocess
import sys
import time

import pytest
import torch
from mmengine import dist
from mmengine.hooks import Hook

from cornernet_mmdet.cli.scripts import train as train_script
from cornernet_mmdet.cli.scripts.common import build_runner

from ..helpers import ROOT, needs_gpu
from ..processes import BIN_DIRECTORY, make_environment, read_logged_records, run_subprocess
from ..runs import TINY_CONFIG, invoke_cli, make_short_run_args
from .helpers import (
    build_stub_runner,
    read_checkpoint_step,
    read_logged_ap,
    read_logged_steps,
    run_distributed_tool,
    run_ranks,
)

pytestmark = pytest.mark.slow


def test_two_ranks_train_resume_and_test(checkpoint, scenes, tmp_path):
    # The run starts from trained weights, because six steps from random weights have an AP of 0 in any case.
    first_args = make_short_run_args(
        scenes, tmp_path, 4, f'load_from={checkpoint}', 'optim_wrapper.accumulative_counts=2'
    )
    run_distributed_tool(2, 'train', TINY_CONFIG, '--auto-scale-lr', *first_args)
    resume_args = make_short_run_args(scenes, tmp_path, 6, 'train_dataloader.num_workers=1')
    run_distributed_tool(2, 'train', TINY_CONFIG, '--resume', *resume_args)
    assert read_logged_steps(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert read_logged_records(tmp_path)[0]['lr'] == pytest.approx(4e-3 * 0.05 * 2 * 2 / 6)
    final_checkpoint = tmp_path / 'iter_6.pth'
    optimizer_states = torch.load(final_checkpoint)['optimizer']['state'].values()
    assert {state['step'].item() for state in optimizer_states if 'step' in state} == {4}

    run_distributed_tool(2, 'test', TINY_CONFIG, final_checkpoint, *make_short_run_args(scenes, tmp_path / 'test', 0))
    assert read_logged_ap(tmp_path / 'test') == read_logged_ap(tmp_path)
    assert read_logged_ap(tmp_path) > 0.2


def test_two_ranks_validate_with_buffers_of_checkpoint(checkpoint, scenes, tmp_path):
    # With batches of one image, the ranks' running statistics diverge. The five val images do not divide evenly.
    options = [f'load_from={checkpoint}', 'train_dataloader.batch_size=1', 'optim_wrapper.optimizer.lr=1e-4']
    run_distributed_tool(2, 'train', TINY_CONFIG, *make_short_run_args(scenes, tmp_path, 5, *options))
    result = json.loads(invoke_cli('evaluate', tmp_path / 'iter_5.pth', scenes, '--json').stdout)
    assert read_logged_ap(tmp_path) == round(result['AP'], 3)
    assert result['AP'] > 0.2


class LateSignalHook(Hook):
    """Signals rank 0 in its last val batch. Rank 1 has one batch less, and has finished by then."""

    def before_val_iter(self, runner, batch_idx, data_batch=None):
        if runner.rank == 0 and batch_idx == len(runner.val_dataloader) - 1:
            time.sleep(1)
            signal.raise_signal(signal.SIGTERM)


def train_with_late_signal(scenes, work_dir, val_image_count):
    options = {
        'val_dataloader.batch_size': 1,
        'val_dataloader.dataset.indices': val_image_count,
        'val_dataloader.sampler': dict(type='DefaultSampler', shuffle=False, round_up=False),
        'train_cfg.val_interval': 2,
        'env_cfg.dist_cfg.backend': 'gloo',
    }
    runner = build_stub_runner(scenes, work_dir, launcher='pytorch', **options)
    runner.register_hook(LateSignalHook())
    runner.train()


@pytest.mark.parametrize('val_image_count', [3, 1])
def test_signal_stops_rank_that_finished_validation(val_image_count, scenes, tmp_path):
    run_ranks(2, train_with_late_signal, scenes, tmp_path, val_image_count, expected_exit_code=128 + signal.SIGTERM)
    assert read_checkpoint_step(tmp_path / 'iter_2.pth') == 2


class EqualWeightsHook(Hook):
    def before_val(self, runner):
        assert runner.model.module._fast_training.step is not None

    def after_run(self, runner):
        weights = torch.cat([param.detach().flatten() for param in runner.model.parameters()])
        assert torch.equal(*dist.all_gather(weights))


def train_and_compare_weights(arguments):
    cfg = train_script.build_config(train_script.parse_arguments(arguments))
    cfg.custom_hooks = [dict(type='EMAHook', ema_type='cornernet_mmdet.WeightAverage')]
    runner = build_runner(cfg)
    runner.register_hook(EqualWeightsHook())
    runner.train()


@needs_gpu
def test_ranks_with_cuda_graphs_have_equal_weights(scenes, tmp_path):
    options = make_short_run_args(
        scenes, tmp_path, 12, 'optim_wrapper.accumulative_counts=2', 'train_cfg.val_interval=4'
    )
    run_ranks(2, train_and_compare_weights, [str(TINY_CONFIG), '--launcher', 'pytorch', *options])
    assert read_logged_steps(tmp_path) == list(range(1, 13))


def run_in_parallel(command, environments):
    """Run ``command`` once in each environment, all at the same time."""
    jobs = [subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL) for env in environments]
    try:
        assert [job.wait(300) for job in jobs] == [0] * len(jobs)
    finally:
        for job in jobs:
            job.kill()


def assert_two_ranks_trained(work_dir):
    assert read_logged_steps(work_dir) == [1, 2]
    assert 'GPU number: 2' in next(work_dir.glob('*/*.log')).read_text()


@pytest.mark.thorough
def test_dist_train_runs_on_two_nodes(scenes, tmp_path):
    environment = make_environment(NNODES='2')
    command = ['bash', ROOT / 'tools/dist_train.sh', TINY_CONFIG, 1, *make_short_run_args(scenes, tmp_path, 2)]
    run_in_parallel(command, [environment | dict(NODE_RANK=rank) for rank in '01'])
    assert_two_ranks_trained(tmp_path)


@pytest.mark.thorough
def test_slurm_launcher_reads_srun_environment(scenes, tmp_path):
    environment = make_environment(
        SLURM_NTASKS='2', SLURM_NODELIST='localhost', SLURM_LOCALID='0', MASTER_ADDR='127.0.0.1'
    )
    environment['MASTER_PORT'] = environment['PORT']
    command = [sys.executable, ROOT / 'tools/train.py', TINY_CONFIG, '--launcher', 'slurm']
    command += make_short_run_args(scenes, tmp_path, 2)
    run_in_parallel(command, [environment | dict(SLURM_PROCID=rank) for rank in '01'])
    assert_two_ranks_trained(tmp_path)


def test_mim_train_writes_checkpoint(scenes, tmp_path):
    arguments = make_short_run_args(scenes, tmp_path, 2, 'size=64')
    run_subprocess(BIN_DIRECTORY / 'mim', 'train', 'cornernet_mmdet', TINY_CONFIG, '--gpus', 0, *arguments)
    assert read_logged_steps(tmp_path) == [1, 2]
    assert read_checkpoint_step(tmp_path / 'iter_2.pth') == 2


LATE_COLLECTIVE_SCRIPT = """
import atexit, sys, time
from cornernet_mmdet import compat

compat.wait_for_gloo_at_exit()

@atexit.register
def hold_gil_during_collective():
    sys.setswitchinterval(0.1)
    dist.all_gather([torch.empty(10**7)], torch.ones(10**7), async_op=True)
    end_time = time.time() + 0.09
    while time.time() < end_time:
        pass

class GilReleaser:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

import torch
import torch.distributed as dist

deleted_during_shutdown = GilReleaser()
dist.init_process_group('gloo', init_method=sys.argv[1], rank=0, world_size=1)
"""


def test_rank_exits_cleanly_right_after_collective(tmp_path):
    run_subprocess(sys.executable, '-c', LATE_COLLECTIVE_SCRIPT, (tmp_path / 'store').as_uri())
