"""The causes of errors, and the consistency of their counts across the JSON, the report and the CLI tables."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.cli.tables import print_evaluation
from cornernet_mmdet.evaluation.evaluator import evaluate_split, summarize_evaluation
from cornernet_mmdet.evaluation.matching import UNPAIRED
from cornernet_mmdet.evaluation.report.model_section import build_model_section

from ..dataset_writers import CLASS_NAMES, LAYOUTS
from ..helpers import make_detector
from ..scripted_model import build_scripted_model
from .helpers import make_evaluation, make_object, make_prediction, write_model_report
from .report_parser import ParsedReport

# The ranges are narrow, so that most predictions overlap several objects.
DENSE_BOXES = dict(
    image_index=st.integers(0, 1), x=st.integers(0, 12), side=st.integers(15, 25), label=st.integers(0, 2)
)
SPARSE_BOXES = dict(
    image_index=st.integers(0, 1), x=st.integers(0, 30), side=st.integers(5, 25), label=st.integers(0, 1)
)


def test_each_error_gets_its_cause_and_confusion_cell():
    objects = [make_object(0), make_object(50), make_object(100, label=1, side=40), make_object(200, label=1)]
    objects.append(make_object(300, side=99, is_crowd=True))
    predictions = [
        make_prediction(0),  # true positive
        make_prediction(1, score=0.8),  # duplicate
        make_prediction(50, label=1),  # wrong class
        make_prediction(125, label=1, side=40),  # misplaced
        make_prediction(250, score=0.7),  # background
        make_prediction(200, label=1, score=0.2),  # low score
        make_prediction(310),  # inside the crowd
    ]
    evaluation = make_evaluation(objects, predictions)
    summary = summarize_evaluation(evaluation)
    assert summary['false_causes'] == dict(wrong_class=1, duplicate=1, misplaced=1, background=1)
    assert summary['errors'] == dict(no_box=1, wrong_class=1, low_score=1)
    expected_cells = {(0, 0): 1, (0, 1): 1, (1, UNPAIRED): 2, (UNPAIRED, 0): 2, (UNPAIRED, 1): 1}
    assert evaluation.compute_confusion_matrix() == expected_cells
    subsets = [summary, summary['classes']['a'], *summary['sizes'].values()]
    precisions_and_recalls = [(metrics['precision'], metrics['recall']) for metrics in subsets]
    assert precisions_and_recalls == [(1 / 5, 1 / 4), (1 / 3, 1 / 2), (1 / 4, 1 / 3), (0, 0)]


@given(
    st.lists(st.builds(make_object, **SPARSE_BOXES), min_size=1, max_size=8),
    st.lists(st.builds(make_prediction, **SPARSE_BOXES, score=st.floats(0, 1)), max_size=10),
)
def test_confusion_matrix_counts_every_object_and_confident_prediction_once(objects, predictions):
    evaluation = make_evaluation(objects, predictions, paths='xy')
    label_pairs = list(evaluation.compute_confusion_matrix().elements())
    summary = summarize_evaluation(evaluation)
    object_labels = sorted(label for *_, label, _ in objects)
    confident_labels = sorted(label for *_, label, score in predictions if score >= 0.5)
    assert sorted(annotated for annotated, _ in label_pairs if annotated != UNPAIRED) == object_labels
    assert sorted(predicted for _, predicted in label_pairs if predicted != UNPAIRED) == confident_labels
    assert sum(annotated == predicted for annotated, predicted in label_pairs) == round(
        summary['recall'] * len(objects)
    )
    assert sum(summary['false_causes'].values()) == summary['false_boxes']


@settings(max_examples=80)
@given(
    st.lists(st.builds(make_object, **DENSE_BOXES, is_crowd=st.sampled_from([0, 0, 0, 1])), max_size=8),
    st.lists(st.builds(make_prediction, **DENSE_BOXES, score=st.sampled_from([0.1, 0.45, 0.5, 0.7, 0.9])), max_size=12),
)
@example([], [make_prediction(0, label=1), make_prediction(0, label=2)])  # two wrong classes on one object
@example([make_object(1)], [make_prediction(0)])  # one prediction on two objects
@example([make_object(1)], [make_prediction(0, label=1)])
def test_error_counts_are_consistent(objects, predictions):
    evaluation = make_evaluation([make_object(0), *objects], predictions, 'abc', 'xy')
    summary = summarize_evaluation(evaluation)
    matrix = np.array(build_model_section(evaluation, summary, 'val', None)['confusion']['rows'])
    detected_count = round(summary['recall'] * summary['boxes'])
    wrong_class_count = matrix[:-1, :-1].sum() - detected_count
    assert np.trace(matrix) == detected_count
    assert sum(summary['errors'].values()) == summary['boxes'] - detected_count
    assert sum(summary['false_causes'].values()) == summary['false_boxes']
    assert summary['errors']['wrong_class'] == wrong_class_count
    assert summary['false_causes']['wrong_class'] == wrong_class_count
    assert matrix[:, -1].sum() == summary['errors']['no_box'] + summary['errors']['low_score']
    assert matrix[-1].sum() == summary['false_boxes'] - wrong_class_count
    assert all(suspect['prediction']['score'] >= summary['score_thr'] for suspect in summary['suspects'])


def test_report_and_cli_tables_name_counts_consistently(tmp_path, capsys):
    objects = [make_object(x) for x in (0, 50, 100, 150)]
    predictions = [
        make_prediction(0),
        make_prediction(0, label=1, score=0.8),
        make_prediction(50, label=1),
        make_prediction(100, score=0.2),
    ]
    evaluation = make_evaluation(objects, predictions)
    text = ParsedReport(write_model_report(tmp_path, evaluation)).normalized_text.lower()
    assert 'no box' not in text.partition('confusion matrix')[2].partition('worst images')[0]
    for phrase in ('3 missed objects', '2 false boxes', '1 wrong-class pair', '2 other missed', '1 other false'):
        assert phrase in text
    print_evaluation(summarize_evaluation(evaluation))
    assert ' '.join(capsys.readouterr().out.split()).endswith(
        'missed objects count no box 1 wrong class 1 low score 1 total 3 '
        'false boxes count wrong class 1 duplicate 1 misplaced 0 background 0 total 2'
    )


def test_false_negatives_are_classified_by_cause(tmp_path):
    boxes = [(0, 0, 20, 20), (48, 0, 68, 20), (76, 76, 96, 96), (0, 50, 20, 70), (50, 50, 70, 70)]
    LAYOUTS['plain'](tmp_path, dict(val={'a.png': ((127, 127), [(CLASS_NAMES[0], *box) for box in boxes])}))
    predictions = [[*boxes[0], 0, 0.9], [*boxes[1], 1, 0.9], [*boxes[2], 0, 0.2]]
    detector = make_detector(build_scripted_model(lambda view: predictions), CLASS_NAMES, None)
    heatmaps = np.zeros((2, 127, 127), np.float32)
    heatmaps[0, 50, 0] = heatmaps[1, 70, 20] = 1  # both corners of boxes[3]
    heatmaps[0, 50, 50] = 1  # only the top left corner of boxes[4]
    detector.compute_heatmaps = lambda image: heatmaps
    errors = evaluate_split(detector, DatasetReader(tmp_path).read_split('val'))['errors']
    assert errors == dict(missed_corner=1, wrong_pair=1, wrong_class=1, low_score=1)
