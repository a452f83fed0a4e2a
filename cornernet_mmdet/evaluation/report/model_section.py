"""The variables of the template ``model.html``: a model's accuracy and errors on one split."""

import heapq
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...annotations.annotation_table import AnnotationTable
from ...spec import PixelRange
from ..matching import UNPAIRED, EvaluationResult, ImageMatches
from .figures import (
    BoxOverlay,
    Chart,
    Series,
    build_chart,
    build_figure,
    get_css_color,
    make_path_formatter,
    try_read_image,
)

_MAX_WORST_IMAGES = 12
_WORST_IMAGE_SIDE = 640
_MAX_LABEL_ERRORS = 24
_LABEL_ERROR_SIDE = 320
# A label error is shown in a square crop: _CROP_SCALE times the long side of its boxes, at least _MIN_CROP_SIDE pixels.
_CROP_SCALE = 2.2
_MIN_CROP_SIDE = 96
_MAX_PR_CURVES = 10
_MAX_CONFUSION_CLASSES = 25
# At full brightness, the class colors have too little contrast on a white background.
_LINE_BRIGHTNESS = 0.8


def _build_pr_chart(evaluation: EvaluationResult, summary: dict[str, Any]) -> Chart:
    """Plot precision against recall at IoU 0.5, for the most frequent classes and the mean of all."""
    class_names = evaluation.annotations.classes
    precision = evaluation.precision[0, ..., 0]  # [recall, class]
    recall = np.linspace(0, 1, len(precision))
    object_counts = {class_names.index(name): metrics['boxes'] for name, metrics in summary['classes'].items()}
    frequent_labels = heapq.nlargest(_MAX_PR_CURVES, object_counts, lambda label: object_counts[label])
    series: list[Series] = [
        (class_names[label], get_css_color(label, _LINE_BRIGHTNESS), recall, precision[:, label])
        for label in sorted(frequent_labels)
    ]
    if len(object_counts) > 1:
        series.append(('mean of all classes', 'currentColor', recall, precision[:, list(object_counts)].mean(1)))
    return build_chart('recall', 'precision', series, axis_max=1)


def _build_threshold_chart(evaluation: EvaluationResult, object_count: int) -> Chart:
    """Plot precision, recall and F1 against the score threshold."""
    scores, is_true_positive = evaluation.rank_predictions()
    thresholds = np.linspace(0, 1, 101)
    prediction_counts = np.searchsorted(-scores, -thresholds, 'right')
    true_positive_counts = np.concatenate([[0], is_true_positive.cumsum()])[prediction_counts]
    precision = np.where(prediction_counts, true_positive_counts / prediction_counts.clip(1), np.nan)
    series = [
        ('precision', '#2b7bd6', thresholds, precision),
        ('recall', '#e07b00', thresholds, true_positive_counts / object_count),
        ('F1', 'currentColor', thresholds, 2 * true_positive_counts / (prediction_counts + object_count)),
    ]
    return build_chart('score threshold', 'value', series, axis_max=1)


def _build_confusion_table(evaluation: EvaluationResult) -> dict[str, Any]:
    """Tabulate the classes with the most errors, then all other classes as one, and last the unpaired boxes."""
    cell_counts = evaluation.compute_confusion_matrix()
    error_counts = Counter[int]()
    for (annotated_label, predicted_label), count in cell_counts.items():
        error_count = 0 if annotated_label == predicted_label else count
        for label in (annotated_label, predicted_label):
            if label != UNPAIRED:
                error_counts[label] += error_count
    shown_labels = sorted(label for label, _ in error_counts.most_common(_MAX_CONFUSION_CLASSES))
    class_names = [evaluation.annotations.classes[label] for label in shown_labels]
    is_truncated = len(error_counts) > len(shown_labels)
    if is_truncated:
        class_names.append('all other classes')
    index_by_label = {label: index for index, label in enumerate(shown_labels)} | {UNPAIRED: len(class_names)}
    matrix = np.zeros((len(class_names) + 1, len(class_names) + 1), int)
    for label_pair, count in cell_counts.items():
        row, column = (index_by_label.get(label, len(shown_labels)) for label in label_pair)
        matrix[row, column] += count
    return dict(class_names=class_names, rows=matrix.tolist(), is_truncated=is_truncated)


