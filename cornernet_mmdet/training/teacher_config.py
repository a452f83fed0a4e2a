"""Validate ``--teacher`` and ``--teacher-images``, and add the distillation loss to a new run's config."""

from collections.abc import Callable
from pathlib import Path

from mmengine.config import Config

from ..annotations.annotation_table import match_classes
from ..annotations.dataset_reader import DatasetReader
from ..annotations.duplicates import find_duplicates
from ..annotations.fingerprints import get_fingerprints
from ..checkpoints.checkpoint import Checkpoint
from ..data.teacher_targets import count_labeled_repeats
from ..image_io.decoding import IMAGE_SUFFIXES
from ..models.distillation import find_distilled_level
from ..utils.config_search import get_type_name
from ..utils.errors import InputError, format_count, format_items
from ..utils.paths import list_files_recursive
from .options import TrainOptions

# The transforms that leave every pixel in place, or record its movement in ``homography_matrix``.
_TRACEABLE_TRANSFORMS = (
    *('LoadImageFromFile', 'LoadImage', 'LoadAnnotations', 'FilterAnnotations', 'Pad', 'PackDetInputs'),
    *('RandomScaledCrop', 'RandomCrop', 'RandomFlip', 'Resize', 'RandomResize', 'RandomChoiceResize'),
    *('ColourJitter', 'PhotoMetricDistortion', 'YOLOXHSVRandomAug', 'CutOut', 'RandomErasing'),
)


def list_unlabeled_images(
    directory: str | None, reader: DatasetReader, log: Callable[[str], object] = lambda message: None
) -> list[str]:
    """Return the readable images below ``directory``, except the dataset's own and copies of them.

    A copy of a val or test image would inflate the AP, and one of a training image would contradict its labels.
    """
    if directory is None:
        return []
    if not Path(directory).is_dir():
        raise InputError(f'--teacher-images must be a directory of images, got {directory}.')
    files = list(list_files_recursive(Path(directory)))
    # The images in a run directory are plots.
    run_directories = {file.parent for file in files if file.name == 'last_checkpoint'}
    image_files = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    paths = [str(file) for file in image_files if run_directories.isdisjoint(file.parents)]
    if not paths:
        raise InputError(f'--teacher-images {directory} contains no images.')
    is_readable = dict(zip(paths, map(bool, get_fingerprints(paths)), strict=True))
    readable_paths = [path for path in paths if is_readable[path]]
    if unreadable_paths := [path for path in paths if not is_readable[path]]:
        log(f'Skipping {format_count(len(unreadable_paths), "unreadable image")}: {format_items(unreadable_paths)}.')
    dataset_paths = [path for split in reader.splits for path in reader.read_full_split(split).paths]
    duplicates = find_duplicates(readable_paths, dataset_paths)
    if duplicates:
        log(f'Skipping {format_count(len(duplicates), "image")} of --teacher-images that the dataset also contains.')
    unlabeled_paths = [path for path in readable_paths if path not in duplicates]
    if not unlabeled_paths:
        raise InputError(
            f'--teacher-images {directory} adds no image: {len(duplicates)} of its {len(paths)} images are in the '
            f'dataset, and {len(unreadable_paths)} cannot be read.'
        )
    return unlabeled_paths


def apply_teacher(cfg: Config, options: TrainOptions) -> None:
    """Add the loss for ``options.teacher`` to ``cfg``, or remove the one that a saved config has from its own run."""
    cfg.train_dataloader.dataset.pop('teacher_targets', None)
    distillation_cfg = cfg.model.pop('distillation', None) or {}
    if not options.teacher:
        if options.teacher_images:
            raise InputError('--teacher-images needs --teacher, the checkpoint that labels them.')
        return
    if options.teacher.lower().endswith('.onnx'):
        raise InputError(
            f'--teacher cannot use the ONNX file {options.teacher}. Use the checkpoint that it was exported from.'
        )
    checkpoint = Checkpoint.read(options.teacher)
    shapes = checkpoint.build().get_feature_shapes()
    if not checkpoint.spec.tiling:
        cfg.model.distillation = dict(distillation_cfg, channels=shapes[find_distilled_level(shapes)].channels)
    if options.teacher_images:
        _check_teacher_classes(cfg, checkpoint)


def _check_teacher_classes(cfg: Config, checkpoint: Checkpoint) -> None:
    """Reject a teacher that lacks a class, whose objects in the unlabeled images would be trained as background."""
    classes = cfg.train_dataloader.dataset.metainfo.classes
    teacher_classes = list(checkpoint.spec.classes)
    matched_labels = set(match_classes(teacher_classes, classes))
    if missing_classes := [name for label, name in enumerate(classes) if label not in matched_labels]:
        raise InputError(
            f'--teacher-images needs a teacher that knows every class, but {checkpoint.path} lacks '
            f'{format_items(missing_classes, 10)}. It has {format_items(teacher_classes, 10)}.'
        )


def finish_teacher_config(cfg: Config, options: TrainOptions) -> None:
    """Use only the teacher's boxes if either model is tiled, and reject a training set that does not fit a teacher."""
    if cfg.model.get('tiling'):
        cfg.model.pop('distillation', None)
    if not cfg.model.get('distillation') and not options.teacher_images:
        raise InputError(
            'If the teacher or the new model is tiled, --teacher only labels images, so it needs --teacher-images.'
        )
    dataset_cfg = cfg.train_dataloader.dataset
    if get_type_name(dataset_cfg) != 'LabelledImages':
        raise InputError(f'--teacher needs a plain train_dataloader.dataset, got a {get_type_name(dataset_cfg)}.')
    for name in map(get_type_name, dataset_cfg.pipeline):
        if cfg.model.get('distillation') and name not in _TRACEABLE_TRANSFORMS:
            raise InputError(
                f"--teacher cannot apply the transform {name} to the teacher's features. "
                f'It supports {", ".join(_TRACEABLE_TRANSFORMS)}.'
            )


def count_epoch_images(reader: DatasetReader, options: TrainOptions) -> int:
    """Return the number of images in an epoch, including the unlabeled ones and the repeats of labeled ones."""
    labeled_count = len(reader.read_split('train').paths)
    unlabeled_count = len(list_unlabeled_images(options.teacher_images, reader))
    return labeled_count * count_labeled_repeats(labeled_count, unlabeled_count) + unlabeled_count
