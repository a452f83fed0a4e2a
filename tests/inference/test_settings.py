"""The settings of a finished model: its size, flip testing, and thresholds by class."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet import Detector, evaluate
from cornernet_mmdet.evaluation.evaluator import summarize_evaluation, warn_about_missed_classes
from cornernet_mmdet.inference.thresholds import parse_thresholds
from cornernet_mmdet.utils.errors import InputError

from ..evaluation.helpers import make_evaluation, make_object, make_prediction
from ..runs import invoke_cli
from ..stored import FORMAT_2_ONNX, SCENE_IMAGE
from .helpers import read_records

CLASS_NAMES = st.text(st.sampled_from('ab é-_'), min_size=1, max_size=4) | st.sampled_from(['a,b', 'x=y', '7'])


@given(st.dictionaries(CLASS_NAMES, st.floats(0, 1), min_size=1, max_size=4))
def test_threshold_list_round_trips(thresholds):
    text = ','.join(f'{name}={value}' for name, value in thresholds.items())
    assert parse_thresholds([text]) == thresholds
    assert parse_thresholds([f'0.2,{text}']) == thresholds | {None: 0.2}


@pytest.mark.parametrize('text', ['', 'a', '0,4', '0,1', 'a=0,4', 'a=0,1', 'a=40', '1.5', 'a=', '0.1.2', 'nan'])
def test_invalid_threshold_text_is_rejected(text):
    with pytest.raises(ValueError, match='expected a number from 0 to 1'):
        parse_thresholds([text])


def test_thresholds_by_class_leave_other_classes_at_default(trained_detector, checkpoint, tmp_path):
    everything = trained_detector(SCENE_IMAGE, 0)
    name = everything.names[0]
    thresholds = np.where(np.array(everything.names) == name, 0.05, trained_detector.score_thr)
    expected_scores = everything.scores[everything.scores >= thresholds]
    assert len(expected_scores) > len(trained_detector(SCENE_IMAGE).scores)
    np.testing.assert_allclose(trained_detector(SCENE_IMAGE, {name: 0.05}).scores, expected_scores)
    assert set(everything.filter(score_thr={name: 1}).names) == set(everything.names) - {name}
    invoke_cli('predict', checkpoint, SCENE_IMAGE, '--out', tmp_path, '--score-thr', f'{name}=0.05', '--device', 'cpu')
    assert len(read_records(tmp_path)) == len(expected_scores)
    with pytest.raises(InputError, match="no class 'helmet'"):
        trained_detector(SCENE_IMAGE, dict(helmet=0.4))


def test_evaluation_gives_best_threshold_and_names_missed_classes(capsys):
    objects = [make_object(0), make_object(100, label=1), make_object(200, label=2)]
    predictions = [make_prediction(0), make_prediction(100, 1, 0.2), make_prediction(300, 1, 0.1)]
    summary = summarize_evaluation(make_evaluation(objects, predictions, 'abc'))
    assert [metrics['best_score_thr'] for metrics in summary['classes'].values()] == [0.9, 0.2, None]
    warn_about_missed_classes(summary)
    first_line, second_line = capsys.readouterr().err.splitlines()
    assert first_line.startswith('The class b is never found')
    assert 'threshold is 0.2' in first_line
    assert second_line.startswith('The class c is never found')


def test_evaluate_applies_settings(checkpoint, scenes):
    default = evaluate(checkpoint, scenes)
    name = max(default['classes'], key=lambda name: default['classes'][name]['recall'])
    strict = evaluate(checkpoint, scenes, score_thr={name: 1})
    assert (strict['AP'], strict['classes'][name]['recall']) == (default['AP'], 0)
    assert strict['recall'] < default['recall']
    for options, settings in ((['--flip'], dict(flip=True)), (['--size', 96], dict(size=96))):
        ap = json.loads(invoke_cli('evaluate', checkpoint, scenes, '--json', *options).stdout)['AP']
        assert ap == evaluate(Detector(checkpoint, **settings), scenes)['AP'] != default['AP']


def test_size_of_training_changes_nothing(trained_detector, checkpoint):
    np.testing.assert_array_equal(
        Detector(checkpoint, size=320)(SCENE_IMAGE).boxes, trained_detector(SCENE_IMAGE).boxes
    )
    with pytest.raises(InputError, match='size must be an integer from 32 to 8192, got 9000'):
        Detector(checkpoint, size=9000)


@pytest.mark.parametrize('settings, option', [(dict(size=640), '--long-side 640'), (dict(flip=True), '--flip')])
def test_onnx_file_rejects_setting_that_it_cannot_apply(settings, option):
    with pytest.raises(InputError, match=f'Export it with {option}'):
        Detector(FORMAT_2_ONNX, **settings)
