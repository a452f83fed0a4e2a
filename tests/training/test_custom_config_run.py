"""``train()`` with a user's config, backbone and hook: preflight checks, logging, process state and resuming."""

import contextlib
import io
import logging
import multiprocessing
import random
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import cv2
import mmengine
import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.logging import MMLogger, print_log
from mmengine.registry import HOOKS, DefaultScope

import cornernet_mmdet
from cornernet_mmdet import Detector
from cornernet_mmdet.engine import Runner
from cornernet_mmdet.registry import MODELS
from cornernet_mmdet.training.run_logging import open_runner
from cornernet_mmdet.utils.errors import InputError

from ..runs import make_small_config
from .planning import write_user_config

pytestmark = pytest.mark.slow
SHORT_RUN_OPTIONS = dict(size=64, gpus=0, seed=0)


@MODELS.register_module()
class NamedSizeBackbone(torch.nn.Conv2d):
    """Has arguments with the same names as those that the spec limits in the built-in modules."""

    def __init__(self, size, stage_blocks=(), stride_by_stage=None):
        super().__init__(3, 32, 4, 4)

    def forward(self, images):
        return (super().forward(images),)


@HOOKS.register_module()
class ConsoleOutputHook(Hook):
    def before_train(self, runner):
        print('user print')
        warnings.warn('user warning', stacklevel=1)
        warnings.warn_explicit('library warning', UserWarning, mmengine.__file__, 1)
        print_log('mmengine info', 'current')
        runner.logger.error('mmengine error')


def write_custom_config(directory, extra_text='', **backbone_args):
    backbone = dict(_delete_=True, type='cornernet_mmdet.NamedSizeBackbone', **backbone_args)
    text = (
        f'model = dict(backbone={backbone!r})\n'
        'train_cfg = dict(max_epochs=2)\n'
        "param_scheduler = [dict(type='MultiStepLR', milestones=[1])]\n"
        "env_cfg = dict(cudnn_benchmark=True, mp_cfg=dict(mp_start_method='spawn'))\n"
        'val_dataloader = dict(num_workers=0)\n'
    )
    return Path(write_user_config(directory / 'user_config.py', text + extra_text))


def get_process_state():
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    flags = cv2.getNumThreads(), torch.backends.cudnn.benchmark, multiprocessing.get_start_method(allow_none=True)
    return generators, flags, DefaultScope.get_current_instance(), MMLogger.get_current_instance()


class CustomRun(NamedTuple):
    directory: Path
    config_file: Path  # the user's config
    state_before: tuple
    state_after: tuple
    stdout: str
    stderr: str
    shown_warnings: list[str]


@pytest.fixture(scope='module')
def custom_run(scenes, tmp_path_factory):
    root = tmp_path_factory.mktemp('custom')
    extra_text = "custom_hooks = [dict(type='ConsoleOutputHook')]\n"
    config_file = write_custom_config(root, extra_text, size='base', stage_blocks=(3, 4, 23, 3))
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(3)
    state_before = get_process_state()
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        warnings.catch_warnings(record=True) as warning_records,
    ):
        cornernet_mmdet.train(scenes, root / 'run', model=config_file, **SHORT_RUN_OPTIONS)
    state_after = get_process_state()
    cv2.setNumThreads(thread_count)
    shown_warnings = [str(record.message) for record in warning_records]
    return CustomRun(
        root / 'run', config_file, state_before, state_after, stdout.getvalue(), stderr.getvalue(), shown_warnings
    )


@pytest.fixture
def copied_run(custom_run, tmp_path):
    return shutil.copytree(custom_run.directory, tmp_path / 'run')


def test_spec_limits_do_not_apply_to_custom_backbone_arguments(custom_run):
    backbone = Detector(custom_run.directory / 'best.pth').spec.network['backbone']
    assert (backbone['size'], backbone['stage_blocks']) == ('base', (3, 4, 23, 3))


def test_epoch_scheduler_is_applied(custom_run):
    checkpoint = torch.load(custom_run.directory / 'epoch_2.pth')
    assert checkpoint['optimizer']['param_groups'][0]['lr'] == pytest.approx(4e-4)


def test_train_restores_process_state(custom_run):
    assert custom_run.state_after == custom_run.state_before


