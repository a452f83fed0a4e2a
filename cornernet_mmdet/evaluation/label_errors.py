"""Detection of likely annotation errors, from confident predictions that disagree with the annotations."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..annotations.annotation_table import AnnotationTable
from ..utils.box_predictions import BoxPredictions
from .error_analysis import MATCH_IOU, box_iou
from .matching import EvaluationResult

_MAX_LABEL_ERRORS = 100
_MIN_PROBABILITY = 0.02
# For a prediction and an annotation of the same class: they agree if IoU >= _MIN_AGREEMENT_IOU. Otherwise the
# annotation may be shifted if IoU >= _MIN_SHIFTED_IOU.
_MIN_AGREEMENT_IOU = 0.65
_MIN_SHIFTED_IOU = 0.15
# An annotation's score is the best score of its class's predictions, weighted from 0 at MATCH_IOU to 1 at this IoU.
_FULL_WEIGHT_IOU = 0.75
_EDGE_MARGIN_PIXELS = 3
# Added to each class's count of agreeing predictions, to smooth the disagreement rate of rare classes.
_PRIOR_AGREEMENT_COUNT = 10


class _Features(NamedTuple):
    """The inputs of the logistic regression that separates annotation errors from prediction errors."""

    log_score_ratio: float  # log(prediction score / score_thr)
    annotation_support: float  # annotation score / prediction score
    size_mismatch: float = 0  # the sum of |log(side ratio)| over width and height; prediction errors change the size
    is_at_edge: float = 0  # objects that the image edge truncates are often left unannotated on purpose
    log_disagreement_rate: float = 0  # of this kind of disagreement, between these classes
    bias: float = 1


# Fitted to errors that were injected into val splits, and rounded; see benchmarks/suspects.py.
_COEFFICIENTS = dict(
    wrong_class=_Features(log_score_ratio=2, annotation_support=-4, log_disagreement_rate=-1.1, bias=-4.1),
    shifted=_Features(
        log_score_ratio=2.8, annotation_support=-9, size_mismatch=-6.4, log_disagreement_rate=-1, bias=0.3
    ),
    missing=_Features(log_score_ratio=6.4, annotation_support=0, is_at_edge=-1, log_disagreement_rate=-0.7, bias=-4.2),
)


class LabelError(NamedTuple):
    """A suspected annotation error, with the prediction that indicates it."""

    kind: str  # 'wrong_class', 'shifted' or 'missing'
    image_index: int  # the index of the image
    row: int | None  # of the annotation table; None for a missing annotation
    prediction: BoxPredictions  # a single prediction, without the leading axis
    features: _Features

    @property
    def probability(self) -> float:
        """The regression's estimate that the annotation is wrong."""
        logit = np.dot(_COEFFICIENTS[self.kind], self.features)
        return (1 + math.tanh(logit / 2)) / 2  # the sigmoid, without overflow

    def to_dict(self, annotations: AnnotationTable) -> dict[str, Any]:
        """Return the entry for ``suspects`` in the result of ``evaluate``."""

        def describe_box(box: NDArray[np.floating], label: int) -> dict[str, Any]:
            return dict(name=annotations.classes[label], box=box.astype(float).round(2).tolist())

        annotation = None
        if self.row is not None:
            annotation = describe_box(annotations.boxes[self.row], annotations.labels[self.row])
        prediction = describe_box(self.prediction.boxes, int(self.prediction.labels)) | dict(
            score=float(self.prediction.scores)
        )
        path = annotations.paths[self.image_index]
        return dict(kind=self.kind, doubt=self.probability, file=path, label=annotation, prediction=prediction)


def _compute_size_mismatch(box1: NDArray[np.floating], box2: NDArray[np.floating]) -> float:
    size1, size2 = (np.maximum(box[2:] - box[:2], 1) for box in (box1, box2))
    return float(np.abs(np.log(size1 / size2)).sum())


