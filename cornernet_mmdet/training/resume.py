"""Build the config that resumes a run, and reject options and data that differ from the run's."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..annotations.dataset_reader import DataPaths, DatasetReader
from ..checkpoints.migrations import migrate_config
from ..data.config_overrides import apply_dataset_overrides
from ..engine.hooks.checkpoint_hook import find_latest_checkpoint
from ..engine.hooks.data_digest_hook import read_split_version
from ..utils.errors import InputError, format_count
from ..utils.fileio import compute_file_digest
from .best_checkpoint import BEST_FILE
from .config_builder import add_tensorboard_backend, load_dataset_and_build_config, resolve_gpu_count, validate_dataset
from .options import TrainOptions

# The options that may differ from those with which the run started.
_CHANGEABLE_OPTIONS = ('gpus', 'batch_size', 'tensorboard', 'teacher_images')


def _load_saved_config(config_file: Path) -> Config:
    try:
        cfg = Config.fromfile(config_file)
    except ImportError as error:
        cause = error.__cause__ or error
        raise InputError(f'{config_file} requires a module that cannot be imported ({cause}). Add --import.') from None
    migrate_config(cfg, reset_resume=True)
    return cfg


def _get_saved_options(cfg: Config) -> TrainOptions:
    if 'request' not in cfg:  # tools/train.py started the run
        return TrainOptions(unlabelled=cfg.get('train_dataloader', {}).get('dataset', {}).get('unlabelled'))
    options = TrainOptions(**cfg.request)
    return replace(options, gpus=options.gpus or None)  # a run that started on a CPU may resume on a GPU


def _format_option(name: str, value: object) -> str:
    """Return an option as it is written on the command line."""
    if name == 'flip':
        return '--flip' if value else '--no-flip'
    option = f'--{name.replace("_", "-")}'
    if value is None:
        return f'no {option}'
    if isinstance(value, list):
        value = ' '.join(value)
    return f'{option} {value}'


def _check_options_unchanged(run_directory: Path, saved_options: TrainOptions, user_options: dict[str, Any]) -> None:
    for name, value in user_options.items():
        saved_value = getattr(saved_options, name)
        if name == 'flip' and saved_value is None:
            saved_value = True
        # The unlabeled images may move, but a run cannot gain them. The teacher's manifest has their digests.
        is_changeable = name in _CHANGEABLE_OPTIONS and (name != 'teacher_images' or saved_value)
        if not is_changeable and value != saved_value:
            raise InputError(
                f'The run in {run_directory} started with {_format_option(name, saved_value)}, '
                f'which --resume cannot change to {_format_option(name, value)}. Omit that option.'
            )


def _check_model_file_unchanged(config_file: Path, cfg: Config, model: str | None) -> None:
    """Compare the ``--model`` file with its saved digest. The run does not need the file, so it may be missing."""
    if not (model and cfg.get('model_digest') and Path(model).is_file()):
        return
    if compute_file_digest(model) != cfg.model_digest:
        raise InputError(
            f'{model} has changed since the run in {config_file.parent} started, and --resume cannot apply the change. '
            f'Omit --model to resume with {config_file}, or choose another --out.'
        )


def _check_dataset_unchanged(run_directory: Path, cfg: Config, reader: DatasetReader, options: TrainOptions) -> None:
    """Compare the number of datasets and the classes. ``DataDigestHook`` later compares the images and boxes."""
    dataset_cfg = cfg.train_dataloader.dataset
    saved_dataset_count = 1 + len(dataset_cfg.get('more_roots', ()))
    if len(reader.members) != saved_dataset_count:
        raise InputError(
            f'The run in {run_directory} started on {format_count(saved_dataset_count, "dataset")}, '
            f'but DATA has {len(reader.members)}. To train on other data, choose another --out.'
        )
    dataset_classes = validate_dataset(reader)
    saved_classes = list(dataset_cfg.metainfo.classes)
    config_selects_subset = options.has_config_file and set(saved_classes) <= set(dataset_classes)
    if dataset_classes != saved_classes and 'class_names' not in options.overrides and not config_selects_subset:
        raise InputError(
            f'The run in {run_directory} started on the classes {saved_classes}, but the data has {dataset_classes}.'
        )


def plan_resume(data: DataPaths, config_file: Path, options: TrainOptions) -> tuple[DatasetReader, Config]:
    """Return the dataset and the config with which a run continues. A run without a checkpoint is planned again.

    Args:
        data: The run's dataset, which may have moved.
        config_file: The config that the run saved in its directory.
        options: The options of this call. Those that are ``None`` take the run's values.
    """
    run_directory = config_file.parent
    cfg = _load_saved_config(config_file)
    has_saved_options = 'request' in cfg
    saved_options = _get_saved_options(cfg)
    user_options = {name: value for name, value in asdict(options).items() if value is not None}
    options = replace(saved_options, **user_options)
    checkpoint_path = find_latest_checkpoint(run_directory)
    if checkpoint_path is None:
        if not has_saved_options:
            raise InputError(f'{run_directory} contains no run to resume. Choose another --out.')
        if (run_directory / BEST_FILE).exists():
            raise InputError(
                f'The run in {run_directory} is finished, and has no checkpoint to resume from. Choose another --out.'
            )
        return load_dataset_and_build_config(data, options)

    if has_saved_options:
        _check_options_unchanged(run_directory, saved_options, user_options)
    _check_model_file_unchanged(config_file, cfg, user_options.get('model'))
    if options.teacher_images and not Path(options.teacher_images).is_dir():
        raise InputError(
            f'The run in {run_directory} trains on the images in {options.teacher_images}, which is not a directory. '
            'If they have moved, pass their path as --teacher-images.'
        )
    split_version = read_split_version(checkpoint_path)
    reader = DatasetReader(data, decode=True, unlabelled=options.unlabelled, split_version=split_version)
    _check_dataset_unchanged(run_directory, cfg, reader, options)

    saved_classes = list(cfg.train_dataloader.dataset.metainfo.classes)
    cfg.update(data_root=reader.data_root, class_names=saved_classes, unlabelled=reader.unlabelled)
    apply_dataset_overrides(cfg)
    changed_options = {name: getattr(options, name) for name in _CHANGEABLE_OPTIONS}
    changed_options['gpus'] = resolve_gpu_count(options.gpus)
    cfg.request = asdict(replace(saved_options if has_saved_options else options, **changed_options))
    if 'batch_size' in user_options:
        cfg.train_dataloader.batch_size = options.batch_size
    if options.tensorboard:
        add_tensorboard_backend(cfg)
    return reader, cfg
