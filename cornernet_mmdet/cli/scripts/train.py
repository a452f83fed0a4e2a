"""The implementation of ``tools/train.py``: train a detector from an MMDetection config file."""

import argparse

from mmengine.config import Config

from ...engine.work_dir import assign_work_dir
from ...utils.errors import InputError
from .common import apply_common_arguments, build_runner, create_parser, load_config


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = create_parser('train.py', 'Train a detector.')
    parser.add_argument('--amp', action='store_true', help='train with automatic mixed precision')
    parser.add_argument('--auto-scale-lr', action='store_true', help='scale the learning rate by the total batch size')
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help='resume from CHECKPOINT or, without a value, from the latest checkpoint in the work directory, if any',
    )
    return parser.parse_args(argv)


def build_config(args: argparse.Namespace) -> Config:
    """Load the config file, and apply the command line to it."""
    cfg = load_config(args.config)
    assign_work_dir(cfg, resume=bool(args.resume or args.cfg_options.get('resume')))
    apply_common_arguments(cfg, args)
    if args.amp:
        cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic')
    if args.auto_scale_lr:
        if not {'enable', 'base_batch_size'} <= set(cfg.get('auto_scale_lr') or ()):
            raise InputError(
                f'--auto-scale-lr needs auto_scale_lr = dict(enable=..., base_batch_size=...) in {args.config}, '
                f'got {cfg.get("auto_scale_lr")}.'
            )
        cfg.auto_scale_lr.enable = True
    if args.resume == 'auto':
        # Unlike MMDetection's train.py, keep load_from, so that a run without a checkpoint starts from those weights.
        cfg.resume = 'auto'
    elif args.resume is not None:
        cfg.resume = True
        cfg.load_from = args.resume
    return cfg


def main(argv: list[str]) -> None:
    build_runner(build_config(parse_arguments(argv))).train()
