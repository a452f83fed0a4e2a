"""Count the injected label errors among the report's top suspects: ``python -m benchmarks.suspects MODEL DATA``."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cornernet_mmdet import Detector
from cornernet_mmdet.annotations.annotation_table import AnnotationTable
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.evaluation.error_analysis import MATCH_IOU, box_iou
from cornernet_mmdet.evaluation.evaluator import predict_split
from cornernet_mmdet.evaluation.label_errors import find_label_errors
from cornernet_mmdet.evaluation.matching import EvaluationResult

_ERROR_FRACTION = 0.05
_TOP_COUNT = 20
# A shifted box moves in a random direction by a fraction of its size in this range.
_SHIFT_RANGE = (0.25, 0.5)


def _inject_errors(table: AnnotationTable, seed: int) -> tuple[AnnotationTable, NDArray[np.intp]]:
    """Remove, shift or relabel some objects, in equal numbers. Return the new table, and their rows in ``table``."""
    rng = np.random.default_rng(seed)
    object_rows = np.flatnonzero(~table.crowd)
    error_rows = rng.choice(object_rows, round(_ERROR_FRACTION * len(object_rows)), replace=False)
    class_count = len(table.classes)
    labels = table.labels.copy()
    if class_count > 1:
        removed_rows, shifted_rows, relabeled_rows = np.array_split(error_rows, 3)
        label_offsets = rng.integers(1, class_count, len(relabeled_rows))
        labels[relabeled_rows] = (labels[relabeled_rows] + label_offsets) % class_count
    else:
        removed_rows, shifted_rows = np.array_split(error_rows, 2)
    boxes = table.boxes.copy()
    angles = rng.uniform(0, 2 * np.pi, len(shifted_rows))
    shifts = rng.uniform(*_SHIFT_RANGE, (len(shifted_rows), 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    boxes[shifted_rows] += np.tile(shifts * (boxes[shifted_rows, 2:] - boxes[shifted_rows, :2]), 2)
    boxes[removed_rows] = 0  # drop_invalid_boxes removes empty boxes
    return replace(table, boxes=boxes, labels=labels).drop_invalid_boxes(), error_rows


def _count_detected_errors(evaluation: EvaluationResult, seed: int) -> tuple[int, int]:
    """Return the number of distinct injected errors that the top suspects overlap, and the number injected."""
    clean_table = evaluation.annotations
    noisy_table, error_rows = _inject_errors(clean_table, seed)
    detected_rows = set()
    for suspect in find_label_errors(replace(evaluation, annotations=noisy_table))[:_TOP_COUNT]:
        image_error_rows = error_rows[clean_table.image_indices[error_rows] == suspect.image_index]
        ious = box_iou(suspect.prediction.boxes[None], clean_table.boxes[image_error_rows])[0]
        if ious.max(initial=0) >= MATCH_IOU:
            detected_rows.add(image_error_rows[ious.argmax()])
    return len(detected_rows), len(error_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('model', type=Path)
    parser.add_argument('data', type=Path)
    parser.add_argument('--seeds', type=int, default=20, help='the number of random injections to average over')
    args = parser.parse_args()
    detector = Detector(args.model)
    detector.backend.has_heatmaps = False  # skips the analysis of false negatives, which is not needed
    evaluation = predict_split(detector, DatasetReader(args.data).read_split('val'))
    counts = np.array([_count_detected_errors(evaluation, seed) for seed in range(args.seeds)])
    detected_counts, injected_counts = counts.T
    print(
        f'{injected_counts[0]} injected; among the first {_TOP_COUNT}: '
        f'{detected_counts.mean():.1f} ({detected_counts.min()} to {detected_counts.max()})'
    )


if __name__ == '__main__':
    main()
