"""``train()``, which ``cornernet train`` calls. It checks the output directory before it imports torch."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..utils.errors import InputError
from ..utils.fileio import RUN_CONFIG_FILE, RUN_LOCK_FILE, TEMPORARY_FILE_PATTERN, lock_output_directory


def train(
    data: Path | str | Sequence[Path | str],
    out: Path | str,
    *,
    model: Path | str | None = None,
    weights: Path | str | None = None,
    teacher: Path | str | None = None,
    teacher_images: Path | str | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    early_stop: int | None = None,
    batch_size: int | None = None,
    size: int | None = None,
    lr: float | None = None,
    flip: bool | None = None,
    gpus: int | None = None,
    seed: int | None = None,
    unlabelled: str | None = None,
    tensorboard: bool = False,
    set: Mapping[str, Any] | Iterable[str] | None = None,
    resume: bool = False,
) -> Path:
    """Train a model, and return the path of its ``best.pth``. Options that are ``None`` are chosen automatically.

    Args:
        data: A dataset in any supported format, or a list of datasets to merge.
        out: A new or empty directory for the run.
        model: The name of a preset, or a config file that inherits from one.
        weights: A checkpoint to fine-tune. It determines the network.
        teacher: A checkpoint whose features the model learns to predict, in addition to the labels.
        teacher_images: A directory of unlabeled images, which ``teacher`` labels for training.
        epochs: The number of passes over the training images.
        minutes: The wall-clock time for this call, instead of ``epochs``. The schedule is scaled to it.
        early_stop: End the run after this many validations without a better AP.
        batch_size: The number of images per step and process.
        size: The long side to which images are resized. Above 2,048, they are then tiled.
        lr: The learning rate.
        flip: ``False`` disables horizontal flips, for classes that depend on left and right.
        gpus: The number of GPUs; 0 trains on the CPU.
        seed: The random seed. On a CPU, the same seed gives the same weights.
        unlabelled: How to treat images without an annotation file: ``'background'`` or ``'skip'``.
        tensorboard: Whether to also write TensorBoard logs.
        set: Config overrides, as a dict such as ``{'model.test_cfg.max_per_img': 300}`` or as ``KEY=VALUE`` strings.
        resume: Whether to resume the run in ``out``, if there is one.
    """
    start_time = time.time()
    run_directory = Path(out).expanduser()
    _check_run_directory(run_directory, resume)
    for option, path in dict(weights=weights, model=model).items():
        if str(path).lower().endswith('.safetensors'):
            raise InputError(
                f"--{option} does not accept a backbone's weights. Use --set model.backbone.init_cfg.checkpoint={path}"
            )
    from ..training.options import TrainOptions
    from ..training.overrides import format_overrides

    if model and str(model).endswith('.py'):
        model = _resolve_path(model)
    options = TrainOptions(
        model=str(model) if model else None,
        weights=_resolve_path(weights) if weights else None,
        teacher=_resolve_optional_path('teacher', teacher),
        teacher_images=_resolve_optional_path('teacher_images', teacher_images),
        epochs=epochs,
        minutes=minutes,
        early_stop=early_stop,
        batch_size=batch_size,
        size=size,
        lr=lr,
        flip=flip,
        gpus=gpus,
        seed=seed,
        unlabelled=str(unlabelled) if unlabelled else None,
        tensorboard=True if tensorboard else None,  # None keeps the setting of a resumed run
        set=format_overrides(set),
    )
    from ..training.workflow import run_training  # imports torch, so invalid options are rejected first

    return run_training(data, run_directory, options, start_time)


def _resolve_path(path: Path | str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _resolve_optional_path(name: str, path: Path | str | None) -> str | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or path == '':
        raise InputError(f'{name} must be one path, got {path!r}.')
    return _resolve_path(path)


def _check_run_directory(directory: Path, resume: bool) -> None:
    """Raise ``InputError`` if ``directory`` is locked, or contains anything other than a run to resume."""
    if (directory / RUN_LOCK_FILE).is_file():
        # WorkDir takes this lock for the run, but importing it would load torch.
        with lock_output_directory(directory / RUN_LOCK_FILE, 'training'):
            pass
    has_run = (directory / RUN_CONFIG_FILE).is_file()
    if has_run and resume:
        return
    has_files = any(
        not path.match(TEMPORARY_FILE_PATTERN) and path.name != RUN_LOCK_FILE for path in directory.glob('*')
    )
    if has_files or directory.is_file():
        hint = 'Add --resume, or choose another --out.' if has_run else 'Choose another --out.'
        raise InputError(f'{directory} already exists and is not empty. {hint}')
