"""Build the config of a new run from a base config, the options, the dataset and the hardware.

The three stages run in this order, so that each sees the result of the previous ones:

1. The options, such as ``--size``, are applied.
2. The ``--set`` overrides are applied.
3. Every setting that neither they nor the user's config have set is filled in automatically.
"""

import importlib.util
import math
import os
from dataclasses import asdict, replace
from typing import Any

import torch
from mmengine.config import Config, ConfigDict

from ..annotations.dataset_reader import DataPaths, DatasetReader
from ..checkpoints.spec_builder import was_trained_without_flip
from ..data.config_overrides import apply_dataset_overrides, get_innermost_dataset, get_split_version
from ..data.flip_config import disable_horizontal_flip, has_horizontal_flip
from ..data.size_config import apply_size, get_tiling
from ..utils.cpu_count import count_usable_cores
from ..utils.errors import InputError
from ..utils.fileio import compute_file_digest
from . import auto_batch, auto_schedule, auto_size, auto_tiling, teacher_config
from .base_config import BaseConfig, get_trained_size, load_base_config
from .options import TrainOptions
from .overrides import apply_overrides
from .provenance import fill_defaults, get_user_value, is_user_set, remove_default_markers

_MAX_LR_FACTOR = 2
_MAX_WORKERS = 8
# Without a GPU, the workers compete with the model for cores.
_CORES_PER_CPU_WORKER = 8
_IMAGE_CACHE_GIB = 1
_DATALOADER_KEYS = ('train_dataloader', 'val_dataloader', 'test_dataloader')


def resolve_gpu_count(requested_count: int | None) -> int:
    """Return the number of GPUs to train on. The default is 1 if there is a GPU, else 0."""
    available_count = torch.cuda.device_count()
    if requested_count is None:
        return min(available_count, 1)
    if requested_count > available_count:
        raise InputError(f'--gpus is {requested_count}, but the number of visible GPUs is {available_count}.')
    return requested_count


def validate_dataset(reader: DatasetReader) -> list[str]:
    """Raise ``InputError`` for anything in the dataset that would stop a run, and return its class names."""
    class_names = reader.get_classes()
    val_table = reader.read_split('val')
    val_table.raise_errors()
    if not val_table.count_objects_by_class():
        raise InputError(f'{val_table.source} has no usable boxes to validate on.')
    return class_names


def load_dataset_and_build_config(data: DataPaths, options: TrainOptions) -> tuple[DatasetReader, Config]:
    """Open the dataset as the options and the user's config specify, and build the config that trains on it."""
    base_config = load_base_config(options)
    dataset_cfg = get_innermost_dataset(base_config.cfg.train_dataloader.dataset)
    unlabelled = (
        options.overrides.get('unlabelled')
        or options.unlabelled
        or base_config.cfg.get('unlabelled')
        or dataset_cfg.get('unlabelled')
    )
    reader = DatasetReader(data, decode=True, unlabelled=unlabelled, split_version=get_split_version(base_config.cfg))
    return reader, build_training_config(reader, options, base_config)


