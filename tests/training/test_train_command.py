"""``cornernet train``: its console output, its files, and several ranks or datasets."""

import json
import re
import time

import cv2
import pytest
import torch
from mmdet.registry import DATASETS
from mmengine.config import Config

from cornernet_mmdet import Detector
from cornernet_mmdet.training.launcher import launch_training
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import CLASS_NAMES, EXAMPLE_DATASET, LAYOUTS, write_file
from ..evaluation.report_parser import ParsedReport
from ..processes import BIN_DIRECTORY, run_subprocess
from ..runs import invoke_cli
from ..stored import FORMAT_1
from .planning import plan_cpu_run

# Quotes, and the template syntax that mmengine expands in config files.
TEMPLATE_CLASS_NAME = '{{$HOME:x}}\'); print("{{ fileDirname }}'
EXPECTED_CLASS_NAMES = [TEMPLATE_CLASS_NAME, CLASS_NAMES[2]]


@pytest.fixture(scope='module')
def command_run(tmp_path_factory):
    """The run directory and the completed process of a ``cornernet train`` on data with special characters."""
    root = tmp_path_factory.mktemp('command')
    data_root = root / "it's {{_base_.x}}"
    images = {f'{index}.jpg': ((64, 64), [('no', 8, 8, 40, 40), (CLASS_NAMES[2], 2, 30, 20, 60)]) for index in range(8)}
    LAYOUTS['plain'](data_root, dict(train=images))
    annotation_file = data_root / 'annotations/train.json'
    write_file(annotation_file, annotation_file.read_text().replace('"no"', json.dumps(TEMPLATE_CLASS_NAME)))
    options = ['--out', root / 'run', '--model', 'tiny', '--epochs', 2, '--size', 64, '--gpus', 0, '--seed', 0]
    return root / 'run', run_subprocess(BIN_DIRECTORY / 'cornernet', 'train', data_root, *options)


@pytest.mark.slow
def test_console_shows_progress_and_no_mmengine_output(command_run):
    run_directory, process = command_run
    assert process.stdout == ''
    assert 'training holds out 1 image.' in process.stderr
    assert re.search(r'Step 4 of 4, .* left', process.stderr)
    assert 'mmengine' not in process.stderr
    assert 'Warning' not in process.stderr
    assert 'mmengine - INFO - Iter(train)' in next(run_directory.glob('*/*.log')).read_text()


@pytest.mark.slow
def test_run_writes_checkpoint_and_plots(command_run):
    run_directory, _ = command_run
    assert Detector(run_directory / 'best.pth').classes == EXPECTED_CLASS_NAMES
    for name in ('loss.png', 'ap.png'):
        assert cv2.imread(str(run_directory / name)).shape == (400, 700, 3)


@pytest.mark.slow
def test_report_is_built_from_saved_validation_predictions(command_run):
    run_directory, _ = command_run
    report = ParsedReport(run_directory / 'report.html')
    for text in (
        'By class',
        'in 1 val image.',
        'AP on val',
        'Augmented samples',
        'Boxes by class',
        TEMPLATE_CLASS_NAME,
    ):
        assert text in report.text
    assert report.tags.count('image') > 12
    assert 'No box' in report.text  # this cause appears only without heatmaps, which a second pass would compute
    assert not list(run_directory.glob('.report*'))


@pytest.mark.slow
def test_saved_config_trains_with_mmdet_tool(command_run, tmp_path):
    run_directory, _ = command_run
    invoke_cli('mmdet', 'train', run_directory / 'config.py', '--work-dir', tmp_path)
    stored_cfg = Config.fromstring(torch.load(tmp_path / 'iter_4.pth')['meta']['cfg'], '.py')
    assert stored_cfg.train_dataloader.dataset.metainfo.classes == EXPECTED_CLASS_NAMES


@pytest.mark.slow
def test_existing_run_directory_is_rejected(command_run, scenes):
    run_directory, _ = command_run
    with pytest.raises(InputError, match=r'already exists.*Add --resume'):
        invoke_cli('train', scenes, '--out', run_directory)


def test_invalid_data_creates_no_run_directory(tmp_path):
    LAYOUTS['plain'](tmp_path, EXAMPLE_DATASET)
    (tmp_path / 'val/c.jpg').unlink()
    with pytest.raises(InputError, match=r'c\.jpg: the image is missing'):
        invoke_cli('train', tmp_path, '--out', tmp_path / 'run')
    assert not (tmp_path / 'run').exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    'length_option, expected_steps',
    [pytest.param(dict(epochs=1), 2, marks=pytest.mark.thorough), (dict(minutes=0.01), 10)],
)
def test_launcher_trains_on_two_ranks(length_option, expected_steps, scenes, tmp_path):
    cfg = plan_cpu_run(scenes, size=64, **length_option)
    cfg.env_cfg.dist_cfg.backend = 'gloo'
    cfg.dump(tmp_path / 'config.py')
    launch_training(tmp_path / 'config.py', 2, time.time())
    assert 'GPU number: 2' in next(tmp_path.glob('*/*.log')).read_text()
    assert torch.load(tmp_path / f'iter_{expected_steps}.pth')['meta']['iter'] == expected_steps


@pytest.mark.slow
def test_run_on_predicted_annotations_resumes_only_with_all_datasets(scenes, tmp_path):
    annotated_root = tmp_path / 'annotated'
    predicted_root = tmp_path / 'predicted'
    run_directory = tmp_path / 'run'
    LAYOUTS['cvat_xml'](annotated_root, EXAMPLE_DATASET)
    invoke_cli('predict', FORMAT_1, scenes / 'val', '--out', predicted_root, '--format', 'yolo', '--score-thr', 0.05)
    options = ['--out', run_directory, '--model', 'tiny', '--epochs', 1, '--size', 64, '--gpus', 0, '--resume']
    result = invoke_cli('train', annotated_root, predicted_root, *options)
    assert '8 training images, 1 for validation' in result.stderr
    assert len(DATASETS.build(Config.fromfile(run_directory / 'config.py').train_dataloader.dataset)) == 8

    report_bytes = (run_directory / 'report.html').read_bytes()
    assert invoke_cli('train', annotated_root, predicted_root, *options).exit_code == 0
    assert (run_directory / 'report.html').read_bytes() == report_bytes
    with pytest.raises(InputError, match='started on 2 datasets, but DATA has 1'):
        invoke_cli('train', annotated_root, *options)
