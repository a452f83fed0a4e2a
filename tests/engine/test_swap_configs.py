"""CornerHead in MMDetection's detectors."""

import cv2
import pytest
import torch
from mmdet.registry import MODELS, RUNNERS
from mmengine.config import Config

from cornernet_mmdet import Detector
from cornernet_mmdet.data.synthetic import CLASSES
from cornernet_mmdet.export.verification import trace_and_verify
from cornernet_mmdet.utils.errors import InputError

from ..helpers import (
    build_small_model,
    calibrate_batch_norms,
    compute_losses,
    load_config,
    make_detector,
    make_random_batch,
    make_sample,
)
from ..runs import make_small_config
from .helpers import read_checkpoint_step, run_tool, shrink_resnet50

# The head of the swap configs in release 0.2.0.
FORMAT_1_HEAD = dict(
    type='cornernet_mmdet.CornerHead',
    num_classes=4,
    in_channels=256,
    feat_channels=16,
    grouping=dict(type='cornernet_mmdet.VerifierGrouping'),
)
MISMATCH_MESSAGE = r'Use the config in its work directory, or open it with cornernet_mmdet\.Detector'


@pytest.mark.parametrize('name', ['retinanet_r50_fpn', 'fcos_r50_fpn', 'centernet_r18', 'rtmdet_tiny'])
def test_every_parameter_gets_gradient(name):
    cfg = load_config(f'swap/{name}')
    model = MODELS.build(cfg.model)
    sum(compute_losses(model, make_random_batch(size=(160, 160))).values()).backward()
    assert [key for key, param in model.named_parameters() if param.requires_grad and param.grad is None] == []
    assert 'find_unused_parameters' not in cfg


def build_head(**options):
    defaults = dict(type='cornernet_mmdet.CornerHead', num_classes=1, in_channels=8)
    return MODELS.build(dict(defaults, test_cfg=dict(distance_threshold=100), **options)).eval()


@pytest.mark.parametrize(
    'options, expected_levels',
    [(dict(in_indices=[0, 1, 2]), [0]), (dict(in_indices=[2, 1]), [1]), (dict(num_levels=3), [0, 1, 2])],
)
def test_prediction_depends_on_selected_levels(options, expected_levels):
    head = build_head(**options)
    features = [torch.randn(1, 8, side, side) for side in (8, 4, 2)]

    def predict_scores(negated_level=None):
        inputs = [-feature if level == negated_level else feature for level, feature in enumerate(features)]
        return head.predict(inputs, [make_sample()])[0].scores

    assert [level for level in range(3) if not torch.equal(predict_scores(level), predict_scores())] == expected_levels


def test_head_rejects_inconsistent_levels():
    with pytest.raises(ValueError, match='num_levels is 3, but the head was given 2'):
        build_head(num_levels=3)([torch.zeros(1, 8, 4, 4)] * 2)
    with pytest.raises(ValueError, match='leave out in_indices'):
        build_head(num_levels=3, in_indices=[0, 1, 2])


@pytest.mark.slow
@pytest.mark.parametrize(
    'name, host_config',
    [
        ('rtmdet_tiny', 'rtmdet/rtmdet_tiny_8xb32-300e_coco.py'),
        ('fcos_r50_fpn', 'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py'),
    ],
)
def test_host_checkpoint_initializes_backbone_and_neck(name, host_config, scenes, tmp_path):
    (tmp_path / 'host.py').write_text(f"_base_ = ['mmdet::{host_config}']")
    host_cfg = Config.fromfile(tmp_path / 'host.py')
    shrink_resnet50(host_cfg)
    host_weights = MODELS.build(host_cfg.model).state_dict()
    torch.save(dict(state_dict=host_weights), tmp_path / 'host.pth')
    cfg = make_small_config(f'swap/{name}', scenes, tmp_path, load_from=str(tmp_path / 'host.pth'), custom_hooks=[])
    shrink_resnet50(cfg)
    cfg.optim_wrapper.optimizer.lr = 0
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', by_epoch=False, save_optimizer=False)
    RUNNERS.build(cfg).train()

    detector = Detector(tmp_path / 'iter_2.pth', 'cpu')
    params = {key: param for key, param in detector.model.named_parameters() if not key.startswith('bbox_head')}
    assert len(params) > 100
    assert all(torch.equal(param, host_weights[key]) for key, param in params.items())
    assert detector.classes == sorted(CLASSES)
    boxes = detector(cv2.imread(str(scenes / 'val/00001.jpg')), 0).boxes
    assert len(boxes) > 0
    assert (boxes <= [320, 240] * 2).all()


@pytest.mark.parametrize(
    'name, neck_type, channels', [('retinanet_r50_fpn', 'FPN', 256), ('centernet_r18', 'CTResNetNeck', 64)]
)
def test_format_1_weights_are_rejected_under_current_config(name, neck_type, channels, scenes, tmp_path):
    cfg = make_small_config(f'swap/{name}', scenes, tmp_path, load_from=str(tmp_path / 'format_1.pth'))
    shrink_resnet50(cfg)
    format_1_modules = dict(
        neck=dict(cfg.model.neck, type=neck_type), bbox_head=dict(FORMAT_1_HEAD, in_channels=channels)
    )
    torch.save(dict(state_dict=MODELS.build(cfg.model.to_dict() | format_1_modules).state_dict()), cfg.load_from)
    with pytest.raises(InputError, match=MISMATCH_MESSAGE):
        RUNNERS.build(cfg).test()


@pytest.mark.slow
def test_format_1_run_resumes_only_with_its_saved_config(scenes, tmp_path):
    def make_config():
        cfg = make_small_config('swap/retinanet_r50_fpn', scenes, tmp_path)
        shrink_resnet50(cfg)
        cfg.default_hooks.checkpoint = dict(type='CheckpointHook', by_epoch=False)
        return cfg

    format_1_cfg = make_config()
    format_1_cfg.model.bbox_head = FORMAT_1_HEAD
    RUNNERS.build(format_1_cfg).train()
    saved_config = tmp_path / 'retinanet_r50_fpn.py'

    current_cfg = make_config()
    current_cfg.resume = True
    with pytest.raises(InputError, match=MISMATCH_MESSAGE):
        RUNNERS.build(current_cfg).train()
    run_tool('train', saved_config, '--resume', '--cfg-options', 'train_cfg.max_iters=3')
    assert read_checkpoint_step(tmp_path / 'iter_3.pth') == 3


@pytest.mark.slow
@pytest.mark.thorough
def test_pyramid_head_exports_to_onnx(tmp_path):
    overrides = {
        'backbone': dict(type='ResNet', depth=18, base_channels=8, out_indices=(1, 2), num_stages=4, norm_eval=False),
        'neck': dict(type='FPN', out_channels=8, num_outs=3),
        'bbox_head.num_levels': 3,
    }
    model = calibrate_batch_norms(build_small_model('VerifierGrouping', width=8, **overrides), make_random_batch())
    result = trace_and_verify(make_detector(model).backend, tmp_path)[1]
    assert result.reproduced_count > 0.9 * result.box_count > 0
