"""Evaluate a checkpoint on the test set of a config file."""

import argparse
import copy

from mmengine.config import Config

from ...data.config_overrides import get_innermost_dataset
from ...utils.errors import InputError
from ...utils.logging import logger
from .common import apply_common_arguments, build_runner, create_parser, load_config

# MMDetection's test-time augmentation for a config that defines none: the image and its horizontal flip.
_DEFAULT_TTA_MODEL = dict(type='DetTTAModel', tta_cfg=dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100))
_TTA_META_KEYS = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'flip', 'flip_direction')
_DEFAULT_TTA_TRANSFORM = dict(
    type='TestTimeAug',
    transforms=[
        [dict(type='RandomFlip', prob=1.0), dict(type='RandomFlip', prob=0.0)],
        [dict(type='PackDetInputs', meta_keys=_TTA_META_KEYS)],
    ],
)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = create_parser('test.py', 'Test and evaluate a detector.')
    parser.add_argument('checkpoint', help='path or URL of the checkpoint')
    parser.add_argument('--out', help='pickle file (.pkl or .pickle) to which the predictions are written')
    parser.add_argument('--show', action='store_true', help='display the predictions')
    parser.add_argument('--show-dir', help='directory for the annotated images, relative to <work dir>/<timestamp>')
    parser.add_argument('--wait-time', type=float, default=2, help='seconds for which --show displays each image')
    parser.add_argument('--tta', action='store_true', help='use test-time augmentation')
    return parser.parse_args(argv)


def _enable_visualization(cfg: Config, args: argparse.Namespace) -> None:
    hook_cfg = cfg.get('default_hooks', {}).get('visualization')
    if not hook_cfg:
        raise InputError(
            f"--show and --show-dir need default_hooks.visualization = dict(type='DetVisualizationHook') "
            f'in {args.config}.'
        )
    hook_cfg.draw = True
    if args.show:
        hook_cfg.update(show=True, wait_time=args.wait_time)
    if args.show_dir:
        hook_cfg.test_out_dir = args.show_dir


def _enable_tta(cfg: Config) -> None:
    if 'tta_model' not in cfg:
        logger.warning('The config has no tta_model. Merging the predictions with DetTTAModel.')
        cfg.tta_model = _DEFAULT_TTA_MODEL
    if 'tta_pipeline' not in cfg:
        logger.warning('The config has no tta_pipeline. Adding a horizontal flip to the test pipeline.')
        test_pipeline = copy.deepcopy(get_innermost_dataset(cfg.test_dataloader.dataset).pipeline)
        cfg.tta_pipeline = [*test_pipeline[:-1], _DEFAULT_TTA_TRANSFORM]
    cfg.model = dict(cfg.tta_model, module=cfg.model)
    cfg.test_dataloader.dataset.pipeline = cfg.tta_pipeline


def _add_dump_metric(cfg: Config, output_path: str) -> None:
    if not output_path.endswith(('.pkl', '.pickle')):
        raise InputError(f'--out must end in .pkl or .pickle, got {output_path!r}.')
    dump_metric = dict(type='mmdet.DumpDetResults', out_file_path=output_path)
    # test_evaluator is a metric, a list of metrics, or an Evaluator whose ``metrics`` is either.
    if 'metrics' in cfg.test_evaluator:
        owner, key = cfg.test_evaluator, 'metrics'
    else:
        owner, key = cfg, 'test_evaluator'
    metrics = owner[key] if isinstance(owner[key], list | tuple) else [owner[key]]
    owner[key] = [*metrics, dump_metric]


def build_config(args: argparse.Namespace) -> Config:
    """Load the config file, and apply the command line to it."""
    cfg = load_config(args.config)
    apply_common_arguments(cfg, args)
    cfg.load_from = args.checkpoint
    if args.show or args.show_dir:
        _enable_visualization(cfg, args)
    if args.tta:
        _enable_tta(cfg)
    if args.out is not None:
        _add_dump_metric(cfg, args.out)
    return cfg


def main(argv: list[str]) -> None:
    build_runner(build_config(parse_arguments(argv))).test()
