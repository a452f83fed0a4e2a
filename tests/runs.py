"""Short training runs, in this process and in subprocesses."""

import subprocess
import time

import torch
from mmdet.registry import RUNNERS
from typer.testing import CliRunner

from cornernet_mmdet.cli.main import app

from .helpers import CONFIGS, load_config
from .processes import make_environment

TINY_CONFIG = CONFIGS / 'cornernet_tiny.py'
NARROW_DINO = dict(token_channels=64, out_layers=(1, 2))


def invoke_cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def shrink_pipeline(steps):
    for step in steps:
        for key, value in dict(size=64, crop_size=(64, 64), scale=(96, 96), img_scale=(64, 64)).items():
            if step.get(key) is not None:
                step[key] = (96, 96) if step['type'] == 'Pad' else value
        for choices in step.get('transforms', ()):
            shrink_pipeline(choices)


def make_small_config(name, scenes, work_dir, **overrides):
    """Return a shipped config with a narrow, shallow model, set to train for two steps on ``scenes``."""
    cfg = load_config(name, data_root=str(scenes), work_dir=str(work_dir), log_level='WARNING', **overrides)
    cfg.model.backbone.pop('init_cfg', None)
    if 'hg104' in name or 'ablations' in name:
        cfg.model.backbone.update(stage_channels=[16] * 6, stage_blocks=[1] * 6, feat_channel=16)
        cfg.model.bbox_head.in_channels = 16
    if 'dino' in name:
        cfg.model.backbone.update(NARROW_DINO)
    for split in ('train', 'val', 'test'):
        loader = cfg[f'{split}_dataloader']
        loader.update(batch_size=2, num_workers=0, persistent_workers=False)
        dataset = loader.dataset.get('dataset', loader.dataset)
        shrink_pipeline(dataset.pipeline)
        dataset.indices = 4
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=2, val_interval=2)
    cfg.default_hooks.update(checkpoint=None, logger=dict(type='LoggerHook', interval=1))
    cfg.log_processor.by_epoch = False
    cfg.visualizer.name = str(work_dir)
    return cfg


def build_checkpointing_runner(scenes, work_dir, by_epoch=False, name='cornernet_tiny', **overrides):
    """Return a Runner for nine seeded steps or three epochs, which saves and validates after each third."""
    cfg = make_small_config(name, scenes, work_dir)
    if name == 'cornernet_tiny':  # the optimizer's step and the checkpoints take most of the time
        cfg.model.backbone.update(downsample_times=1, stage_channels=[16, 16], stage_blocks=[1, 1], feat_channel=16)
        cfg.model.bbox_head.in_channels = cfg.model.bbox_head.grouping.hidden = 16
    cfg.train_dataloader.dataset.indices = 6
    cfg.default_hooks.checkpoint = load_config('cornernet_tiny').default_hooks.checkpoint
    cfg.default_hooks.checkpoint.update(by_epoch=by_epoch, interval=1 if by_epoch else 3, max_keep_ckpts=1)
    cfg.train_cfg.update(max_iters=9, val_interval=3)
    if by_epoch:
        cfg.train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=3)
        cfg.train_dataloader.sampler = dict(type='DefaultSampler')
    cfg.model.test_cfg.score_thr = 0
    cfg.custom_hooks = load_config('_base_/recipe').custom_hooks  # the averaged weights are state to be saved too
    cfg.merge_from_dict({'randomness.seed': 5, **overrides})
    cfg.experiment_name = cfg.visualizer.name = f'run{time.time_ns()}'  # mmengine caches instances by name
    return RUNNERS.build(cfg)


def read_final_weights(work_dir):
    """Return the latest checkpoint's ``state_dict`` and its ``ema_state_dict``, if it has one."""
    content = torch.load((work_dir / 'last_checkpoint').read_text())
    return content['state_dict'], content.get('ema_state_dict')


def make_short_run_args(scenes, work_dir, steps, *extra_options):
    options = [f'data_root={scenes}', f'train_cfg.max_iters={steps}', 'train_dataloader.batch_size=2', *extra_options]
    options += ['default_hooks.logger.interval=1', 'env_cfg.dist_cfg.backend=gloo', 'randomness.seed=0']
    return ['--work-dir', str(work_dir), '--cfg-options', *options]


def start_process(*command, until):
    """Start ``command`` in a new process group, and return it once its output contains ``until``."""
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)
    process = subprocess.Popen(list(map(str, command)), env=make_environment(PYTHONUNBUFFERED='1'), **pipes)
    output = ''
    while until not in output:
        line = process.stdout.readline()
        assert line, output[-3000:]
        output += line
    return process
