"""Training the tiny model, and using a trained one through MMDetection's APIs and tools."""

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.registry import RUNNERS

from cornernet_mmdet.data.synthetic import CLASSES, write_scenes
from cornernet_mmdet.ops import box_iou
from cornernet_mmdet.utils.errors import InputError

from ..helpers import ROOT, load_config
from ..processes import BIN_DIRECTORY, read_logged_records, run_subprocess
from ..runs import TINY_CONFIG
from .helpers import CLASS_NAMES_OPTION, read_logged_ap, run_distributed_tool, run_tool

pytestmark = pytest.mark.slow


def test_tiny_model_learns_scenes_from_scratch(tmp_path):
    step_count = 160
    write_scenes(tmp_path / 'scenes', train=40, val=10)
    cfg = load_config('cornernet_tiny', data_root=str(tmp_path / 'scenes'), work_dir=str(tmp_path), size=192)
    cfg.update(log_level='WARNING', randomness=dict(seed=0))
    cfg.visualizer.name = str(tmp_path)
    cfg.model.backbone.update(downsample_times=2, stage_channels=[24, 32, 48], stage_blocks=[1] * 3, feat_channel=24)
    cfg.model.bbox_head.in_channels = 24
    cfg.train_dataloader.dataset.pipeline[2].size = 96
    cfg.optim_wrapper.optimizer.lr = 8e-3
    cfg.train_cfg.max_iters = step_count
    cfg.default_hooks.checkpoint = None
    RUNNERS.build(cfg).train()
    record = read_logged_records(tmp_path)[-1]
    assert record['step'] == step_count
    assert record['coco/bbox_mAP_50'] > 0.5


@pytest.fixture(scope='module')
def model(checkpoint):
    return init_detector(str(TINY_CONFIG), str(checkpoint), device='cpu')


def test_box_spanning_two_similar_objects_scores_low(model):
    image = np.full((240, 320, 3), 90, np.uint8)
    for left in (8, 56):
        cv2.rectangle(image, (left, 8), (left + 23, 31), (60, 220, 250), -1)
        cv2.rectangle(image, (left, 8), (left + 23, 31), (20, 20, 20), 1)
    detections = inference_detector(model, image).pred_instances
    boxes = torch.tensor([[8.0, 8, 32, 32], [56, 8, 80, 32], [8, 8, 80, 32]])
    *object_scores, spanning_score = ((box_iou(boxes, detections.bboxes) > 0.7) * detections.scores).amax(1)
    # Embeddings would give all three boxes the same score. 0.35 is the default threshold for drawing.
    assert spanning_score < 0.35 < min(object_scores)
    assert spanning_score < 0.6 * min(object_scores)


@pytest.mark.parametrize('config', [str(TINY_CONFIG), None], ids=['with_config', 'weights_only'])
def test_det_inferencer_matches_inference_detector(config, model, checkpoint, scenes, tmp_path):
    image_path = str(scenes / 'val/00001.jpg')
    expected = inference_detector(model, image_path).pred_instances
    inferencer = DetInferencer(config, str(checkpoint), device='cpu', show_progress=False)
    (prediction,) = inferencer(image_path, out_dir=str(tmp_path))['predictions']
    assert np.allclose(prediction['bboxes'], expected.bboxes)
    assert inferencer.model.dataset_meta['classes'] == CLASSES
    assert cv2.imread(str(tmp_path / 'vis/00001.jpg')).shape == (240, 320, 3)


def test_class_count_follows_checkpoint_only_for_inference(checkpoint):
    options = {'model.bbox_head.num_classes': 7}
    inference_model = init_detector(str(TINY_CONFIG), str(checkpoint), device='cpu', cfg_options=options)
    assert inference_model.bbox_head.num_classes == 4
    training_model = init_detector(str(TINY_CONFIG), device='cpu', cfg_options=options)
    training_model.init_weights()
    with pytest.raises(RuntimeError, match='size mismatch'):
        training_model.load_state_dict(torch.load(checkpoint)['state_dict'])


def make_test_arguments(scenes, work_dir, *options):
    return ['--work-dir', work_dir, '--cfg-options', f'data_root={scenes}', CLASS_NAMES_OPTION, *options]


@pytest.fixture(scope='module')
def single_process_ap(checkpoint, scenes, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('single_process')
    run_tool('test', TINY_CONFIG, checkpoint, *make_test_arguments(scenes, work_dir))
    assert read_logged_ap(work_dir) > 0.2
    return read_logged_ap(work_dir)


def test_mim_test_logs_ap_and_writes_images(checkpoint, scenes, single_process_ap, tmp_path):
    arguments = [
        '--checkpoint',
        checkpoint,
        '--gpus',
        0,
        '--show-dir',
        'images',
        *make_test_arguments(scenes, tmp_path),
    ]
    run_subprocess(
        BIN_DIRECTORY / 'mim',
        'test',
        'cornernet_mmdet',
        TINY_CONFIG,
        *arguments,
        cwd=tmp_path,
        PYTHONPATH=str(ROOT / 'tests/hidden_packages'),
    )
    assert read_logged_ap(tmp_path) == single_process_ap
    # Each file shows the annotations and the predictions side by side.
    assert [cv2.imread(str(file)).shape for file in tmp_path.glob('*/images/*.jpg')] == [(240, 640, 3)] * 5


def test_three_ranks_give_ap_of_single_process(checkpoint, scenes, single_process_ap, tmp_path):
    run_distributed_tool(
        3, 'test', TINY_CONFIG, checkpoint, '--show-dir', 'images', *make_test_arguments(scenes, tmp_path)
    )
    assert read_logged_ap(tmp_path) == pytest.approx(single_process_ap, abs=1e-3)
    assert len(list(tmp_path.glob('*/images/*.jpg'))) == 5


def test_tta_changes_predictions_without_lowering_ap(checkpoint, scenes, tmp_path):
    for name, flags in dict(plain=[], tta=['--tta']).items():
        arguments = make_test_arguments(scenes, tmp_path / name, 'model.test_cfg.flip=True')
        run_tool('test', TINY_CONFIG, checkpoint, *flags, *arguments)
    plain_metrics, tta_metrics = (read_logged_records(tmp_path / name)[-1] for name in ('plain', 'tta'))
    assert any(tta_metrics[key] != plain_metrics[key] for key in plain_metrics if 'mAP' in key)
    assert tta_metrics['coco/bbox_mAP'] > plain_metrics['coco/bbox_mAP'] - 0.03


def test_testing_rejects_other_class_names(checkpoint, scenes, tmp_path):
    arguments = make_test_arguments(scenes, tmp_path, 'class_names=star,box,triangle,disc')
    with pytest.raises(InputError, match='was trained on the classes'):
        run_tool('test', TINY_CONFIG, checkpoint, *arguments)