def _find_disagreements(
    annotations: AnnotationTable,
    image_index: int,
    rows: NDArray[np.intp],
    predictions: BoxPredictions,
    score_thr: float,
    agreement_counts: Counter[int],
) -> Iterator[LabelError]:
    """Yield a candidate for each confident prediction that agrees with none of the image's annotations, ``rows``.

    The confident predictions that do agree are added to ``agreement_counts``, by label.
    """
    is_crowd: NDArray[np.bool_] = annotations.crowd[rows]
    crowd_overlaps = box_iou(predictions.boxes, annotations.boxes[rows[is_crowd]], is_crowd=True)
    is_confident = (predictions.scores >= score_thr) & ~(crowd_overlaps > MATCH_IOU).any(1)
    object_rows = rows[~is_crowd]
    ious = box_iou(predictions.boxes, annotations.boxes[object_rows])  # [predictions, objects]
    same_class_ious = ious * (predictions.labels[:, None] == annotations.labels[object_rows])
    weights = ((same_class_ious - MATCH_IOU) / (_FULL_WEIGHT_IOU - MATCH_IOU)).clip(0, 1)
    annotation_scores = (weights * predictions.scores[:, None]).max(0, initial=0)
    best_same_class_ious = same_class_ious.max(1, initial=0)
    has_agreement = best_same_class_ious >= _MIN_AGREEMENT_IOU
    agreement_counts.update(predictions.labels[is_confident & has_agreement].tolist())

    for index in np.flatnonzero(is_confident & ~has_agreement).tolist():
        prediction = predictions.select(index)
        log_score_ratio = math.log(prediction.scores / score_thr)
        support = annotation_scores / prediction.scores
        # An annotation that scores at least as high as this prediction belongs to another object.
        wrong_class_ious = (ious[index] - same_class_ious[index]) * (support < 1)
        shifted_ious = same_class_ious[index] * (support < 1)
        if wrong_class_ious.max(initial=0) > max(MATCH_IOU, best_same_class_ious[index]):
            object_index = wrong_class_ious.argmax()
            features = _Features(log_score_ratio, support[object_index])
            yield LabelError('wrong_class', image_index, int(object_rows[object_index]), prediction, features)
        elif shifted_ious.max(initial=0) >= _MIN_SHIFTED_IOU:
            object_index = shifted_ious.argmax()
            row = int(object_rows[object_index])
            size_mismatch = _compute_size_mismatch(prediction.boxes, annotations.boxes[row])
            features = _Features(log_score_ratio, support[object_index], size_mismatch)
            yield LabelError('shifted', image_index, row, prediction, features)
        else:
            edge_distance = min(*prediction.boxes[:2], *(annotations.sizes[image_index] - prediction.boxes[2:]))
            features = _Features(log_score_ratio, 0, is_at_edge=edge_distance < _EDGE_MARGIN_PIXELS)
            yield LabelError('missing', image_index, None, prediction, features)


def find_label_errors(evaluation: EvaluationResult) -> list[LabelError]:
    """Return the suspected annotation errors by descending probability, at most one per annotation."""
    annotations = evaluation.annotations
    row_offsets = annotations.get_image_offsets()
    score_thr = max(evaluation.score_thr, 1e-3)
    agreement_counts = Counter[int]()
    candidates: list[LabelError] = []
    for image_index, predictions in enumerate(evaluation.predictions):
        rows = np.arange(row_offsets[image_index], row_offsets[image_index + 1])
        candidates += _find_disagreements(annotations, image_index, rows, predictions, score_thr, agreement_counts)

    def get_disagreement_key(candidate: LabelError) -> tuple[str, int, int | None]:
        annotated_label = None if candidate.row is None else annotations.labels[candidate.row]
        return candidate.kind, int(candidate.prediction.labels), annotated_label

    disagreement_counts = Counter(map(get_disagreement_key, candidates))
    for index, candidate in enumerate(candidates):
        agreement_count = agreement_counts[int(candidate.prediction.labels)] + _PRIOR_AGREEMENT_COUNT
        rate = (disagreement_counts[get_disagreement_key(candidate)] + 1) / agreement_count
        features = candidate.features._replace(log_disagreement_rate=math.log(rate))
        candidates[index] = candidate._replace(features=features)

    label_errors = []
    reported_rows = set()
    for candidate in sorted(candidates, key=lambda candidate: -candidate.probability):
        if candidate.row is None or candidate.row not in reported_rows:
            label_errors.append(candidate)
            reported_rows.add(candidate.row)
    return [error for error in label_errors[:_MAX_LABEL_ERRORS] if error.probability >= _MIN_PROBABILITY]
