"""Files that released versions wrote can be opened, give the same predictions, and can be resumed."""

import json
import shutil
import zipfile
from pathlib import Path

import mmengine
import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.registry import RUNNERS
from mmengine.config import Config

import cornernet_mmdet
from cornernet_mmdet import Detector
from cornernet_mmdet.checkpoints.migrations import FORMAT_VERSION
from cornernet_mmdet.data.synthetic import write_scenes
from cornernet_mmdet.utils.errors import InputError

from .checkpoints.stored_config import load_stored_config
from .processes import read_logged_records
from .runs import TINY_CONFIG, invoke_cli
from .stored import FORMAT_1, FORMAT_2

STORED_DIRECTORY = FORMAT_1.parent
EXPECTED = json.loads((STORED_DIRECTORY / 'expected.json').read_text())
EXPECTED_RUN = EXPECTED.pop('format_2_run.zip')


@pytest.mark.parametrize('name', EXPECTED)
def test_released_model_predicts_the_same_boxes(name, float32):
    expected = EXPECTED[name]
    detector = Detector(STORED_DIRECTORY / name, 'cpu')
    detections = detector(STORED_DIRECTORY / 'scene.jpg', score_thr=0)
    assert (detector.classes, detector.score_thr) == (expected['classes'], expected['score_thr'])
    assert detections.labels[:2].tolist() == expected['labels'][:2]
    np.testing.assert_allclose(detections.boxes[:1], expected['boxes'][:1], atol=0.05)
    np.testing.assert_allclose(detections.scores[:3], expected['scores'], atol=2e-4)


def test_format_1_predicts_the_same_box_on_synthetic_pattern():
    y, x = np.mgrid[:240, :320]
    image = np.dstack([x * y // 50, (x // 40 + y // 30) % 2 * 200, x + 2 * y]).astype(np.uint8)
    detections = Detector(FORMAT_1)(image, 0)
    assert detections.names[0] == 'triangle'
    assert detections.scores[0] == pytest.approx(0.156766, rel=1e-3)
    assert detections.boxes[0].tolist() == pytest.approx([278.45, 0.0, 320.0, 46.75], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize('path', [FORMAT_1, FORMAT_2], ids=['format_1', 'format_2'])
def test_released_checkpoint_resumes_with_its_own_config(path, scenes, tmp_path):
    cfg = load_stored_config(scenes, tmp_path, path, load_from=str(path), resume=True)
    cfg.train_cfg.max_iters = 402
    RUNNERS.build(cfg).train()
    content = torch.load(tmp_path / 'iter_402.pth')
    assert content['optimizer']['state'][0]['step'] == 402
    assert content['ema_state_dict']['steps'] == 402
    assert content['meta']['format_version'] == FORMAT_VERSION
    assert Detector(tmp_path / 'iter_402.pth').spec.profile.usual_size == (320, 240)


@pytest.mark.slow
def test_format_1_predicts_and_tests_with_its_own_config(scenes, tmp_path):
    cfg = load_stored_config(scenes, tmp_path, load_from=str(FORMAT_1))
    image_path = str(scenes / 'val/00001.jpg')
    instances = inference_detector(init_detector(cfg.copy(), str(FORMAT_1), device='cpu'), image_path).pred_instances
    assert np.allclose(instances.bboxes[:5], Detector(FORMAT_1, 'cpu')(image_path, 0).boxes[:5], atol=0.01)
    expected_ap = round(cornernet_mmdet.evaluate(FORMAT_1, scenes)['AP'], 3)
    assert expected_ap > 0
    assert RUNNERS.build(cfg).test()['coco/bbox_mAP'] == expected_ap


@pytest.mark.parametrize('operation', ['init_detector', 'test', 'resume'])
def test_format_1_is_rejected_by_config_with_shared_corners(operation, scenes, tmp_path):
    stored_model = load_stored_config(scenes, tmp_path).model
    cfg = Config.fromfile(TINY_CONFIG)
    cfg.model.backbone = stored_model.backbone
    cfg.model.bbox_head.in_channels = stored_model.bbox_head.in_channels
    cfg.update(data_root=str(scenes), class_names=EXPECTED[FORMAT_1.name]['classes'], load_from=str(FORMAT_1))
    cfg.update(work_dir=str(tmp_path), log_level='WARNING', experiment_name=tmp_path.name)
    operations = dict(
        init_detector=lambda: init_detector(cfg, str(FORMAT_1), device='cpu'),
        test=lambda: RUNNERS.build(cfg).test(),
        resume=lambda: RUNNERS.build(cfg).train(),
    )
    cfg.resume = operation == 'resume'
    with pytest.raises(InputError, match=r'cornernet_mmdet\.Detector'):
        operations[operation]()


@pytest.fixture(scope='module')
def moved_data(tmp_path_factory):
    """The dataset of the stored run, at another path. It has no val split."""
    root = tmp_path_factory.mktemp('moved')
    write_scenes(root, train=40, val=1)
    shutil.rmtree(root / 'val')
    (root / 'annotations/val.json').unlink()
    return root


@pytest.fixture
def run_directory(tmp_path):
    with zipfile.ZipFile(STORED_DIRECTORY / 'format_2_run.zip') as archive:
        archive.extractall(tmp_path / 'run')
    return tmp_path / 'run'


@pytest.mark.slow
def test_released_run_resumes_through_the_command(run_directory, moved_data, float32):
    best = cornernet_mmdet.train(moved_data, run_directory, resume=True, gpus=0)
    expected_weights = torch.load(STORED_DIRECTORY / 'format_2_best.pth')['state_dict']
    torch.testing.assert_close(torch.load(best)['state_dict'], expected_weights, atol=5e-3, rtol=5e-2)
    assert read_logged_records(run_directory)[-1]['step'] == 400
    assert read_logged_records(run_directory)[-1]['coco/bbox_mAP'] == pytest.approx(EXPECTED_RUN['AP'], abs=0.03)
    assert Detector(best).spec.split_version == 1


@pytest.mark.slow
def test_released_run_resumes_and_tests_through_the_tools(run_directory, moved_data, tmp_path, float32):
    config = run_directory / 'config.py'
    config.write_text(
        config.read_text().replace(Config.fromfile(config).val_dataloader.dataset.data_root, str(moved_data))
    )
    invoke_cli('mmdet', 'train', config, '--resume')
    assert torch.load(run_directory / 'iter_400.pth')['meta']['spec']['split_version'] == 1
    options = ['--work-dir', tmp_path / 'test', '--out', tmp_path / 'results.pkl']
    invoke_cli('mmdet', 'test', config, STORED_DIRECTORY / 'format_2_best.pth', *options)
    results = mmengine.load(tmp_path / 'results.pkl')
    assert sorted(Path(result['img_path']).name for result in results) == EXPECTED_RUN['holdout']


@pytest.mark.parametrize('name', ['format_2_best.pth', 'format_2.onnx'])
def test_released_model_is_evaluated_on_the_holdout_of_its_run(name, moved_data, float32):
    result = cornernet_mmdet.evaluate(STORED_DIRECTORY / name, moved_data)
    assert result['AP'] == pytest.approx(EXPECTED_RUN['AP'], abs=2e-3)
