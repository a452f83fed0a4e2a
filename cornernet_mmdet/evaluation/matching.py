"""A detector's predictions on a split, and the single matching from which all error counts derive.

COCO's matching pairs predictions with objects of the same class. Each false positive with score >= ``score_thr`` is
then paired with at most one missed object (false negative) of another class.
"""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..annotations.annotation_table import AnnotationTable
from ..utils.box_predictions import BoxPredictions
from .average_precision import (
    GroundTruthBoxes,
    compute_pr_curves,
    find_best_f1_threshold,
    match_predictions,
    rank_predictions,
)
from .error_analysis import MATCH_IOU, box_iou

#: In place of a row or label: the object has no paired prediction, or the prediction has no paired object.
UNPAIRED = -1
_FALSE_POSITIVE_CAUSES = ('wrong_class', 'duplicate', 'misplaced', 'background')
_MIN_MISPLACED_IOU = 0.1


class FalsePositive(NamedTuple):
    """A prediction with score >= ``score_thr`` that matches no object of its class."""

    cause: str  # one of _FALSE_POSITIVE_CAUSES
    label: int  # the predicted class
    object_row: int  # the missed object that a 'wrong_class' prediction is paired with, else UNPAIRED


@dataclass(frozen=True)
class ImageMatches:
    """An image's M objects and N predictions with score >= ``score_thr``, excluding crowds and their predictions."""

    object_rows: NDArray[np.intp]  # [M] rows of the split's annotation table
    is_detected: NDArray[np.bool_]  # [M]
    predictions: BoxPredictions
    is_true_positive: NDArray[np.bool_]  # [N]

    @property
    def miss_count(self) -> int:
        return int((~self.is_detected).sum())

    @property
    def false_positive_count(self) -> int:
        return int((~self.is_true_positive).sum())

    @property
    def error_count(self) -> int:
        return self.miss_count + self.false_positive_count


