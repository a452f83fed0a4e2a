"""``report.html``: escaping, size, and which existing files it may replace."""

import cv2
import numpy as np
import pytest

from cornernet_mmdet import evaluate
from cornernet_mmdet.evaluation.report.html_writer import write_report
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import write_file, write_images
from ..runs import invoke_cli
from ..stored import FORMAT_1
from .helpers import make_evaluation, make_object, make_prediction, write_model_report
from .report_parser import ParsedReport

MARKUP = '</text><script>alert(1)</script>"\'{{7*7}}'


def test_report_escapes_names_and_is_self_contained(tmp_path):
    image_path = tmp_path / 'data/<b onclick=x>\udcff.jpg'
    write_images(tmp_path / 'data', {image_path.name: ((64, 48), [])})
    write_file(tmp_path / 'data/classes.txt', MARKUP)
    write_file(image_path.with_suffix('.txt'), '0 .5 .5 .5 .5')
    invoke_cli('check', tmp_path / 'data', '--out', tmp_path / 'check')
    evaluation = make_evaluation([make_object(0)], [make_prediction(0, label=1)], (MARKUP, '<i>'), [str(image_path)])
    write_model_report(tmp_path / 'model', evaluation, title=MARKUP)
    for directory_name in ('check', 'model'):
        report = ParsedReport(tmp_path / directory_name / 'report.html')
        assert MARKUP in report.text
        assert '<b onclick=x>' in report.text
        assert 'script' not in report.tags
        assert 'image' in report.tags
        assert all(link.startswith(('#', 'data:image/jpeg')) for link in report.links)


def test_report_size_is_bounded_for_many_noisy_crowded_images_and_classes(tmp_path):
    image_path = str(tmp_path / 'noise.png')
    cv2.imwrite(image_path, np.random.randint(0, 256, (640, 640, 3), np.uint8))

    def make_random_rows(last_column):
        """Return 500 rows in each of the first 12 images, and 1,000 rows spread over all 500 images."""
        image_indices = np.concatenate([np.arange(6000) % 12, np.random.randint(0, 500, 1000)])
        corners = np.random.randint(0, 600, (7000, 2))
        labels = np.random.randint(0, 200, 7000)
        return np.column_stack([image_indices, corners, corners + 30, labels, np.full(7000, last_column)])

    class_names = [str(label) * 200 for label in range(200)]
    evaluation = make_evaluation(make_random_rows(0), make_random_rows(0.9), class_names, [image_path] * 500)
    report_path = write_model_report(tmp_path, evaluation)
    assert report_path.stat().st_size < 4e6
    assert 'all other classes' in report_path.read_text()


def test_evaluate_report_shows_its_metrics_and_preserves_check_report(scenes, tmp_path):
    invoke_cli('check', scenes, '--out', tmp_path)
    check_report = (tmp_path / 'report.html').read_bytes()
    for _ in range(2):
        summary = evaluate(FORMAT_1, scenes, out=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ['report-check.html', 'report.html']
    assert (tmp_path / 'report-check.html').read_bytes() == check_report
    text = ParsedReport(tmp_path / 'report.html').normalized_text
    assert f'{100 * summary["AP50"]:.1f}AP50' in text
    assert f'{summary["false_boxes"]} false boxes' in text
    assert str(scenes) not in text


def test_report_replaces_backup_only_if_same_command_wrote_it(tmp_path):
    write_report(tmp_path, 'check', 'first check')
    write_report(tmp_path, 'evaluate', 'first evaluation')
    write_report(tmp_path, 'check', 'second check')
    write_report(tmp_path, 'evaluate', 'second evaluation')
    assert 'second check' in (tmp_path / 'report-check.html').read_text()
    assert 'second evaluation' in (tmp_path / 'report.html').read_text()

    write_file(tmp_path / 'report-evaluate.html', '<html>user content')
    with pytest.raises(InputError, match=r'report-evaluate\.html .* is kept'):
        write_report(tmp_path, 'check', 'third check')
    assert (tmp_path / 'report-evaluate.html').read_text() == '<html>user content'
    assert 'second evaluation' in (tmp_path / 'report.html').read_text()


def test_evaluate_refuses_user_file_before_loading_model(scenes, tmp_path):
    write_file(tmp_path / 'report.html', '<html>user content')
    with pytest.raises(InputError, match='is kept'):
        evaluate('nonexistent.pth', scenes, out=tmp_path)
    assert (tmp_path / 'report.html').read_text() == '<html>user content'
