"""What a finished model's settings gain: flip testing, NMS without a loop, and a threshold for each class.

``python -m benchmarks.settings CHECKPOINT DATASET``. Thresholds are chosen on a random half of val, and scored on the
other half.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from cornernet_mmdet import Detector
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.evaluation.average_precision import average_valid_entries, find_best_f1_threshold
from cornernet_mmdet.evaluation.evaluator import compute_split_ap, predict_boxes
from cornernet_mmdet.evaluation.matching import EvaluationResult

from . import report

_SPLIT_COUNT = 20


def _select_images(evaluation: EvaluationResult, indices: list[int]) -> EvaluationResult:
    predictions = [evaluation.predictions[index] for index in indices]
    return replace(evaluation, annotations=evaluation.annotations.select_images(indices), predictions=predictions)


def _compute_f1_scores(evaluation: EvaluationResult) -> tuple[float, float]:
    """Return the F1 over all boxes, and the mean of the classes' F1."""
    matches = evaluation.image_matches
    labels = np.concatenate([match.predictions.labels for match in matches])
    is_true_positive = np.concatenate([match.is_true_positive for match in matches])
    true_counts, predicted_counts, object_counts = (
        np.bincount(values, minlength=len(evaluation.annotations.classes))
        for values in (labels[is_true_positive], labels, evaluation.annotations.labels)
    )
    totals = predicted_counts + object_counts
    return 2 * true_counts.sum() / totals.sum(), float(np.mean((2 * true_counts / totals.clip(1))[object_counts > 0]))


def _cross_validate_thresholds(evaluation: EvaluationResult) -> list[float]:
    """Return the means of :func:`_compute_f1_scores` with one threshold, and then with one for each class."""
    scores = []
    for seed in range(_SPLIT_COUNT):
        order = np.random.default_rng(seed).permutation(len(evaluation.predictions)).tolist()
        tuning, held_out = (_select_images(evaluation, order[start::2]) for start in (0, 1))
        pooled = find_best_f1_threshold(*tuning.rank_predictions(), len(tuning.annotations.labels)) or 0
        thresholds = np.full(len(evaluation.annotations.classes), pooled, np.float32)
        for label, threshold in tuning.find_best_class_thresholds().items():
            thresholds[label] = threshold or pooled
        variants = replace(held_out, score_thr=pooled), replace(held_out, class_thresholds=thresholds)
        scores.append([score for variant in variants for score in _compute_f1_scores(variant)])
    return np.mean(scores, 0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('checkpoint', type=Path)
    parser.add_argument('data', type=Path)
    report.add_output_argument(parser)
    args = parser.parse_args()
    table = DatasetReader(args.data).read_split('val')
    detector = Detector(args.checkpoint)
    evaluation = predict_boxes(detector, table)
    nms_cfg = detector.model.test_cfg.nms
    nms_cfg.method = 'gaussian' if nms_cfg.method == 'parallel' else 'parallel'
    results = {
        'AP': average_valid_entries(evaluation.precision[..., 0]),
        f'AP, {nms_cfg.method} NMS': compute_split_ap(detector, table),
        'AP, flip': compute_split_ap(Detector(args.checkpoint, flip=True), table),
    }
    names = ['F1', 'Class-mean F1', 'F1, class thresholds', 'Class-mean F1, class thresholds']
    results |= dict(zip(names, _cross_validate_thresholds(evaluation), strict=True))
    markdown = report.format_table(list(results), [[f'{100 * value:.1f}' for value in results.values()]])
    print(markdown)
    report.save_results(args.out / 'settings', results, markdown)


if __name__ == '__main__':
    main()
