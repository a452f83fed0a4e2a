"""The arguments of the train and test scripts, and MMDetection's analysis tools on the shipped configs."""

import re

import cv2
import mmengine
import pytest
from mmengine.config import Config

from cornernet_mmdet.cli.scripts import test as test_script
from cornernet_mmdet.cli.scripts import train as train_script
from cornernet_mmdet.utils.errors import InputError

from ..engine.helpers import CLASS_NAMES_OPTION, run_tool
from ..helpers import CONFIGS
from ..runs import TINY_CONFIG, invoke_cli, make_short_run_args

PLAIN_CONFIG = """
model = dict(type='Detector')
load_from = 'initial.pth'
optim_wrapper = dict(type='OptimWrapper')
default_hooks = dict(visualization=dict(type='DetVisualizationHook'))
test_dataloader = dict(dataset=dict(pipeline=[dict(type='LoadImageFromFile'), dict(type='PackDetInputs')]))
test_evaluator = dict(type='CocoMetric')
"""


@pytest.fixture
def parse_config(tmp_path, monkeypatch):
    """A function that returns the config that a script builds from PLAIN_CONFIG and the given arguments."""

    def build_config(script, *arguments):
        return script.build_config(script.parse_arguments([str(tmp_path / 'plain.py'), *arguments]))

    monkeypatch.setenv('LOCAL_RANK', '0')
    (tmp_path / 'plain.py').write_text(PLAIN_CONFIG)
    return build_config


@pytest.mark.parametrize(
    'arguments, expected',
    [
        ('', dict(work_dir='work_dirs/plain', launcher='none', resume=None)),
        ('--work-dir run --launcher slurm --local-rank 0', dict(work_dir='run', launcher='slurm')),
        ('--cfg-options work_dir=run', dict(work_dir='run')),
        ('--amp', dict(optim_wrapper=dict(type='AmpOptimWrapper', loss_scale='dynamic'))),
        ('--resume', dict(resume='auto', load_from='initial.pth')),
        ('--resume last.pth', dict(resume=True, load_from='last.pth')),
    ],
)
def test_train_arguments_update_config(arguments, expected, parse_config):
    cfg = parse_config(train_script, *arguments.split())
    assert {key: cfg.get(key) for key in expected} == expected


def test_show_arguments_enable_visualization(parse_config):
    cfg = parse_config(test_script, 'final.pth', '--show', '--wait-time', '3', '--show-dir', 'images')
    assert cfg.load_from == 'final.pth'
    assert cfg.default_hooks.visualization == dict(
        type='DetVisualizationHook', draw=True, show=True, wait_time=3, test_out_dir='images'
    )


def test_tta_defaults_to_horizontal_flip(parse_config):
    cfg = parse_config(test_script, 'final.pth', '--tta')
    assert (cfg.model.type, cfg.model.module.type) == ('DetTTAModel', 'Detector')
    pipeline = cfg.test_dataloader.dataset.pipeline
    assert [transform.type for transform in pipeline] == ['LoadImageFromFile', 'TestTimeAug']
    assert [flip.prob for flip in pipeline[1].transforms[0]] == [1, 0]


@pytest.mark.parametrize(
    'script, arguments, message',
    [
        (train_script, '--auto-scale-lr', 'needs auto_scale_lr'),
        (test_script, 'final.pth --out results.json', r"must end in \.pkl or \.pickle, got 'results\.json'"),
        (test_script, 'final.pth --show --cfg-options default_hooks.visualization=None', 'DetVisualizationHook'),
    ],
)
def test_invalid_arguments_are_rejected(script, arguments, message, parse_config):
    with pytest.raises(InputError, match=message):
        parse_config(script, *arguments.split())


def run_mmdet_tool(*arguments):
    result = invoke_cli('mmdet', *arguments)
    assert result.exit_code == 0
    return result.stdout


def assert_images_are_not_blank(paths):
    assert all(cv2.imread(str(path)).std() > 0 for path in paths)


@pytest.mark.slow
@pytest.mark.parametrize('name', ['cornernet_dino', 'cornernet_hg104', 'swap/centernet_r18'])
def test_config_tools_apply_data_root(name, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = CONFIGS / f'{name}.py'
    options = ['--cfg-options', f'data_root={scenes}']
    printed_config = run_mmdet_tool('print_config', config, *options)
    assert 'num_classes=4' in printed_config
    assert 'instances_train2017' not in printed_config

    dataset_key = 'train_dataloader.dataset'
    if 'dataset' in Config.fromfile(config).train_dataloader.dataset:
        dataset_key += '.dataset'
    run_mmdet_tool(
        'browse_dataset', config, '--output-dir', 'images', '--not-show', *options, f'{dataset_key}.indices=3'
    )
    image_paths = list(tmp_path.glob('images/*'))
    assert 1 < len(image_paths) <= 3  # a pipeline may reject an image and load another
    assert_images_are_not_blank(image_paths)

    if 'hg104' not in name:
        assert re.search(r'Params: [\d.]+M', run_mmdet_tool('get_flops', config, '--num-images', 1, *options))


@pytest.mark.slow
def test_result_tools_read_dumped_predictions(checkpoint, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ['--cfg-options', f'data_root={scenes}', CLASS_NAMES_OPTION]
    run_mmdet_tool('test', TINY_CONFIG, checkpoint, '--out', 'results.pkl', *options)
    assert [len(result['pred_instances']['bboxes']) > 0 for result in mmengine.load('results.pkl')] == [True] * 5
    run_mmdet_tool('analyze_results', TINY_CONFIG, 'results.pkl', 'ranked', '--topk', 1, *options)
    run_mmdet_tool('confusion_matrix', TINY_CONFIG, 'results.pkl', '.', *options)
    ranked_paths = list(tmp_path.glob('ranked/*/*.jpg'))
    assert len(ranked_paths) == 2
    assert_images_are_not_blank([*ranked_paths, tmp_path / 'confusion_matrix.png'])


@pytest.mark.slow
def test_analyze_logs_reads_training_log(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_tool('train', TINY_CONFIG, *make_short_run_args(scenes, tmp_path / 'run', 3, 'size=64'))
    (log_file,) = tmp_path.glob('run/*/vis_data/2*.json')
    run_mmdet_tool('analyze_logs', 'plot_curve', log_file, '--keys', 'loss', 'det_loss', '--out', 'loss.png')
    run_mmdet_tool('analyze_logs', 'plot_curve', log_file, '--keys', 'bbox_mAP', '--out', 'ap.png')
    assert_images_are_not_blank([tmp_path / 'loss.png', tmp_path / 'ap.png'])
    assert 'average iter time' in run_mmdet_tool('analyze_logs', 'cal_train_time', log_file)