def _build_match_overlays(annotations: AnnotationTable, matches: ImageMatches) -> list[BoxOverlay]:
    """Return an image's objects and predictions with the errors first, which gives those priority in the figure."""
    error_overlays = []
    correct_overlays = []
    for row, is_detected in zip(matches.object_rows.tolist(), matches.is_detected, strict=True):
        box = annotations.boxes[row]
        if is_detected:
            correct_overlays.append(BoxOverlay(box, 'detected'))
        else:
            error_overlays.append(BoxOverlay(box, 'missed', annotations.classes[annotations.labels[row]]))
    for box, score, label, is_true_positive in zip(*matches.predictions, matches.is_true_positive, strict=True):
        if is_true_positive:
            correct_overlays.append(BoxOverlay(box, 'true-positive'))
        else:
            error_overlays.append(BoxOverlay(box, 'false-positive', f'{annotations.classes[label]} {score:.2f}'))
    return error_overlays + correct_overlays


def _build_worst_images(
    evaluation: EvaluationResult, pixel_range: PixelRange | None, format_path: Callable[[str], str]
) -> list[dict[str, Any]]:
    def compute_severity(image_index: int) -> float:
        """Multiply the error count by the error rate. The count alone would always select the most crowded images."""
        matches = evaluation.image_matches[image_index]
        return matches.error_count**2 / (matches.error_count + int(matches.is_detected.sum()))

    indices_with_errors = [index for index, matches in enumerate(evaluation.image_matches) if matches.error_count]
    worst_images = []
    for image_index in heapq.nlargest(_MAX_WORST_IMAGES, indices_with_errors, compute_severity):
        path = evaluation.annotations.paths[image_index]
        image = try_read_image(path, pixel_range)
        if image is None:
            continue
        matches = evaluation.image_matches[image_index]
        figure = build_figure(image, _build_match_overlays(evaluation.annotations, matches), _WORST_IMAGE_SIDE)
        worst_images.append(dict(path=format_path(path), figure=figure, matches=matches))
    return worst_images


def _compute_crop_box(boxes: NDArray[np.float64], image_size: tuple[int, ...]) -> list[int]:
    """Return a square around ``boxes`` as x1, y1, x2, y2, moved and clipped to fit ``image_size`` (width, height)."""
    top_left = boxes[:, :2].min(0)
    bottom_right = boxes[:, 2:].max(0)
    square_side = max(_CROP_SCALE * (bottom_right - top_left).max(), _MIN_CROP_SIDE)
    crop_size = np.minimum(square_side, image_size).astype(int)
    origin = ((top_left + bottom_right - crop_size) / 2).clip(0, image_size - crop_size).astype(int)
    return [*origin.tolist(), *(origin + crop_size).tolist()]


def _build_label_error_crops(
    label_errors: list[dict[str, Any]], pixel_range: PixelRange | None, format_path: Callable[[str], str]
) -> list[dict[str, Any]]:
    crops = []
    for label_error in label_errors[:_MAX_LABEL_ERRORS]:
        image = try_read_image(label_error['file'], pixel_range)
        if image is None:
            continue
        prediction = label_error['prediction']
        overlays = [BoxOverlay(prediction['box'], 'false-positive', f'{prediction["name"]} {prediction["score"]:.2f}')]
        if annotation := label_error['label']:
            overlays.append(BoxOverlay(annotation['box'], 'missed', annotation['name']))
        crop_box = _compute_crop_box(np.array([overlay.box for overlay in overlays]), image.shape[1::-1])
        figure = build_figure(image, overlays, _LABEL_ERROR_SIDE, crop_box)
        crops.append(dict(label_error, path=format_path(label_error['file']), figure=figure))
    return crops


def build_model_section(
    evaluation: EvaluationResult,
    summary: dict[str, Any],
    split: str,
    pixel_range: PixelRange | None,
    split_image_count: int = 0,
) -> dict[str, Any]:
    """Build the ``model`` argument of ``write_report``.

    Args:
        evaluation: The annotations and predictions.
        summary: The result of ``summarize_evaluation(evaluation)``.
        split: The name of the split.
        pixel_range: The range of values to scale high-bit-depth images from.
        split_image_count: The size of the full split, if ``evaluation`` covers only a subset of it.
    """
    format_path = make_path_formatter(evaluation.annotations.paths)
    return dict(
        summary=summary,
        split=split,
        split_image_count=split_image_count,
        pr_chart=_build_pr_chart(evaluation, summary),
        threshold_chart=_build_threshold_chart(evaluation, summary['boxes']),
        confusion=_build_confusion_table(evaluation),
        worst_images=_build_worst_images(evaluation, pixel_range, format_path),
        label_errors=_build_label_error_crops(summary['suspects'], pixel_range, format_path),
    )
