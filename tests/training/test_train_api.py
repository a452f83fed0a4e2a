"""``train()`` called from Python, and the use of its run directory afterwards."""

import logging
import shutil
import signal
import sys
import warnings

import cv2
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cornernet_mmdet
from cornernet_mmdet import Detector
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import write_file
from ..processes import read_logged_records
from ..runs import invoke_cli
from ..stored import FORMAT_1, FORMAT_2

pytestmark = pytest.mark.slow


def get_global_handlers():
    return sys.stdout, signal.getsignal(signal.SIGTERM), list(logging.getLogger().handlers), warnings.showwarning


def read_logged_steps(run_directory):
    return [record['iter'] for record in read_logged_records(run_directory) if 'loss' in record]


def run_mmdet_tool(*arguments):
    result = invoke_cli('mmdet', *arguments)
    assert result.exit_code == 0
    return result.stdout


@pytest.fixture(scope='module')
def first_run(scenes, tmp_path_factory):
    """The directory of a two-step run that fine-tuned a stored checkpoint."""
    run_directory = tmp_path_factory.mktemp('api') / 'run'
    handlers = get_global_handlers()
    options = dict(weights=FORMAT_1, epochs=1, size=256, tensorboard=True)
    assert cornernet_mmdet.train(str(scenes), str(run_directory), **options) == run_directory / 'best.pth'
    assert get_global_handlers() == handlers
    return run_directory


def test_consecutive_runs_have_separate_logs(first_run, scenes, tmp_path, capsys):
    handlers = get_global_handlers()
    best_path = cornernet_mmdet.train(scenes, tmp_path, weights=first_run / 'best.pth', set={'train_cfg.max_iters': 3})
    assert get_global_handlers() == handlers
    assert capsys.readouterr().out == ''
    assert Detector(first_run / 'best.pth').spec.preprocessing.size == (256, 256)
    assert read_logged_steps(first_run) == [1, 2]
    assert read_logged_steps(tmp_path) == [1, 2, 3]
    events = EventAccumulator(str(next(first_run.glob('*/vis_data')))).Reload()
    assert len(events.Scalars('loss')) == 2
    assert not list(tmp_path.rglob('events*'))
    best_logged_ap = max(record.get('coco/bbox_mAP', 0) for record in read_logged_records(tmp_path))
    assert round(cornernet_mmdet.evaluate(best_path, scenes)['AP'], 3) == best_logged_ap > 0


def test_size_in_copied_config_reaches_detector(first_run, tmp_path):
    config_text = (first_run / 'config.py').read_text().replace('\nsize = None', '\nsize = 128')
    write_file(tmp_path / 'user_config.py', config_text)
    run_mmdet_tool('train', tmp_path / 'user_config.py', '--work-dir', tmp_path / 'run')
    assert Detector(tmp_path / 'run/iter_2.pth').spec.preprocessing.size == (128, 128)


def test_resume_preserves_user_files(first_run, scenes, tmp_path):
    run_directory = shutil.copytree(first_run, tmp_path / 'run')
    config_file = run_directory / 'config.py'
    shutil.copy(FORMAT_2, run_directory / 'best.pth')
    write_file(run_directory / 'ap.png', 'user content')
    write_file(config_file, config_file.read_text() + '# user comment\n')
    plot_bytes = (run_directory / 'loss.png').read_bytes()
    write_file(run_directory / 'loss.png', plot_bytes[:300])  # a truncated plot still has the marker
    cornernet_mmdet.train(scenes, run_directory, resume=True, flip=True)
    assert (run_directory / 'best_earlier_1.pth').read_bytes() == FORMAT_2.read_bytes()
    assert (run_directory / 'ap.png').read_text() == 'user content'
    assert (run_directory / 'loss.png').read_bytes() == plot_bytes
    assert '# user comment' in config_file.read_text()


def test_resume_rejects_changed_option(first_run, scenes):
    with pytest.raises(InputError, match='started with --size 256, which --resume cannot change to --size 128'):
        cornernet_mmdet.train(scenes, first_run, size=128, resume=True)


def test_resume_rejects_finished_run_without_checkpoints(first_run, scenes, tmp_path):
    ignore = shutil.ignore_patterns('iter_*', 'last_checkpoint')
    run_directory = shutil.copytree(first_run, tmp_path / 'run', ignore=ignore)
    with pytest.raises(InputError, match='is finished'):
        cornernet_mmdet.train(scenes, run_directory, resume=True)


def test_mmdet_analysis_tools_accept_saved_config(first_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_directory = shutil.copytree(first_run, tmp_path / 'run')
    config_file = run_directory / 'config.py'
    assert 'CornerHead' in run_mmdet_tool('print_config', config_file)
    assert 'Params' in run_mmdet_tool('get_flops', config_file, '--num-images', 1)
    run_mmdet_tool('browse_dataset', config_file, '--output-dir', 'browsed', '--not-show')
    run_mmdet_tool('test', config_file, run_directory / 'best.pth', '--out', 'results.pkl')
    run_mmdet_tool('analyze_results', config_file, 'results.pkl', 'ranked', '--topk', 1)
    run_mmdet_tool('confusion_matrix', config_file, 'results.pkl', '.')
    assert len(list(tmp_path.glob('browsed/*'))) == 12
    assert len(list(tmp_path.glob('ranked/*/*.jpg'))) == 2
    assert cv2.imread('confusion_matrix.png').std() > 0


def test_timed_run_exceeding_its_limit_finishes_with_threshold(checkpoint, scenes, tmp_path, capsys):
    best_path = cornernet_mmdet.train(scenes, tmp_path, weights=checkpoint, minutes=0.001, lr=1e-4, batch_size=2)
    assert '--minutes 0.001 is too short' in capsys.readouterr().err
    assert torch.load(tmp_path / 'iter_10.pth')['meta']['iter'] == 10
    expected_score_thr = cornernet_mmdet.evaluate(best_path, scenes)['best_score_thr']
    assert Detector(best_path).score_thr == pytest.approx(expected_score_thr, abs=1e-4)
    with pytest.raises(ValueError, match='started with --minutes'):
        cornernet_mmdet.train(scenes, tmp_path, minutes=2, resume=True)
