"""Runs a detector on a split, and summarizes its accuracy and errors."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..annotations.annotation_table import AnnotationTable, describe_unscored_classes
from ..image_io.decoding import read_image
from ..inference.detector import Detector
from ..inference.pipeline import PredictionPipeline
from ..inference.sources import InputImage
from ..inference.thresholds import ScoreThreshold, resolve_thresholds
from ..utils.box_predictions import BoxPredictions
from ..utils.errors import InputError, format_count, format_items
from ..utils.logging import logger, track_progress
from .average_precision import AREA_RANGES, average_valid_entries, compute_areas, find_best_f1_threshold
from .error_analysis import has_both_corners
from .label_errors import find_label_errors
from .matching import EvaluationResult

# COCO's bounds between small, medium and large, in square pixels.
_AREA_BOUNDS = (32**2, 96**2)
_MAX_MISSED_CLASS_LINES = 10


def predict_boxes(detector: Detector, annotations: AnnotationTable, tile: bool | None = None) -> EvaluationResult:
    """Predict on every image of ``annotations``, without a score threshold."""
    annotations.raise_errors()
    unscored_classes = annotations.find_classes_outside(detector.classes)
    annotations = annotations.remap_classes(detector.classes)
    if unscored_classes:
        logger.warning(describe_unscored_classes(unscored_classes))
    if not annotations.count_objects_by_class():
        raise InputError(
            f"{annotations.source} has no usable boxes of the model's classes {format_items(detector.classes, 10)}."
        )
    box_limit = annotations.get_box_limit()
    detector = detector.copy_with_box_limit(annotations.get_box_limit(detector.spec.tiling))

    def load_image(path: str) -> InputImage:
        read_pixels = functools.partial(read_image, path, detector.spec.pixel_range)
        return InputImage(read_pixels(), read_pixels, path)

    results = next(PredictionPipeline(detector, 0, tile).predict_sources([map(load_image, annotations.paths)]))
    predictions = []
    tiled_count = 0
    for _, (_, detections, _) in zip(track_progress(annotations.paths, 'Evaluating'), results, strict=True):
        tiled_count += detections.origin.tiled
        predictions.append(BoxPredictions(*detections[:3]))
    if tiled_count and not tile and not detector.spec.tiling:
        logger.info(
            f'{tiled_count} images were tiled, because they are much larger than the training images. '
            'Validation during training does not tile.'
        )
    return EvaluationResult(annotations, predictions, detector.score_thr, box_limit)


def _check_missed_corners(detector: Detector, evaluation: EvaluationResult) -> dict[int, bool]:
    """Rerun the images with ``no_box`` objects, and return whether both corners of each are detected, by row."""
    annotations = evaluation.annotations
    rows_by_path = defaultdict(list)
    for row, cause in evaluation.miss_causes.items():
        if cause == 'no_box':
            rows_by_path[annotations.paths[annotations.image_indices[row]]].append(row)
    corners_detected: dict[int, bool] = {}
    for path in track_progress(list(rows_by_path), 'Classifying misses'):
        heatmaps = detector.compute_heatmaps(read_image(path, detector.spec.pixel_range))
        corners_detected |= {row: has_both_corners(heatmaps, annotations.boxes[row]) for row in rows_by_path[path]}
    return corners_detected


def predict_split(
    detector: Detector, annotations: AnnotationTable, tile: bool | None = None, score_thr: ScoreThreshold | None = None
) -> EvaluationResult:
    """Predict on every image of ``annotations``, and inspect the heatmaps of missed objects if the backend has any."""
    thresholds = resolve_thresholds(score_thr, detector.classes, detector.score_thr)
    evaluation = predict_boxes(detector, annotations, tile)
    evaluation.class_thresholds = thresholds
    default_threshold = score_thr.get(None) if isinstance(score_thr, Mapping) else score_thr
    if default_threshold is not None:
        evaluation.score_thr = float(default_threshold)
    if detector.backend.has_heatmaps:
        evaluation.corners_detected = _check_missed_corners(detector, evaluation)
    return evaluation


def _compute_true_ratio(mask: NDArray[np.bool_]) -> float | None:
    return float(mask.mean()) if len(mask) else None


def _compute_metrics(
    precision: NDArray[np.float64], is_detected: NDArray[np.bool_], is_true_positive: NDArray[np.bool_]
) -> dict[str, Any]:
    """Compute the metrics of a subset, such as one class. The first axis of ``precision`` is the IoU threshold."""
    return dict(
        AP=average_valid_entries(precision),
        AP50=average_valid_entries(precision[0]),
        AP75=average_valid_entries(precision[5]),
        precision=_compute_true_ratio(is_true_positive),
        recall=_compute_true_ratio(is_detected),
        boxes=len(is_detected),
    )


def summarize_evaluation(evaluation: EvaluationResult) -> dict[str, Any]:
    """Return the dict that ``cornernet evaluate --json`` prints.

    It has AP from 0 to 1; precision, recall and error counts at ``score_thr``; the threshold with the best F1; and the
    suspected label errors.
    """
    annotations = evaluation.annotations
    image_matches = evaluation.image_matches
    precision = evaluation.precision
    object_rows = np.concatenate([matches.object_rows for matches in image_matches])
    is_detected = np.concatenate([matches.is_detected for matches in image_matches])
    is_true_positive = np.concatenate([matches.is_true_positive for matches in image_matches])

    object_labels = annotations.labels[object_rows]
    predicted_labels = np.concatenate([matches.predictions.labels for matches in image_matches])
    metrics_by_class = {
        annotations.classes[label]: _compute_metrics(
            precision[..., label, 0], is_detected[object_labels == label], is_true_positive[predicted_labels == label]
        )
        for label in np.unique(object_labels).tolist()
    }

    thresholds = evaluation.thresholds
    for label, best_threshold in evaluation.find_best_class_thresholds().items():
        is_default = thresholds[label] == np.float32(evaluation.score_thr)
        threshold = evaluation.score_thr if is_default else float(str(thresholds[label]))
        metrics_by_class[annotations.classes[label]].update(score_thr=threshold, best_score_thr=best_threshold)

    # Indices into AREA_RANGES, whose first entry is 'all'.
    object_ranges = 1 + np.digitize(compute_areas(annotations.boxes, annotations.areas)[object_rows], _AREA_BOUNDS)
    predicted_boxes = np.concatenate([matches.predictions.boxes for matches in image_matches])
    predicted_ranges = 1 + np.digitize(compute_areas(predicted_boxes), _AREA_BOUNDS)
    metrics_by_area = {
        AREA_RANGES[index]: _compute_metrics(
            precision[..., index], is_detected[object_ranges == index], is_true_positive[predicted_ranges == index]
        )
        for index in np.unique(object_ranges).tolist()
    }

    return dict(
        _compute_metrics(precision[..., 0], is_detected, is_true_positive),
        classes=metrics_by_class,
        sizes=metrics_by_area,
        images=len(annotations.paths),
        score_thr=evaluation.score_thr,
        errors=evaluation.count_miss_causes(),
        false_boxes=int((~is_true_positive).sum()),
        false_causes=evaluation.count_false_positive_causes(),
        best_score_thr=find_best_f1_threshold(*evaluation.rank_predictions(), len(object_rows)),
        suspects=[label_error.to_dict(annotations) for label_error in find_label_errors(evaluation)],
    )


def warn_about_missed_classes(summary: dict[str, Any]) -> None:
    """Name each class of which no object is found, given the result of :func:`summarize_evaluation`."""
    missed_classes = {name: metrics for name, metrics in summary['classes'].items() if not metrics['recall']}
    for name, metrics in list(missed_classes.items())[:_MAX_MISSED_CLASS_LINES]:
        hint = 'No threshold finds one: add examples, or train longer.'
        if metrics['best_score_thr'] is not None:
            hint = f'Its best threshold is {metrics["best_score_thr"]:.2f}; see --score-thr.'
        objects = format_count(metrics['boxes'], 'object')
        logger.warning(
            f'The class {name} is never found: 0 of {objects}, at scores from {metrics["score_thr"]:.2f}. {hint}'
        )
    if other_names := list(missed_classes)[_MAX_MISSED_CLASS_LINES:]:
        logger.warning(f'These classes are never found either: {", ".join(other_names)}.')


def evaluate_split(detector: Detector, annotations: AnnotationTable, tile: bool | None = None) -> dict[str, Any]:
    """Predict on a split, and return the result of :func:`summarize_evaluation`."""
    return summarize_evaluation(predict_split(detector, annotations, tile))


def compute_split_ap(detector: Detector, annotations: AnnotationTable) -> float:
    """Predict on a split, and return only its AP, without the cost of the error analysis."""
    return average_valid_entries(predict_boxes(detector, annotations).precision[..., 0])