def build_training_config(
    reader: DatasetReader, options: TrainOptions, base_config: BaseConfig | None = None
) -> Config:
    """Return a complete MMDetection config for training on a dataset.

    Args:
        reader: The dataset.
        options: The options of the run. The config stores them as ``request``.
        base_config: The result of ``load_base_config(options)``, if the caller has it already. It is modified.
    """
    cfg, checkpoint = base_config or load_base_config(options)
    options = replace(
        options,
        gpus=resolve_gpu_count(options.gpus),
        model=options.model or cfg.preset.name,
        unlabelled=reader.unlabelled,
    )
    overrides = options.overrides
    _apply_dataset(cfg, reader, overrides)
    train_table = reader.read_split('train')
    # The config's learning rate is tuned for this batch size, which the options may change.
    base_batch_size = cfg.train_dataloader.batch_size

    image_size = overrides.pop('size', options.size or cfg.get('size'))
    if image_size is None and checkpoint and not auto_size.find_user_image_size(cfg):
        is_tiled = cfg.model.get('tiling') or auto_tiling.needs_tiles(cfg, train_table)
        image_size = None if is_tiled else get_trained_size(checkpoint)
    if auto_tiling.is_tiled_size(image_size):
        magnification = auto_tiling.convert_size_to_magnification(train_table, image_size)
        cfg.model.tiling = dict(cfg.model.get('tiling') or {}, magnification=magnification)
        cfg.size = None
    elif image_size is not None:
        auto_size.set_image_size(cfg, train_table, image_size)
    if options.flip is None and checkpoint and was_trained_without_flip(checkpoint.config_text):
        disable_horizontal_flip(cfg.train_dataloader, should_keep=lambda flip_cfg: is_user_set(flip_cfg, 'prob'))
        options = replace(options, flip=has_horizontal_flip(cfg))
    _apply_options(cfg, options)
    teacher_config.apply_teacher(cfg, options)
    auto_schedule.choose_loop(cfg, options)

    if any(key.startswith('model.tiling.') for key in overrides):
        cfg.model.tiling = cfg.model.get('tiling') or {}
    apply_overrides(cfg, overrides)

    if cfg.model.get('tiling') or (image_size is None and auto_tiling.needs_tiles(cfg, train_table)):
        auto_tiling.fill_tiling(cfg, train_table)
    else:
        auto_size.fill_sizes(cfg, train_table)
    if options.teacher:
        teacher_config.finish_teacher_config(cfg, options)
    gpu_count = options.gpus or 0
    auto_batch.fill_batch_size(cfg, auto_schedule.count_samples(cfg, train_table), gpu_count)
    _fill_workers(cfg.train_dataloader, gpu_count)
    global_batch_size = cfg.train_dataloader.batch_size * max(gpu_count, 1)
    _fill_learning_rate(cfg, global_batch_size, base_batch_size)
    auto_schedule.fill_schedule(cfg, reader, global_batch_size, options)
    _fill_image_cache(cfg.train_dataloader.dataset)
    _fill_validation_settings(cfg, reader)

    cfg.request = asdict(options)
    cfg.model_digest = compute_file_digest(str(options.model)) if options.has_config_file else None
    cfg = remove_default_markers(cfg)
    apply_size(cfg)
    return cfg


def add_tensorboard_backend(cfg: Config) -> None:
    if importlib.util.find_spec('tensorboard') is None:
        raise InputError('--tensorboard requires the tensorboard package. Run `pip install tensorboard`.')
    if not any(backend['type'] == 'TensorboardVisBackend' for backend in cfg.visualizer.vis_backends):
        cfg.visualizer.vis_backends.append(ConfigDict(type='TensorboardVisBackend'))


def _apply_dataset(cfg: Config, reader: DatasetReader, overrides: dict[str, Any]) -> None:
    """Write the dataset's root and classes into ``cfg``, and pop ``class_names`` and ``unlabelled`` from
    ``overrides``.
    """
    if 'data_root' in overrides:
        raise InputError(
            f'--set data_root={overrides["data_root"]} conflicts with DATA, which is {reader.path}. '
            'Remove it, and pass that path as DATA.'
        )
    dataset_classes = validate_dataset(reader)
    dataset_cfgs = {key: get_innermost_dataset(cfg[key].dataset) for key in _DATALOADER_KEYS if cfg.get(key)}
    train_dataset_cfg = dataset_cfgs['train_dataloader']
    user_classes = cfg.get('class_names')
    # A run's saved config has the key 'request'. Its metainfo describes the dataset of that earlier run.
    if not user_classes and 'request' not in cfg:
        user_classes = get_user_value(train_dataset_cfg.get('metainfo') or {}, 'classes')
    overrides.pop('unlabelled', None)
    cfg.update(data_root=reader.data_root, unlabelled=reader.unlabelled)
    cfg.class_names = overrides.pop('class_names', user_classes or dataset_classes)
    for key in ('train_pipeline', 'test_pipeline', 'scenes'):  # variables that the dataloaders have already copied
        cfg.pop(key, None)
    train_root = train_dataset_cfg.get('data_root')
    user_roots = {key: get_user_value(dataset_cfg, 'data_root') for key, dataset_cfg in dataset_cfgs.items()}
    apply_dataset_overrides(cfg)
    # DATA replaces only the training root and the roots that equal it.
    for key, root in user_roots.items():
        if root and root != train_root:
            dataset_cfgs[key].data_root = os.path.abspath(root)
            dataset_cfgs[key].pop('more_roots', None)


