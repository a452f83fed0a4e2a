"""The implementation of ``cornernet predict``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..inference.detector import Detector
from ..inference.input_files import InputFile, find_inputs
from ..inference.pipeline import PredictionPipeline
from ..inference.predictor import log_tiling
from ..inference.stream_source import DEFAULT_TIMEOUT
from ..inference.thresholds import ScoreThreshold
from ..inference.writers.annotator import Annotator
from ..inference.writers.auto_labeling import AutoLabeler
from ..inference.writers.dataset import DatasetWriter, check_dataset_directory
from ..inference.writers.jobs import check_record_files, choose_stream_directory, plan_jobs
from ..utils.errors import InputError, SignalExit, format_count, format_items
from ..utils.fileio import lock_output_directory
from ..utils.logging import logger
from ..utils.out_of_memory import explain_out_of_memory
from ..utils.output_manifest import MANIFEST_FILE, OutputManifest


@dataclass(frozen=True)
class PredictOptions:
    """The command-line options of ``cornernet predict``."""

    score_thr: ScoreThreshold | None = None
    tile: bool | None = None
    classes: Sequence[str] | None = None  # each item is a class name or a comma-separated list of names
    max_boxes: int | None = None
    explain: bool = False
    label_format: str | None = None  # --format: write a dataset instead of annotated copies
    frame_step: int = 1  # --every: the stride between the predicted video frames
    write_copies: bool = True  # False for --no-pictures
    device: str | None = None
    size: int | None = None
    flip: bool | None = None
    timeout: float = DEFAULT_TIMEOUT


def predict_files(model: Path, inputs: Sequence[Path | str], out: Path, options: PredictOptions) -> bool:
    """Write annotated copies and ``predictions.json``, or a dataset, to the directory ``out``.

    Returns:
        Whether every input was processed without an error.
    """
    _check_options(options)
    listing = find_inputs(inputs, out, options.timeout)
    if listing.files and listing.files[0].stream and not options.label_format:
        out = choose_stream_directory(out, listing.files[0])
    lock_path = out / f'{MANIFEST_FILE}.lock'
    if options.label_format:
        check_dataset_directory(out, lock_path)
    else:
        check_record_files(OutputManifest(out), listing.files)
    detector = Detector(model, options.device, size=options.size, flip=options.flip)
    log_tiling(detector.spec, options.tile)
    if options.explain and not detector.backend.has_heatmaps:
        raise InputError(f'--explain needs a checkpoint, but {model} outputs only boxes and no heatmaps.')
    classes = _parse_class_names(options.classes, detector.classes) if options.classes else None
    pipeline = PredictionPipeline(detector, options.score_thr, options.tile, classes, options.max_boxes)
    errors = []

    def report_error(message: str) -> None:
        errors.append(message)
        logger.error(message)

    for message in listing.errors:
        report_error(message)
    if listing.unsupported_files:
        logger.warning(f'Skipping files that are not images or videos: {format_items(listing.unsupported_files, 10)}.')
    with lock_output_directory(lock_path, 'prediction'), explain_out_of_memory():
        if options.label_format:
            check_dataset_directory(out, lock_path)  # another run may have written to it before the lock was acquired
            writer = DatasetWriter(out, options.label_format, detector.classes)
            _write_dataset(pipeline, listing.files, writer, options, report_error)
        else:
            _write_annotated_copies(pipeline, listing.files, OutputManifest(out), options, report_error)
    return not errors


def _check_options(options: PredictOptions) -> None:
    if options.label_format and options.explain:
        raise InputError('--explain cannot be combined with --format: its heatmap images do not belong in a dataset.')
    if not options.write_copies and (options.explain or options.label_format):
        raise InputError('--no-pictures writes no images, so it cannot be combined with --explain or --format.')


def _parse_class_names(arguments: Sequence[str], model_classes: Sequence[str]) -> list[str]:
    """Split each ``--classes`` argument at commas, unless the entire argument is a class name."""
    class_names = []
    for argument in arguments:
        names = [name for name in argument.split(',') if name.strip()]
        if argument in model_classes or not names:
            class_names.append(argument)
        else:
            class_names += names
    return class_names


def _log_tiled_files(tiled_files: set[str], pipeline: PredictionPipeline, options: PredictOptions) -> None:
    if tiled_files and not options.tile and not pipeline.predictor.spec.tiling:
        logger.info(
            f'Tiled because they are much larger than the training images: {format_items(sorted(tiled_files))}.'
        )


def _write_annotated_copies(
    pipeline: PredictionPipeline,
    files: Sequence[InputFile],
    manifest: OutputManifest,
    options: PredictOptions,
    on_error: Callable[[str], None],
) -> None:
    jobs = plan_jobs(files, manifest, options.explain)
    annotator = Annotator(pipeline, jobs, manifest, options.explain, options.write_copies)
    try:
        annotator.run_jobs(on_error, options.frame_step)
    except (SignalExit, KeyboardInterrupt):
        if annotator.has_records:
            progress = f'the first {annotator.finished_file_count} of {len(files)} files'
            if files[0].stream:
                progress = format_count(annotator.image_count, 'frame')
            logger.warning(f'Stopped. {annotator.predictions_path} has {progress}.')
        raise
    _log_tiled_files(annotator.tiled_files, pipeline, options)
    box_count_text = format_count(annotator.box_count, 'box', 'boxes')
    summary = f'{box_count_text} in {annotator.finished_file_count} of {format_count(len(files), "file")}'
    if files[0].stream:
        summary = f'{box_count_text} in {format_count(annotator.image_count, "frame")}'
    if annotator.has_records:
        logger.info(f'{summary}: {annotator.predictions_path}')
    else:
        logger.info(f'{summary}; nothing was written.')


def _write_dataset(
    pipeline: PredictionPipeline,
    files: Sequence[InputFile],
    writer: DatasetWriter,
    options: PredictOptions,
    on_error: Callable[[str], None],
) -> None:
    labeler = AutoLabeler(pipeline, writer, options.frame_step)
    try:
        labeler.label_files(files, on_error)
    except (SignalExit, KeyboardInterrupt, OSError):
        if writer.annotations:
            logger.warning(f'Stopped. {writer.directory} is a dataset of the first {len(writer.annotations)} images.')
        raise
    _log_tiled_files(labeler.tiled_files, pipeline, options)
    box_counts = [len(annotation.shapes) for annotation in writer.annotations]
    summary = f'{format_count(sum(box_counts), "box", "boxes")} in {format_count(len(box_counts), "image")}'
    if box_counts:
        logger.info(f'{summary} ({box_counts.count(0)} without boxes): {writer.directory}')
    else:
        logger.info(f'{summary}; nothing was written.')
