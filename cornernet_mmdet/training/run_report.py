"""Write the ``report.html`` of a finished run."""

from pathlib import Path
from typing import Any

from ..annotations.dataset_reader import DatasetReader
from ..annotations.statistics import summarize_dataset
from ..checkpoints.checkpoint import Checkpoint
from ..engine.hooks.spec_hook import VALIDATION_KEY
from ..evaluation.average_precision import average_valid_entries
from ..evaluation.evaluator import predict_split, summarize_evaluation, warn_about_missed_classes
from ..evaluation.matching import EvaluationResult
from ..evaluation.report.data_section import build_data_section
from ..evaluation.report.figures import BoxOverlay, Chart, Figure, build_chart, build_figure, get_css_color
from ..evaluation.report.html_writer import REPORT_FILE, check_report_directory, write_report
from ..evaluation.report.model_section import build_model_section
from ..inference.backends import DEFAULT_SCORE_THR
from ..inference.backends.pytorch import TorchBackend
from ..inference.detector import Detector
from ..utils.errors import InputError, format_items
from ..utils.logging import logger
from .best_checkpoint import BEST_FILE
from .curves import Curve, TrainingCurves
from .report_data import TrainingSample, delete_report_data, load_predictions, load_samples

_SAMPLE_FIGURE_SIZE = 320
_LINE_BRIGHTNESS = 0.8
_AP_TOLERANCE = 1e-3


def _evaluate_checkpoint(
    run_directory: Path, checkpoint: Checkpoint, reader: DatasetReader, device: str
) -> EvaluationResult:
    """Evaluate on the val split, from the predictions that were saved during training if they are usable."""
    spec = checkpoint.spec
    meta = checkpoint.content['meta']
    val_table = reader.read_split('val')
    saved_predictions = load_predictions(run_directory, meta.get('iter'))
    remapped_table = val_table.remap_classes(spec.classes)
    validated_indices = [index for index, image_id in enumerate(val_table.ids) if str(image_id) in saved_predictions]
    validated_table = remapped_table.select_images(validated_indices)
    if validated_table.count_objects_by_class():
        predictions = [saved_predictions[str(image_id)] for image_id in validated_table.ids]
        score_thr = spec.score_thr or DEFAULT_SCORE_THR
        result = EvaluationResult(validated_table, predictions, score_thr, remapped_table.get_box_limit())
        # The APs differ if the config pointed validation at other images that have the same ids.
        stored_ap = meta.get(VALIDATION_KEY, {}).get('AP', -1)
        if abs(average_valid_entries(result.precision[..., 0]) - stored_ap) < _AP_TOLERANCE:
            return result
    return predict_split(Detector(TorchBackend(checkpoint.build().to(device), spec)), val_table)


def _build_curve_chart(curves: list[Curve], y_label: str, y_factor: float = 1) -> Chart:
    series = [
        (curve.name, get_css_color(index, _LINE_BRIGHTNESS), curve.steps, [y_factor * value for value in curve.values])
        for index, curve in enumerate(curves)
    ]
    return build_chart('step', y_label, series)


def _build_sample_figure(sample: TrainingSample, classes: tuple[str, ...]) -> Figure:
    overlays = [
        BoxOverlay(box, 'plain', classes[int(label)], get_css_color(int(label)))
        for *box, label in sample.objects.tolist()
    ]
    return build_figure(sample.image, overlays, _SAMPLE_FIGURE_SIZE)


def _build_run_section(
    run_summary: str, curves: TrainingCurves, samples: list[TrainingSample], classes: tuple[str, ...]
) -> dict[str, Any]:
    return dict(
        plan=run_summary,
        loss_chart=_build_curve_chart(curves.losses, 'loss'),
        ap_chart=_build_curve_chart(curves.val_aps, 'percent', y_factor=100),
        samples=[_build_sample_figure(sample, classes) for sample in samples],
    )


def write_run_report(
    run_directory: Path, reader: DatasetReader, run_summary: str, curves: TrainingCurves, device: str
) -> None:
    """Write ``report.html`` and delete the temporary report data. Resuming a finished run keeps its report.

    Args:
        run_directory: The directory of the run, which contains ``best.pth``.
        reader: The dataset of the run.
        run_summary: One line that describes the run's settings.
        curves: The run's loss and AP curves.
        device: The device to predict on, if the saved predictions cannot be used.
    """
    report_path = run_directory / REPORT_FILE
    samples = load_samples(run_directory)
    if report_path.exists() and not samples:
        return
    checkpoint = Checkpoint.read(run_directory / BEST_FILE)
    result = _evaluate_checkpoint(run_directory, checkpoint, reader, device)
    summary = summarize_evaluation(result)
    warn_about_missed_classes(summary)
    if unverified_classes := [name for name in checkpoint.spec.classes if name not in summary['classes']]:
        logger.warning(f'The val split has no object of {format_items(unverified_classes, 10)}, so no AP covers them.')
    try:
        check_report_directory(run_directory, 'train')
    except InputError:
        logger.warning(f'{report_path} was not written by this command, so it is kept and no report is written.')
        return
    pixel_range = checkpoint.spec.pixel_range
    val_image_count = len(reader.read_split('val').paths)
    # Training does not use the test split, which may therefore be unreadable.
    dataset_summary = summarize_dataset(reader, [split for split in reader.splits if split != 'test'])
    written_path = write_report(
        run_directory,
        'train',
        f'Training on {reader.name} ({run_directory.absolute().name})',
        model=build_model_section(result, summary, 'val', pixel_range, val_image_count),
        run=_build_run_section(run_summary, curves, samples, checkpoint.spec.classes),
        data=build_data_section(reader, dataset_summary, pixel_range),
    )
    delete_report_data(run_directory)
    logger.info(f'Report: {written_path}')
