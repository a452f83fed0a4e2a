"""Loading checkpoints and pretrained backbone weights into a Runner's model."""

import shutil

import pytest
import torch
from mmdet.registry import MODELS, RUNNERS

from cornernet_mmdet.engine.hooks.checkpoint_hook import find_latest_checkpoint
from cornernet_mmdet.utils.errors import InputError

from ..helpers import load_config
from ..runs import make_small_config
from ..stored import FORMAT_1, write_edited_checkpoint
from .stored_config import load_stored_config

NARROW_RESNET = dict(stem_channels=8, base_channels=8)


def build_resnet_weights(depth):
    return MODELS.build(dict(NARROW_RESNET, type='ResNet', depth=depth)).state_dict()


def test_checkpoint_with_missing_layer_is_rejected_for_testing(scenes, tmp_path):
    path = write_edited_checkpoint(
        tmp_path / 'a.pth', lambda content: content['state_dict'].pop('bbox_head.stacks.0.grouping.shift.bias')
    )
    with pytest.raises(InputError, match=r"lacks 'bbox_head\.stacks\.0\.grouping\.shift'"):
        RUNNERS.build(load_stored_config(scenes, tmp_path, load_from=str(path))).test()


def test_bare_weights_with_other_class_count_are_rejected_for_testing(scenes, tmp_path):
    cfg = make_small_config('cornernet_hg104', scenes, tmp_path, load_from=str(tmp_path / 'a.pth'))
    torch.save(MODELS.build(cfg.model).state_dict(), tmp_path / 'a.pth')
    with pytest.raises(InputError, match='another number of classes than the 4'):
        RUNNERS.build(cfg).test()


def test_copied_run_does_not_resume_from_checkpoint_of_original(tmp_path):
    for name in ('original', 'copy'):
        (tmp_path / name).mkdir()
        (tmp_path / name / 'last_checkpoint').write_text(str(tmp_path / 'original/iter_9.pth'))
    shutil.copy(FORMAT_1, tmp_path / 'original/iter_9.pth')
    with pytest.raises(InputError, match='no other checkpoint'):
        find_latest_checkpoint(tmp_path / 'copy')


@pytest.mark.parametrize('defect', ['prefixed_keys', 'other_depth', 'not_finite'])
def test_invalid_pretrained_weights_are_rejected(defect, tmp_path):
    weights = build_resnet_weights(50 if defect == 'other_depth' else 18)
    if defect == 'not_finite':
        weights['conv1.weight'] *= torch.nan
    if defect == 'prefixed_keys':
        weights = {f'encoder.{key}': value for key, value in weights.items()}
    torch.save(weights, tmp_path / 'a.pth')
    model_cfg = load_config('cornernet_r18').model
    model_cfg.backbone.update(NARROW_RESNET)
    model_cfg.backbone.init_cfg.checkpoint = str(tmp_path / 'a.pth')
    model = MODELS.build(model_cfg)
    with pytest.raises(InputError, match=r'pretrained weights \S+a\.pth (do not fit|are damaged)'):
        model.init_weights()


@pytest.mark.slow
def test_resume_does_not_need_pretrained_weights(scenes, tmp_path):
    pretrained_path = tmp_path / 'resnet.pth'
    torch.save(build_resnet_weights(18), pretrained_path)
    for max_iters in (1, 2):
        settings = dict(resume='auto', experiment_name=f'offline{max_iters}')
        cfg = make_small_config('cornernet_r18', scenes, tmp_path / 'run', **settings)
        cfg.model.backbone.update(NARROW_RESNET, init_cfg=dict(type='Pretrained', checkpoint=str(pretrained_path)))
        cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None, custom_hooks=[])
        cfg.train_cfg.max_iters = max_iters
        cfg.default_hooks.checkpoint = dict(type='CheckpointHook', by_epoch=False)
        RUNNERS.build(cfg).train()
        pretrained_path.unlink(missing_ok=True)
    assert torch.load(tmp_path / 'run/iter_2.pth')['optimizer']['state'][0]['step'] == 2