def test_user_prints_and_warnings_reach_console(custom_run):
    assert custom_run.stdout == 'user print\n'
    assert 'user warning' in custom_run.shown_warnings


def test_library_messages_go_to_log_file_and_only_errors_to_console(custom_run):
    log_text = next(custom_run.directory.glob('*/*.log')).read_text()
    for message in ('library warning', 'mmengine info', 'mmengine error', 'creating index'):
        assert message in log_text
    assert 'library warning' not in custom_run.shown_warnings
    assert 'mmengine info' not in custom_run.stderr
    assert 'mmengine error\n' in custom_run.stderr


def test_messages_before_runner_has_logger_go_to_log_file(scenes, tmp_path, monkeypatch, capsys):
    def set_randomness(runner, **kwargs):  # a Runner calls this before build_logger
        runner._seed = 0
        print_log('startup message', 'current', logging.WARNING)

    monkeypatch.setattr(Runner, 'set_randomness', set_randomness)
    with open_runner(make_small_config('cornernet_tiny', scenes, tmp_path)):
        pass
    assert 'startup message' in next(tmp_path.glob('*/*.log')).read_text()
    assert capsys.readouterr().out == ''


@pytest.mark.parametrize(
    'backbone_size, overrides, message',
    [
        ('hf://a/b', {}, "'hf://a/b'"),
        (1, {'model.data_preprocessor.test_margin': 600}, 'test_margin.*600'),
        (1, {'model.bbox_head.num_classes': 2}, 'names 4 classes, and has 2'),
        (
            1,
            {
                'val_dataloader.dataset.pipeline.1.keep_ratio': False,
                'val_dataloader.dataset.pipeline.1.scale': (96, 64),
            },
            'Resize.*keep_ratio=False',
        ),
        (1, {'default_hooks.checkpoint': None}, 'save_last=True'),
    ],
)
def test_preflight_rejects_unsavable_model_before_first_step(
    backbone_size, overrides, message, scenes, tmp_path, capsys
):
    config_file = write_custom_config(tmp_path, size=backbone_size)
    with pytest.raises(InputError, match=message):
        cornernet_mmdet.train(scenes, tmp_path / 'run', model=config_file, set=overrides, **SHORT_RUN_OPTIONS)
    assert 'Step' not in capsys.readouterr().err
    assert not list(tmp_path.glob('run/[!.]*'))


def flip_train_image(data_root):
    path = str(data_root / 'train/00003.jpg')
    cv2.imwrite(path, cv2.imread(path)[::-1])


def replace_val_category(data_root):
    path = data_root / 'annotations/val.json'
    path.write_text(path.read_text().replace('"category_id": 1', '"category_id": 2', 1))


@pytest.mark.parametrize(
    'modify_data, message',
    [(flip_train_image, 'train split has other images'), (replace_val_category, 'val split has other labels')],
)
def test_resume_rejects_modified_data(modify_data, message, custom_run, copied_run, scenes, tmp_path):
    data_root = shutil.copytree(scenes, tmp_path / 'data')
    modify_data(data_root)
    with pytest.raises(InputError, match=message):
        cornernet_mmdet.train(data_root, copied_run, resume=True)
    assert (copied_run / 'config.py').read_text() == (custom_run.directory / 'config.py').read_text()


def test_resume_accepts_moved_data_and_missing_model_file(custom_run, copied_run, scenes, tmp_path):
    data_root = shutil.copytree(scenes, tmp_path / 'moved')
    moved_config = custom_run.config_file.rename(tmp_path / 'user_config.py')
    try:
        best_path = cornernet_mmdet.train(data_root, copied_run, model=custom_run.config_file, resume=True)
    finally:
        moved_config.rename(custom_run.config_file)
    assert best_path == copied_run / 'best.pth'
    assert str(data_root) in (copied_run / 'config.py').read_text()


def test_resume_rejects_modified_model_file(custom_run, scenes):
    config_file = custom_run.config_file
    config_file.write_text(config_file.read_text().replace('milestones=[1]', 'milestones=[2]'))
    with pytest.raises(InputError, match=r'user_config\.py has changed since the run'):
        cornernet_mmdet.train(scenes, custom_run.directory, model=config_file, resume=True)
