"""Any registered backbone, neck or grouping that trains also predicts and exports."""

import re
import sys

import cv2
import numpy as np
import pytest
import torch
from mmdet.registry import MODELS as MMDET_MODELS
from mmdet.registry import RUNNERS
from mmengine.config import Config

from cornernet_mmdet import Detector, train
from cornernet_mmdet.models.utils import MapShape
from cornernet_mmdet.registry import MODELS
from cornernet_mmdet.utils import user_modules
from cornernet_mmdet.utils.errors import InputError

from ..helpers import CONFIGS, ROOT
from ..runs import invoke_cli, make_small_config
from .comparison import assert_same_boxes

BACKBONES = dict(
    transformer=dict(
        type='SwinTransformer', embed_dims=8, depths=(1, 2), num_heads=(1, 2), strides=(4, 2), out_indices=(0, 1)
    ),
    depthwise=dict(type='MobileNetV2', widen_factor=0.25, out_indices=(1, 2)),
    cspnext=dict(type='CSPNeXt', deepen_factor=0.1, widen_factor=0.125, out_indices=(1, 2)),
)


def write_docs_example(path, keyword):
    """Write the manual's Python example that contains ``keyword`` to ``path``."""
    examples = re.findall(r'```python\n(.*?)```', (ROOT / 'docs/mmdetection.md').read_text(), re.DOTALL)
    (code,) = (example for example in examples if keyword in example)
    path.write_text(code.replace('path/to/configs', str(CONFIGS)))
    return path


def train_with_backbone(backbone, scenes, work_dir):
    """Train for two steps, and return the Runner and its checkpoint."""
    cfg = make_small_config('cornernet_r18', scenes, work_dir, custom_hooks=[])
    cfg.model.backbone = BACKBONES[backbone]
    cfg.model.neck.channels = [16, 16]
    cfg.model.test_cfg.score_thr = 0
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', by_epoch=False)
    runner = RUNNERS.build(cfg)
    for layer in runner.model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1.0  # so that two steps give usable running statistics
    runner.train()
    return runner, work_dir / 'iter_2.pth'


def assert_detector_matches_validation(detector, runner, image):
    expected = runner.model.eval().test_step(next(iter(runner.val_dataloader)))[0].pred_instances
    assert len(expected)
    assert np.allclose(detector(image, 0).scores, expected.scores.cpu(), atol=1e-4)


def unregister_docs_grouping():
    sys.modules.pop('my_grouping', None)
    MODELS.module_dict.pop('SizeGrouping', None)


@pytest.fixture
def grouping_path(tmp_path, monkeypatch):
    """The manual's custom grouping, as an importable file. Its import is undone afterward."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(user_modules, 'imported_sources', [])
    yield write_docs_example(tmp_path / 'my_grouping.py', '# my_grouping.py')
    unregister_docs_grouping()


@pytest.mark.slow
def test_custom_backbone_predicts_as_in_validation(scenes, tmp_path, float32):
    runner, checkpoint = train_with_backbone('cspnext', scenes, tmp_path)
    assert_detector_matches_validation(Detector(checkpoint), runner, cv2.imread(str(scenes / 'val/00001.jpg')))


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize('backbone', ['transformer', 'depthwise'])
def test_custom_backbone_predicts_and_exports(backbone, scenes, tmp_path, float32):
    runner, checkpoint = train_with_backbone(backbone, scenes, tmp_path)
    detector = Detector(checkpoint)
    image = cv2.imread(str(scenes / 'val/00001.jpg'))
    assert_detector_matches_validation(detector, runner, image)

    invoke_cli('export', checkpoint, '--out', tmp_path / 'a.onnx')
    exported = Detector(tmp_path / 'a.onnx')
    for test_image in (image, image[:, :100]):
        assert_same_boxes(detector, exported, test_image)
    resized = exported.backend.resize_image(image, None)
    outputs = exported.backend.session.run(None, dict(images=np.stack([resized[::-1], resized, resized])))
    assert np.allclose(outputs[1][2, :3], detector(image, 0).scores[:3], atol=2e-3)


@pytest.mark.slow
def test_docs_grouping_trains_predicts_and_exports(grouping_path, scenes, tmp_path, float32):
    config_path = write_docs_example(tmp_path / 'my_config.py', 'cornernet_mmdet.SizeGrouping')
    overrides = {'model.backbone.downsample_times': 1, 'model.test_cfg.score_thr': 0}
    checkpoint = train(scenes, tmp_path / 'run', model=config_path, epochs=1, size=96, set=overrides)
    assert type(Detector(checkpoint).model.bbox_head.stacks[0].grouping).__name__ == 'SizeGrouping'

    unregister_docs_grouping()
    image_path = scenes / 'val/00001.jpg'
    predict_args = ['predict', checkpoint, image_path, '--out', tmp_path / 'out']
    with pytest.raises(InputError, match='Training imported my_grouping') as error:
        invoke_cli(*predict_args)
    assert '--import' in str(error.value)
    assert invoke_cli('--import', grouping_path, *predict_args).exit_code == 0

    invoke_cli('export', checkpoint, '--out', tmp_path / 'a.onnx', '--size', 240, 320)
    assert_same_boxes(Detector(checkpoint), Detector(tmp_path / 'a.onnx'), cv2.imread(str(image_path)))


def test_docs_backbone_needs_no_in_channels(tmp_path):
    config_path = write_docs_example(tmp_path / 'mobile.py', 'MobileNetV2')
    model = MMDET_MODELS.build(Config.fromfile(config_path).model)
    assert [layer.in_channels for layer in model.neck.lateral] == [24, 32, 96]
    assert model.get_feature_shapes() == [MapShape(64, 4), MapShape(192, 16)]
