"""``evaluate()``, which ``cornernet evaluate`` calls."""

from pathlib import Path
from typing import Any

from ..annotations.annotation_table import AnnotationTable
from ..annotations.data_profile import find_unseen_image_indices
from ..annotations.dataset_reader import DataPaths, DatasetReader
from ..annotations.formats.splits.names import find_split_in_path
from ..evaluation.evaluator import predict_split, summarize_evaluation, warn_about_missed_classes
from ..evaluation.report.html_writer import check_report_directory, write_report
from ..evaluation.report.model_section import build_model_section
from ..inference.detector import Detector
from ..inference.predictor import log_tiling
from ..inference.thresholds import ScoreThreshold
from ..utils.errors import InputError
from ..utils.logging import logger
from ..utils.out_of_memory import explain_out_of_memory


def evaluate(
    model: Path | str | Detector,
    data: DataPaths,
    split: str = 'val',
    tile: bool | None = None,
    unlabelled: str | None = None,
    out: Path | str | None = None,
    *,
    score_thr: ScoreThreshold | None = None,
    device: object = None,
    size: int | None = None,
    flip: bool | None = None,
) -> dict[str, Any]:
    """Compute COCO AP and the causes of errors, and return the dict that ``cornernet evaluate --json`` prints.

    Args:
        model: A checkpoint, an ONNX file or a ``Detector``.
        data: A dataset, or a list of the datasets that were merged for training.
        split: ``'train'``, ``'val'`` or ``'test'``. If the dataset has no val split, ``'val'`` selects images that
            the model was not trained on.
        tile: Whether to predict in tiles. By default, only images much larger than the training images are tiled.
        unlabelled: How to treat images without an annotation file: ``'background'`` or ``'skip'``. The default
            depends on the annotation format.
        out: A directory to write ``report.html`` into.
        score_thr: The threshold for precision, recall and the error counts, or a mapping from classes to theirs. The
            default is the model's threshold. AP does not depend on it.
        device: The argument of ``Detector``, for a ``model`` that is a file.
        size: The argument of ``Detector``, for a ``model`` that is a file.
        flip: The argument of ``Detector``, for a ``model`` that is a file.

    Returns:
        AP from 0 to 1; precision, recall and error counts at ``score_thr``; the threshold with the best F1; and the
        likely label errors.
    """
    output_directory = None if out is None else Path(out).expanduser()
    if output_directory:
        check_report_directory(output_directory, 'evaluate')
    if not isinstance(model, Detector):
        detector = Detector(model, device, size=size, flip=flip)
    elif (device, size, flip) == (None, None, None):
        detector = model
    else:
        raise InputError('model is a Detector, so pass device, size and flip to Detector instead of evaluate.')
    reader = DatasetReader(data, unlabelled=unlabelled, split_version=detector.spec.split_version)
    canonical_split = find_split_in_path(split)
    annotations = reader.read_full_split(split) if canonical_split == 'train' else reader.read_split(split)
    if canonical_split == 'val' and reader.uses_holdout:
        annotations = _select_holdout(reader, detector)
    # collect_warnings() reads every split, and COCO's train file is slow to read.
    warnings = annotations.warnings if annotations.is_official else reader.collect_warnings()
    for warning in warnings:
        logger.warning(warning)
    log_tiling(detector.spec, tile)
    with explain_out_of_memory():
        evaluation = predict_split(detector, annotations, tile, score_thr)
    summary = summarize_evaluation(evaluation)
    warn_about_missed_classes(summary)
    if output_directory:
        section = build_model_section(evaluation, summary, canonical_split or split, detector.spec.pixel_range)
        # A file is named by its last two path components, such as run/best.pth.
        model_name = 'A model' if isinstance(model, Detector) else '/'.join(Path(model).absolute().parts[1:][-2:])
        report_path = write_report(output_directory, 'evaluate', f'{model_name} on {reader.name}', model=section)
        logger.info(f'Report: {report_path}')
    return summary


def _select_holdout(reader: DatasetReader, detector: Detector) -> AnnotationTable:
    """Return the images to evaluate on, for a dataset without a val split.

    If the model was trained on a superset or subset of the dataset, its holdout differs from that of ``reader``. All
    images that the model was not trained on are then used.
    """
    holdout = reader.read_split('val')
    holdout.raise_errors()
    if len(find_unseen_image_indices(holdout, detector.spec.profile)) == len(holdout.paths):
        logger.info(
            f'{reader.path} has no val split; evaluating on the images that training holds out. '
            'To evaluate on all images, use --split train.'
        )
        return holdout
    annotations = reader.read_full_split('train')
    untrained_images = annotations.select_images(find_unseen_image_indices(annotations, detector.spec.profile))
    if not untrained_images.count_objects_by_class():
        raise InputError(
            f'{reader.path} has no val split, and the model was trained on all of its annotated images. '
            'To evaluate on those, use --split train.'
        )
    logger.info(f'{reader.path} has no val split; evaluating on the images that the model was not trained on.')
    return untrained_images
