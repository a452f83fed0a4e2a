"""Execute one run: build and save its config, train, and write ``best.pth``, the plots and the report."""

import shutil
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..annotations.annotation_table import AnnotationTable
from ..annotations.dataset_reader import DataPaths, DatasetReader
from ..data.block_cache import BLOCK_DIRECTORY
from ..data.flip_config import has_horizontal_flip
from ..data.size_config import get_crop_size, get_test_size, get_tiling
from ..engine.work_dir import WorkDir
from ..models.backbones.pretrained import fetch_pretrained_file
from ..spec import MAX_SIDE
from ..utils.errors import InputError, SignalExit, format_count
from ..utils.fileio import atomic_write
from ..utils.logging import logger
from .auto_size import compute_small_side_ratio, get_native_size
from .auto_tiling import compute_small_side
from .best_checkpoint import BEST_FILE, write_best_checkpoint
from .config_builder import load_dataset_and_build_config, resolve_gpu_count
from .curves import read_training_curves
from .launcher import SetupError, launch_training
from .options import TrainOptions
from .plots import write_plots
from .process_state import preserve_process_state
from .report_data import delete_report_data
from .resume import plan_resume
from .run_report import write_run_report
from .teacher_pass import TEACHER_DIRECTORY, delete_teacher_features, link_teacher_outputs, prepare_teacher_outputs

# A timed run logs a warning if it takes longer than this multiple of its time limit.
_MAX_DURATION_RATIO = 1.1
# mmengine names a log directory by its timestamp, YYYYMMDD_HHMMSS.
_LOG_DIRECTORY_PATTERN = '[0-9]' * 8 + '_' + '[0-9]' * 6
_LENGTH_UNITS = dict(minutes='minute', max_epochs='epoch', max_iters='step')


def _log_dataset_summary(reader: DatasetReader, cfg: Config) -> None:
    train_count = len(reader.read_split('train').paths)
    val_count = len(reader.read_split('val').paths)
    class_names = ', '.join(cfg.train_dataloader.dataset.metainfo.classes)
    logger.info(f'{format_count(train_count, "training image")}, {val_count} for validation; classes: {class_names}')
    for warning in reader.collect_warnings():
        logger.warning(warning)
    if reader.uses_holdout:
        logger.info(f'There is no separate val split, so training holds out {format_count(val_count, "image")}.')
    skipped_count = sum(reader.read_full_split(split).skipped.total() for split in reader.splits if split != 'test')
    if skipped_count:
        skipped_boxes = format_count(skipped_count, 'unusable box', 'unusable boxes')
        logger.warning(f'Skipping {skipped_boxes}; `cornernet check` lists the reasons.')


def _format_scale(cfg: Config, train_table: AnnotationTable) -> list[str]:
    """Describe how images are scaled, and how large that makes a small object."""
    if tiling := get_tiling(cfg):
        settings = [
            f'magnification {tiling.magnification:.3g}',
            f'tiles of {tiling.size} on {format_count(tiling.levels, "level")}',
        ]
        small_side = tiling.magnification * compute_small_side(train_table)
    else:
        image_size = get_test_size(cfg)
        settings = [f'long side {image_size or "native"}']
        long_side = image_size or min(get_native_size(train_table), MAX_SIDE)
        small_side = long_side * compute_small_side_ratio(train_table)
    return [*settings, f'small objects of {small_side:.0f} pixels']


def _format_run_summary(cfg: Config, reader: DatasetReader) -> str:
    """Return one line with the model, the device and the main settings of a run."""
    settings = _format_scale(cfg, reader.read_split('train'))
    if crop_size := get_crop_size(cfg):
        settings.append(f'crops of {crop_size}')
    settings.append('with flips' if has_horizontal_flip(cfg) else 'no flips')
    settings.append(f'batch {cfg.train_dataloader.batch_size}')
    length_key = next(key for key in _LENGTH_UNITS if cfg.train_cfg.get(key))
    settings.append(format_count(cfg.train_cfg[length_key], _LENGTH_UNITS[length_key]))
    device = f'{cfg.request.gpus} GPU(s)' if cfg.request.gpus else 'the CPU'
    return f'Model {cfg.request.model or "as configured"} on {device}: {", ".join(settings)}'


def _log_metrics(best_path: Path, metrics: dict[str, Any], val_count: int) -> None:
    logger.info(f'{best_path}: val AP {metrics["AP"]:.1%}, AP50 {metrics["AP50"]:.1%}')
    if metrics['images'] < val_count:
        logger.info(
            f'This AP is for {metrics["images"]} of the {val_count} val images. '
            'For the AP on all of them, run `cornernet evaluate`.'
        )