def _apply_options(cfg: Config, options: TrainOptions) -> None:
    """Write the options into ``cfg`` as user-set values, which ``fill_defaults`` never overwrites."""
    randomness = cfg.setdefault('randomness', dict(seed=None))
    if options.seed is not None:
        cfg.randomness = dict(randomness, seed=options.seed)
    if options.batch_size:
        cfg.train_dataloader.batch_size = options.batch_size
    if options.lr:
        cfg.optim_wrapper.optimizer.lr = options.lr
        cfg.auto_scale_lr.enable = False
    if options.flip is False:
        disable_horizontal_flip(cfg.train_dataloader)
        cfg.model.test_cfg.flip = False
    if options.early_stop:
        hook_cfg = dict(type='cornernet_mmdet.EarlyStoppingHook', monitor='coco/bbox_mAP', min_delta=1e-6)
        cfg.default_hooks.early_stopping = dict(hook_cfg, patience=options.early_stop, strict=True)
    if options.tensorboard:
        add_tensorboard_backend(cfg)


def _fill_workers(dataloader_cfg: ConfigDict, gpu_count: int) -> None:
    core_count = count_usable_cores()
    worker_count = core_count // gpu_count - 1 if gpu_count else core_count // _CORES_PER_CPU_WORKER
    if get_user_value(dataloader_cfg, 'persistent_workers'):  # DataLoader rejects this with num_workers=0
        worker_count = max(worker_count, 1)
    fill_defaults(dataloader_cfg, num_workers=min(max(worker_count, 0), _MAX_WORKERS))
    fill_defaults(dataloader_cfg, persistent_workers=dataloader_cfg.num_workers > 0)


def _fill_learning_rate(cfg: Config, global_batch_size: int, base_batch_size: int) -> None:
    """Multiply the default ``lr`` by ``min(sqrt(global_batch_size / base_batch_size), _MAX_LR_FACTOR)``.

    If mmengine's ``auto_scale_lr`` is enabled, the scaling is left to it.
    """
    if cfg.auto_scale_lr.get('enable'):
        return
    optimizer_cfg = cfg.optim_wrapper.optimizer
    if 'lr' in optimizer_cfg:
        lr_factor = min(math.sqrt(global_batch_size / base_batch_size), _MAX_LR_FACTOR)
        fill_defaults(optimizer_cfg, lr=optimizer_cfg.lr * lr_factor)
    fill_defaults(cfg.auto_scale_lr, base_batch_size=global_batch_size)


def _fill_image_cache(dataset_cfg: ConfigDict) -> None:
    if dataset_cfg.type in ('cornernet_mmdet.LabelledImages', 'cornernet_mmdet.GeneratedScenes'):
        fill_defaults(dataset_cfg, cache_gib=_IMAGE_CACHE_GIB)


def _fill_validation_settings(cfg: Config, reader: DatasetReader) -> None:
    if isinstance(cfg.val_evaluator, dict) and cfg.val_evaluator['type'] == 'cornernet_mmdet.CocoMetric':
        fill_defaults(cfg.val_evaluator, best_score_thr=True)  # so that writing best.pth needs no second val pass
    fill_defaults(cfg.model.test_cfg, flip=False)
    if not reader.read_split('val').is_official:
        fill_defaults(cfg.model.test_cfg, max_per_img=reader.read_split('train').get_box_limit(get_tiling(cfg)))
