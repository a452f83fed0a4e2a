"""Detection and ranking of likely annotation errors."""

import pytest

from cornernet_mmdet.evaluation.evaluator import summarize_evaluation

from .helpers import make_evaluation, make_object, make_prediction


def test_injected_errors_rank_first():
    predictions = [make_prediction(x) for x in range(0, 300, 50)]
    predictions += [make_prediction(500, label=1, score=0.55), make_prediction(610)]
    objects = [make_object(0), make_object(51), make_object(100, label=1), make_object(158), make_object(250)]
    objects.append(make_object(600, side=40, is_crowd=True))
    ranking = []
    for suspect in summarize_evaluation(make_evaluation(objects, predictions))['suspects']:
        annotated_x = suspect['label']['box'][0] if suspect['label'] else None
        ranking.append((suspect['kind'], suspect['prediction']['box'][0], annotated_x))
    assert set(ranking[:3]) == {('wrong_class', 100, 100), ('shifted', 150, 158), ('missing', 200, None)}
    assert ranking[3:] == [('missing', 500, None)]


@pytest.mark.parametrize('score, expected_count', [(0.49, 0), (0.5, 1)])
def test_predictions_below_score_threshold_are_ignored(score, expected_count):
    objects = [make_object(x) for x in range(0, 450, 50)]
    predictions = [make_prediction(x) for x in range(0, 400, 50)]
    predictions.append(make_prediction(400, label=1, score=score))
    assert len(summarize_evaluation(make_evaluation(objects, predictions))['suspects']) == expected_count