def _warn_if_over_time_limit(limit_minutes: float, start_time: float) -> None:
    elapsed_minutes = (time.time() - start_time) / 60
    if elapsed_minutes > _MAX_DURATION_RATIO * limit_minutes:
        logger.warning(
            f'The run took {elapsed_minutes:.2g} minutes, because --minutes {limit_minutes:g} is too short on this '
            'machine to read the data, train ten steps and validate on all val images.'
        )


def _fetch_backbone_weights(cfg: Config) -> None:
    init_cfg = cfg.model.backbone.get('init_cfg')
    if isinstance(init_cfg, dict) and init_cfg.get('type') == 'Pretrained' and not cfg.get('load_from'):
        fetch_pretrained_file(str(init_cfg.get('checkpoint')))


def _restore_work_dir(work_dir: WorkDir, previous_config: bytes | None) -> None:
    """Undo the writes of a run that failed to start, so that the corrected command can use the same directory.

    Args:
        work_dir: The locked run directory.
        previous_config: The earlier content of its config file, or ``None`` for a new run.
    """
    if previous_config is not None:
        with atomic_write(work_dir.config_file) as temporary_path:
            temporary_path.write_bytes(previous_config)
        return
    work_dir.config_file.unlink()
    delete_report_data(work_dir.path)
    for name in (TEACHER_DIRECTORY, BLOCK_DIRECTORY):
        shutil.rmtree(work_dir.path / name, ignore_errors=True)
    for log_directory in work_dir.path.glob(_LOG_DIRECTORY_PATTERN):
        shutil.rmtree(log_directory)


def _write_outputs(run_directory: Path, reader: DatasetReader, cfg: Config) -> dict[str, Any]:
    """Write the plots, ``best.pth`` and the report, and return the validation metrics of ``best.pth``."""
    device = 'cuda' if cfg.request.gpus else 'cpu'
    curves = read_training_curves(run_directory)
    write_plots(run_directory, curves)
    metrics = write_best_checkpoint(run_directory, reader, device)
    write_run_report(run_directory, reader, _format_run_summary(cfg, reader), curves, device)
    return metrics


def run_training(data: DataPaths, run_directory: Path, options: TrainOptions, start_time: float) -> Path:
    """Resume the run in ``run_directory``, or start one if there is none, and return the path of ``best.pth``.

    Args:
        data: One or more datasets.
        run_directory: The directory for the config, the checkpoints, the logs and the report.
        options: The options of the run.
        start_time: The ``time.time()`` from which ``options.minutes`` counts.
    """
    work_dir = WorkDir(run_directory)
    with ExitStack() as stack:
        stack.enter_context(preserve_process_state(resolve_gpu_count(options.gpus)))
        if work_dir.config_file.exists():
            stack.enter_context(work_dir.lock())
            reader, cfg = plan_resume(data, work_dir.config_file, options)
            previous_config = work_dir.config_file.read_bytes()
        else:
            # Locking creates the directory, so it comes last: invalid data or a failed download must not leave one.
            reader, cfg = load_dataset_and_build_config(data, options)
            _fetch_backbone_weights(cfg)
            stack.enter_context(work_dir.lock())
            if work_dir.config_file.exists():
                raise InputError(f'Another training has written to {run_directory} meanwhile. Choose another --out.')
            previous_config = None
        _log_dataset_summary(reader, cfg)
        logger.info(_format_run_summary(cfg, reader))
        link_teacher_outputs(cfg, run_directory)
        work_dir.save_command_config(cfg)
        try:
            prepare_teacher_outputs(cfg, reader, run_directory, start_time)
            launch_training(work_dir.config_file.absolute(), cfg.request.gpus, start_time)
            metrics = _write_outputs(run_directory, reader, cfg)
            delete_teacher_features(cfg, run_directory)
        except SetupError:
            _restore_work_dir(work_dir, previous_config)
            raise
        except SignalExit as signal_exit:
            logger.info('Stopped. To continue, run the same command with --resume.')
            if signal_exit.code == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None  # what a script or a notebook expects after Ctrl-C
            raise
    best_path = run_directory / BEST_FILE
    _log_metrics(best_path, metrics, len(reader.read_split('val').paths))
    if options.minutes:
        _warn_if_over_time_limit(options.minutes, start_time)
    return best_path
