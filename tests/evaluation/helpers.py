"""Evaluation results built from rows of boxes, without a detector."""

from pathlib import Path

import numpy as np

from cornernet_mmdet.annotations.annotation_table import AnnotationTable
from cornernet_mmdet.evaluation.evaluator import summarize_evaluation
from cornernet_mmdet.evaluation.matching import EvaluationResult
from cornernet_mmdet.evaluation.report.html_writer import write_report
from cornernet_mmdet.evaluation.report.model_section import build_model_section
from cornernet_mmdet.utils.box_predictions import BoxPredictions


def make_object(x, label=0, side=20, is_crowd=False, image_index=0):
    """Return the row of a square object whose top left corner is (x, 0)."""
    return image_index, x, 0, x + side, side, label, is_crowd


def make_prediction(x, label=0, score=0.9, side=20, image_index=0):
    """Return the row of a square prediction whose top left corner is (x, 0)."""
    return image_index, x, 0, x + side, side, label, score


def make_evaluation(object_rows, prediction_rows, classes=('a', 'b'), paths=('x.jpg',)):
    """Build an ``EvaluationResult`` with score_thr=0.5 on 640x640 images.

    A row is the image index, x1, y1, x2, y2, the label, and then the crowd flag or the score.
    """
    image_count = len(paths)
    rows_with_areas = [(*row, 0) for row in object_rows]
    sizes = [(640, 640)] * image_count
    annotations = AnnotationTable.from_rows(Path(), list(classes), list(paths), sizes, rows_with_areas)
    table = np.array(prediction_rows, float).reshape(-1, 7)
    table = table[np.lexsort([-table[:, 6], table[:, 0]])]
    rows_by_image = np.split(table, np.searchsorted(table[:, 0], range(1, image_count)))
    predictions = [BoxPredictions(rows[:, 1:5], rows[:, 6], rows[:, 5].astype(int)) for rows in rows_by_image]
    return EvaluationResult(annotations.select_images(range(image_count)), predictions, 0.5, 100)


def write_model_report(output_directory, evaluation, title=''):
    section = build_model_section(evaluation, summarize_evaluation(evaluation), 'val', None)
    return write_report(output_directory, 'evaluate', title, model=section)
