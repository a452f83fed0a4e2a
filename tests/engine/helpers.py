"""Cheap runs for the engine's tests: a stub model, scripts in this process, and forked ranks."""

import multiprocessing
import os
import signal
import uuid

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from torch import nn

from cornernet_mmdet.cli.mmdet_tools import run_script
from cornernet_mmdet.data.synthetic import CLASSES

from ..helpers import make_instances
from ..processes import make_environment, read_logged_records
from ..runs import build_checkpointing_runner, read_final_weights

cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason='only a CPU run is exactly reproducible')
#: Sets the classes of the ``scenes`` fixture to their order in the ``checkpoint`` fixture.
CLASS_NAMES_OPTION = f'class_names={",".join(CLASSES)}'


@MODELS.register_module()
class StubDetector(BaseModel):
    """A model for tests of loops and hooks. Its loss depends on the images, on dropout and on running statistics."""

    def __init__(self, bbox_head):
        super().__init__(data_preprocessor=dict(type='DetDataPreprocessor'))
        self.layers = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.Conv2d(3, 1, 1))

    def forward(self, inputs, data_samples, mode):
        if mode == 'loss':
            return dict(loss=self.layers(inputs.float()).square().mean())
        for sample in data_samples:
            sample.pred_instances = make_instances([0, 0, 10, 10])
            sample.pred_instances.scores = torch.ones(1)
        return data_samples


def build_stub_runner(scenes, work_dir, by_epoch=False, **overrides):
    """Call ``build_checkpointing_runner`` with a :class:`StubDetector` as the model."""
    model = dict(_delete_=True, type='StubDetector', bbox_head={})
    return build_checkpointing_runner(scenes, work_dir, by_epoch, model=model, **overrides)


def shrink_resnet50(cfg):
    """Divide the width of a ResNet-50 backbone by 8, in place. Other backbones are left unchanged."""
    if cfg.model.backbone.get('depth') == 50:
        cfg.model.backbone.base_channels = 8
        cfg.model.neck.in_channels = [channels // 8 for channels in cfg.model.neck.in_channels]


class SignalHook(Hook):
    """Raises a signal during the 1-based ``step``, or during the validation that follows it."""

    def __init__(self, step, signal_number=signal.SIGTERM, in_validation=False):
        self.step = step
        self.signal_number = signal_number
        self.in_validation = in_validation

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter + 1 == self.step and not self.in_validation:
            signal.raise_signal(self.signal_number)

    def before_val_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.step and self.in_validation:
            signal.raise_signal(self.signal_number)


def assert_same_weights(work_dir, other_work_dir):
    torch.testing.assert_close(read_final_weights(work_dir), read_final_weights(other_work_dir), rtol=0, atol=0)


def list_checkpoint_names(work_dir):
    return sorted(file.name for file in work_dir.glob('*.pth'))


def read_checkpoint_step(path):
    return torch.load(path)['meta']['iter']


def read_logged_steps(work_dir):
    return [record['iter'] for record in read_logged_records(work_dir) if 'loss' in record]


def read_logged_ap(work_dir):
    return read_logged_records(work_dir)[-1]['coco/bbox_mAP']


def run_tool(name, *arguments):
    """Run ``tools/<name>.py`` in this process."""
    run_name = uuid.uuid4().hex  # mmengine shares loggers and visualizers by name
    options = ['--cfg-options', f'experiment_name=run_{run_name}', f'visualizer.name=run_{run_name}']
    run_script(name, [*map(str, arguments), *options])


def _run_rank(environment, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    function(*arguments)


def run_ranks(rank_count, function, *arguments, expected_exit_code=0):
    """Call ``function(*arguments)`` in ``rank_count`` processes, with the environment that torchrun would set.

    The processes are forked, which avoids importing mmdet again. With CUDA they must be spawned, and share one GPU.
    """
    context = multiprocessing.get_context('spawn' if torch.cuda.is_available() else 'fork')
    environment = dict(
        WORLD_SIZE=str(rank_count), LOCAL_RANK='0', MASTER_ADDR='127.0.0.1', MASTER_PORT=make_environment()['PORT']
    )
    processes = [
        context.Process(target=_run_rank, args=(environment | dict(RANK=str(rank)), function, arguments))
        for rank in range(rank_count)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(300)
            assert process.exitcode == expected_exit_code
    finally:
        for process in processes:
            process.kill()


def run_distributed_tool(rank_count, name, *arguments):
    """Run ``tools/<name>.py`` as ``tools/dist_<name>.sh`` would, with the gloo backend."""
    options = ['--launcher', 'pytorch', '--cfg-options', 'env_cfg.dist_cfg.backend=gloo']
    run_ranks(rank_count, run_tool, name, *arguments, *options)
