"""The arguments and the setup that the train and test scripts share."""

import argparse
import os

from mmengine.config import Config, DictAction

from ...checkpoints.migrations import migrate_config
from ...engine import Runner
from ...engine.work_dir import get_default_work_dir

# These imports must follow that of the engine, which reports a missing or unsupported mmcv.
from mmdet.registry import RUNNERS  # isort: skip
from mmdet.utils import setup_cache_size_limit_of_dynamo  # isort: skip


def create_parser(script_name: str, description: str) -> argparse.ArgumentParser:
    """Return a parser with the config path and the options of both scripts."""
    parser = argparse.ArgumentParser(prog=script_name, description=description)
    parser.add_argument('config', help='path of the config file')
    parser.add_argument('--work-dir', help='directory for logs and checkpoints (default: work_dirs/<config name>)')
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=DictAction,
        default={},
        metavar='KEY=VALUE',
        help='override config values; write a list as key=a,b or key="[a,b]", without spaces',
    )
    parser.add_argument('--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'], default='none', help='job launcher')
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0, help='set by torch.distributed.launch')
    return parser


def load_config(path: str) -> Config:
    """Load a config file, and migrate it if a run saved it."""
    cfg = Config.fromfile(path)
    migrate_config(cfg, reset_resume=True)
    return cfg


def apply_common_arguments(cfg: Config, args: argparse.Namespace) -> None:
    """Write the options of :func:`create_parser` into ``cfg`` and the environment."""
    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    cfg.launcher = args.launcher
    cfg.merge_from_dict(args.cfg_options)
    if args.work_dir is not None:
        cfg.work_dir = args.work_dir
    elif cfg.get('work_dir') is None:
        cfg.work_dir = str(get_default_work_dir(cfg))


def build_runner(cfg: Config) -> Runner:
    """Build the config's ``runner_type``, or this package's Runner if it has none."""
    setup_cache_size_limit_of_dynamo()
    if 'runner_type' in cfg:
        return RUNNERS.build(cfg)
    return Runner.from_plain_cfg(cfg)
