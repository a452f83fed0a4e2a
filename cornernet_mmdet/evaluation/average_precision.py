"""COCO AP and box matching, shared by ``cornernet evaluate`` and validation during training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray

from ..utils.box_predictions import BoxPredictions
from ..utils.gc_control import disable_garbage_collection

IOU_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10).tolist())
AREA_RANGES = ('all', 'small', 'medium', 'large')


class GroundTruthBoxes(NamedTuple):
    """The M objects and crowd regions of a split."""

    image_indices: NDArray[np.int64]  # [M]
    boxes: NDArray[np.floating]  # [M, 4] as x1, y1, x2, y2
    labels: NDArray[np.integer]  # [M]
    is_crowd: NDArray[np.bool_]  # [M]
    areas: NDArray[np.floating]  # [M] selects the area range; 0 means the area of the box


class PrecisionRecallCurves(NamedTuple):
    """COCOeval's accumulated results. An entry is -1 if its class has no object in its area range."""

    precision: NDArray[np.float64]  # [IoU threshold, recall, class, area range]
    recall: NDArray[np.float64]  # [IoU threshold, class, area range]


def average_valid_entries(values: NDArray[np.float64], default: float = -1.0) -> float:
    """Return the mean of the non-negative ``values``, or ``default`` if there are none. -1 marks an absent class."""
    valid_values = values[values >= 0]
    return float(valid_values.mean()) if valid_values.size else default


def compute_areas(
    boxes: NDArray[np.floating], annotated_areas: NDArray[np.floating] | float = 0
) -> NDArray[np.float64]:
    """Return ``annotated_areas`` where they are positive, and the area of the x1, y1, x2, y2 ``boxes`` elsewhere."""
    box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return np.where(annotated_areas > 0, annotated_areas, box_areas).astype(np.float64)


def convert_to_xywh(boxes: NDArray[np.floating]) -> NDArray[np.float64]:
    """Convert boxes ``[N, 4]`` from x1, y1, x2, y2 to COCO's x, y, width, height."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(np.float64)


def _build_coco_api(
    image_indices: NDArray[np.integer],
    boxes: NDArray[np.floating],
    labels: NDArray[np.integer],
    **columns: NDArray[np.generic],
) -> COCO:
    """Build a COCO object with one annotation per box, and the additional annotation keys in ``columns``."""
    annotation_ids = np.arange(1, len(boxes) + 1)  # COCOeval reserves the id 0 for "no match"
    columns.update(id=annotation_ids, image_id=image_indices, category_id=labels, bbox=convert_to_xywh(boxes))
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    images = [dict(id=image_index) for image_index in np.unique(image_indices).tolist()]
    return COCO(dict(images=images, categories=[], annotations=[dict(zip(columns, row, strict=True)) for row in rows]))


@disable_garbage_collection()  # collections would repeatedly traverse the annotation dicts while they are created
def _run_coco_eval(
    ground_truth: GroundTruthBoxes,
    predictions: Sequence[BoxPredictions],
    class_count: int,
    box_limit: int,
    iou_thresholds: Sequence[float],
    area_range_count: int,
) -> dict[str, Any]:
    """Return COCOeval's ``eval`` dict for the first ``area_range_count`` of ``AREA_RANGES``."""
    ground_truth_api = _build_coco_api(
        ground_truth.image_indices,
        ground_truth.boxes,
        ground_truth.labels,
        iscrowd=ground_truth.is_crowd.astype(int),
        area=compute_areas(ground_truth.boxes, ground_truth.areas),
    )
    boxes, scores, labels = map(np.concatenate, zip(*predictions, strict=True))
    boxes = boxes.astype(np.float64)
    box_counts = [len(image_predictions.scores) for image_predictions in predictions]
    image_indices = np.repeat(np.arange(len(predictions)), box_counts)
    prediction_api = _build_coco_api(image_indices, boxes, labels, score=scores, area=compute_areas(boxes))

    coco_eval = COCOeval_faster(ground_truth_api, prediction_api, 'bbox')
    coco_eval.params.imgIds = list(range(len(predictions)))
    coco_eval.params.catIds = list(range(class_count))
    coco_eval.params.maxDets = [box_limit]
    coco_eval.params.iouThrs = np.array(iou_thresholds, np.float64)
    coco_eval.params.areaRng = coco_eval.params.areaRng[:area_range_count]
    coco_eval.evaluate()
    coco_eval.accumulate()
    return coco_eval.eval


def compute_pr_curves(
    ground_truth: GroundTruthBoxes,
    predictions: Sequence[BoxPredictions],
    class_count: int,
    box_limit: int,
    iou_thresholds: Sequence[float] = IOU_THRESHOLDS,
) -> PrecisionRecallCurves:
    """Compute precision and recall from the ``box_limit`` highest-scoring predictions per class and image."""
    accumulated = _run_coco_eval(ground_truth, predictions, class_count, box_limit, iou_thresholds, len(AREA_RANGES))
    # Drop the maxDets axis, which has length 1.
    return PrecisionRecallCurves(accumulated['precision'][..., 0], accumulated['recall'][..., 0])


def match_predictions(
    ground_truth: GroundTruthBoxes, predictions: Sequence[BoxPredictions], class_count: int, box_limit: int
) -> NDArray[np.intp]:
    """Match predictions to objects and crowd regions at IoU 0.5.

    Returns:
        For the concatenated predictions of all images, the matched row of ``ground_truth``, or -1.
    """
    accumulated = _run_coco_eval(ground_truth, predictions, class_count, box_limit, [0.5], area_range_count=1)
    # The keys are '<prediction id>_<ground truth id>', and ids start at 1.
    id_pairs = [key.split('_') for key in accumulated['matched']]
    prediction_indices, ground_truth_rows = np.array(id_pairs, int).reshape(-1, 2).T - 1
    matched_rows = np.full(sum(len(image_predictions.scores) for image_predictions in predictions), -1, np.intp)
    matched_rows[prediction_indices] = ground_truth_rows
    return matched_rows


def rank_predictions(
    ground_truth: GroundTruthBoxes, predictions: Sequence[BoxPredictions], matched_rows: NDArray[np.intp]
) -> tuple[NDArray[np.floating], NDArray[np.bool_]]:
    """Sort the predictions by descending score, ignoring those that :func:`match_predictions` matched to a crowd.

    Returns:
        The sorted scores, and whether each of those predictions is a true positive.
    """
    keep_mask = ~np.isin(matched_rows, np.flatnonzero(ground_truth.is_crowd))
    scores = np.concatenate([image_predictions.scores for image_predictions in predictions])[keep_mask]
    order = np.argsort(-scores, kind='stable')
    return scores[order], matched_rows[keep_mask][order] >= 0


def find_best_f1_threshold(
    scores: NDArray[np.floating], is_true_positive: NDArray[np.bool_], object_count: int
) -> float | None:
    """Return the score threshold that maximizes F1, or ``None`` if there is no true positive.

    ``scores`` and ``is_true_positive`` are the result of :func:`rank_predictions`. ``object_count`` excludes crowds.
    """
    if not is_true_positive.any():
        return None
    f1_scores = 2 * is_true_positive.cumsum() / (np.arange(1, len(scores) + 1) + object_count)
    return float(scores[f1_scores.argmax()])