@dataclass
class EvaluationResult:
    """A split's annotations and predictions. Matches and error causes are computed on first use."""

    annotations: AnnotationTable  # remapped to the detector's classes
    predictions: list[BoxPredictions]  # per image, not filtered by score
    score_thr: float
    box_limit: int  # the maximum number of predictions that are scored per class and image
    corners_detected: dict[int, bool] | None = None  # by row, for the 'no_box' objects; None without heatmaps
    class_thresholds: NDArray[np.float32] | None = None  # [classes], in place of score_thr

    @property
    def thresholds(self) -> NDArray[np.float32]:
        """The score threshold of each class."""
        if self.class_thresholds is not None:
            return self.class_thresholds
        return np.full(len(self.annotations.classes), self.score_thr, np.float32)

    @property
    def ground_truth(self) -> GroundTruthBoxes:
        table = self.annotations
        return GroundTruthBoxes(table.image_indices, table.boxes, table.labels, table.crowd, table.areas)

    @functools.cached_property
    def precision(self) -> NDArray[np.float64]:
        """COCO's precision, with the axes ``[IoU threshold, recall, class, area range]``."""
        class_count = len(self.annotations.classes)
        return compute_pr_curves(self.ground_truth, self.predictions, class_count, self.box_limit).precision

    @functools.cached_property
    def _matched_rows(self) -> NDArray[np.intp]:
        return match_predictions(self.ground_truth, self.predictions, len(self.annotations.classes), self.box_limit)

    def rank_predictions(self) -> tuple[NDArray[np.floating], NDArray[np.bool_]]:
        """Return the scores outside crowds in descending order, and whether each is that of a true positive."""
        return rank_predictions(self.ground_truth, self.predictions, self._matched_rows)

    def find_best_class_thresholds(self) -> dict[int, float | None]:
        """Return the threshold with the best F1 for each label that has objects; ``None`` if it has no match."""
        scores, labels = (np.concatenate([view[field] for view in self.predictions]) for field in (1, 2))
        is_crowd = self.annotations.crowd
        is_counted = (self._matched_rows < 0) | ~is_crowd[self._matched_rows]
        order = np.flatnonzero(is_counted)[np.lexsort((-scores[is_counted], labels[is_counted]))]
        sorted_labels = labels[order]
        thresholds = {}
        for label, object_count in Counter(self.annotations.labels[~is_crowd].tolist()).items():
            rows = order[slice(*np.searchsorted(sorted_labels, [label, label + 1]))]
            thresholds[label] = find_best_f1_threshold(scores[rows], self._matched_rows[rows] >= 0, object_count)
        return thresholds

    @functools.cached_property
    def image_matches(self) -> list[ImageMatches]:
        is_crowd = self.annotations.crowd
        row_offsets = self.annotations.get_image_offsets()
        prediction_offsets = np.cumsum([len(predictions.scores) for predictions in self.predictions])
        matched_rows_by_image = np.split(self._matched_rows, prediction_offsets[:-1])
        thresholds = self.thresholds
        image_matches = []
        for index, (predictions, matched_rows) in enumerate(zip(self.predictions, matched_rows_by_image, strict=True)):
            rows = np.arange(row_offsets[index], row_offsets[index + 1])
            object_rows = rows[~is_crowd[rows]]
            is_in_crowd = (matched_rows >= 0) & is_crowd[matched_rows]
            keep_mask = (predictions.scores >= thresholds[predictions.labels]) & ~is_in_crowd
            is_detected = np.isin(object_rows, matched_rows[keep_mask])
            is_true_positive = matched_rows[keep_mask] >= 0
            image_matches.append(
                ImageMatches(object_rows, is_detected, predictions.select(keep_mask), is_true_positive)
            )
        return image_matches

    def _classify_false_positives(self, matches: ImageMatches) -> list[FalsePositive]:
        """Classify by descending score, pairing each with the unpaired missed object that has the highest IoU."""
        predictions = matches.predictions.select(~matches.is_true_positive)
        predictions = predictions.select(np.argsort(-predictions.scores, kind='stable'))
        iou_matrix = box_iou(predictions.boxes, self.annotations.boxes[matches.object_rows])
        object_labels = self.annotations.labels[matches.object_rows]
        is_unpaired = ~matches.is_detected
        false_positives = []
        for ious, label in zip(iou_matrix, predictions.labels.tolist(), strict=True):
            is_covered = ious >= MATCH_IOU
            is_candidate = is_covered & is_unpaired & (object_labels != label)
            object_row = UNPAIRED
            if is_candidate.any():
                object_index = (ious * is_candidate).argmax()
                is_unpaired[object_index] = False
                object_row = int(matches.object_rows[object_index])
                cause = 'wrong_class'
            elif is_covered.any():
                cause = 'duplicate'
            elif (ious[object_labels == label] >= _MIN_MISPLACED_IOU).any():
                cause = 'misplaced'
            else:
                cause = 'background'
            false_positives.append(FalsePositive(cause, label, object_row))
        return false_positives

    @functools.cached_property
    def _false_positives(self) -> list[FalsePositive]:
        false_positives = []
        for matches in self.image_matches:
            if matches.false_positive_count:
                false_positives += self._classify_false_positives(matches)
        return false_positives

    @functools.cached_property
    def miss_causes(self) -> dict[int, str]:
        """``'wrong_class'``, ``'low_score'`` or ``'no_box'`` for each missed object, by its annotation row."""
        rows_matched_at_any_score = set(self._matched_rows.tolist())
        causes = {}
        for matches in self.image_matches:
            for row in matches.object_rows[~matches.is_detected].tolist():
                causes[row] = 'low_score' if row in rows_matched_at_any_score else 'no_box'
        for false_positive in self._false_positives:
            if false_positive.object_row != UNPAIRED:
                causes[false_positive.object_row] = false_positive.cause
        return causes

    def count_miss_causes(self) -> dict[str, int]:
        """Count the missed objects by cause. With heatmaps, ``missed_corner`` and ``wrong_pair`` replace ``no_box``."""
        counts = dict(no_box=0, wrong_class=0, low_score=0) | Counter(self.miss_causes.values())
        if self.corners_detected is None:
            return counts
        wrong_pair_count = sum(self.corners_detected.values())
        missed_corner_count = counts.pop('no_box') - wrong_pair_count
        return dict(missed_corner=missed_corner_count, wrong_pair=wrong_pair_count) | counts

    def count_false_positive_causes(self) -> dict[str, int]:
        counts = Counter(false_positive.cause for false_positive in self._false_positives)
        return {cause: counts[cause] for cause in _FALSE_POSITIVE_CAUSES}

    def compute_confusion_matrix(self) -> Counter[tuple[int, int]]:
        """Return counts by (annotated label, predicted label), either of which may be ``UNPAIRED``.

        Each object and each prediction in ``image_matches`` is counted in exactly one cell.
        """
        object_labels = self.annotations.labels.tolist()
        counts = Counter[tuple[int, int]]()
        for matches in self.image_matches:
            for row in matches.object_rows[matches.is_detected].tolist():
                counts[object_labels[row], object_labels[row]] += 1
        for _, predicted_label, row in self._false_positives:
            annotated_label = UNPAIRED if row == UNPAIRED else object_labels[row]
            counts[annotated_label, predicted_label] += 1
        for row, cause in self.miss_causes.items():
            if cause != 'wrong_class':
                counts[object_labels[row], UNPAIRED] += 1
        return counts
