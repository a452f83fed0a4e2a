"""One snippet puts CornerHead into each family of MMDetection's single-stage detectors."""

import pytest
import torch
from mmdet.registry import RUNNERS
from mmengine.config import Config

from cornernet_mmdet import Detector
from cornernet_mmdet.data.config_overrides import get_innermost_dataset

from .helpers import shrink_resnet50

SNIPPET = """
custom_imports = dict(imports=['cornernet_mmdet'])
runner_type = 'cornernet_mmdet.engine.Runner'
model = dict(bbox_head=dict(_delete_=True, type='cornernet_mmdet.CornerHead', num_classes=80))
"""
QUICK_HOSTS = [
    'centernet/centernet_r18_8xb16-crop512-140e_coco.py',
    'ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py',
    'yolox/yolox_nano_8xb8-300e_coco.py',
]
OTHER_HOSTS = [
    'atss/atss_r50_fpn_1x_coco.py',
    'autoassign/autoassign_r50-caffe_fpn_1x_coco.py',
    'cornernet/cornernet_hourglass104_8xb6-210e-mstest_coco.py',
    'ddod/ddod_r50_fpn_1x_coco.py',
    'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
    'foveabox/fovea_r50_fpn_4xb4-1x_coco.py',
    'fsaf/fsaf_r50_fpn_1x_coco.py',
    'gfl/gfl_r50_fpn_1x_coco.py',
    'nas_fpn/retinanet_r50_nasfpn_crop640-50e_coco.py',
    'paa/paa_r50_fpn_1x_coco.py',
    'reppoints/reppoints-moment_r50_fpn_1x_coco.py',
    'retinanet/retinanet_r50_fpn_1x_coco.py',
    'rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
    'ssd/ssd300_coco.py',
    'tood/tood_r50_fpn_1x_coco.py',
    'vfnet/vfnet_r50_fpn_1x_coco.py',
    'yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py',
    'yolof/yolof_r50-c5_8xb8-1x_coco.py',
]


def make_host_config(host, scenes, directory, size):
    """Return the host with the snippet, set to take one step on ``scenes`` without a download."""
    (directory / 'host.py').write_text(f"_base_ = ['mmdet::{host}']{SNIPPET}")
    cfg = Config.fromfile(directory / 'host.py')
    cfg.update(data_root=str(scenes), size=size, work_dir=str(directory / 'run'), log_level='WARNING')
    cfg.model.backbone.pop('init_cfg', None)
    if isinstance(cfg.model.get('neck', {}) and cfg.model.neck.get('in_channels'), list):
        shrink_resnet50(cfg)
    for split in ('train', 'val', 'test'):
        loader = cfg[f'{split}_dataloader']
        loader.update(batch_size=2, num_workers=0, persistent_workers=False, batch_sampler=None)
        get_innermost_dataset(loader.dataset).indices = 2
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=1, val_interval=1)
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', by_epoch=False, save_optimizer=False)
    cfg.param_scheduler = []
    cfg.optim_wrapper.optimizer.lr = 1e-8  # without a warmup, one step at the host's rate can ruin the model
    cfg.randomness = dict(seed=0)
    cfg.log_processor.by_epoch = False
    cfg.visualizer.name = str(directory)
    return cfg


@pytest.mark.slow
@pytest.mark.parametrize(
    'host', [*QUICK_HOSTS, *(pytest.param(host, marks=pytest.mark.thorough) for host in OTHER_HOSTS)]
)
def test_snippet_trains_validates_and_opens_in_detector(host, scenes, tmp_path):
    size = 320 if 'ssd300' in host or 'nasfpn' in host else 128
    runner = RUNNERS.build(make_host_config(host, scenes, tmp_path, size))
    assert size // 2 <= max(runner.train_dataloader.dataset[0]['inputs'].shape) <= 2 * size
    input_shapes = []
    runner.model.backbone.register_forward_pre_hook(lambda _, inputs: input_shapes.append(inputs[0].shape))
    runner.train()
    assert 'val/coco/bbox_mAP' in runner.message_hub.log_scalars
    assert size <= max(input_shapes[-1]) <= 2 * size
    assert Config.fromfile(tmp_path / 'run/host.py').model.bbox_head.in_channels == runner.model.bbox_head.in_channels

    detector = Detector(tmp_path / 'run/iter_1.pth', 'cpu')
    assert max(detector.spec.preprocessing.size) == size
    # An untrained model may have no boxes, so its heatmaps show that the image went through it.
    assert detector(scenes / 'val/00001.jpg', 0).size == (320, 240)
    assert detector.compute_heatmaps(scenes / 'val/00001.jpg').shape == (2, 240, 320)
    top_left_logits = detector.model(torch.zeros(1, 3, size, size))[0][0]
    assert top_left_logits.shape[2] == size // 4
