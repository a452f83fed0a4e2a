"""The validation of ``train()``'s options, and their effect on the config."""

import numpy as np
import pytest
from mmengine.config import Config

import cornernet_mmdet
from cornernet_mmdet.config_files import get_preset_paths
from cornernet_mmdet.data.size_config import get_test_size
from cornernet_mmdet.training.options import TrainOptions
from cornernet_mmdet.training.overrides import format_overrides
from cornernet_mmdet.utils.config_search import get_type_name
from cornernet_mmdet.utils.errors import InputError

from .planning import plan_cpu_run


def test_options_are_written_to_config(scenes):
    cfg = plan_cpu_run(scenes, size=160, lr=0.02, flip=False, batch_size=3, tensorboard=True)
    transforms = {get_type_name(transform): transform for transform in cfg.train_dataloader.dataset.pipeline}
    crop = transforms['RandomScaledCrop']
    assert (get_test_size(cfg), crop.long_side, crop.size) == (160, 160, 160)
    assert 'RandomFlip' not in transforms
    assert cfg.optim_wrapper.optimizer.lr == 0.02
    assert cfg.train_dataloader.batch_size == 3
    assert cfg.request.model == 'tiny'
    assert cfg.visualizer.vis_backends[-1].type == 'TensorboardVisBackend'


def test_string_overrides_are_applied_before_automatic_settings(scenes):
    overrides = [
        'train_cfg.max_iters=50',
        'class_names=star,box',
        'size=96',
        'model.fast=false',
        'val_dataloader.dataset.pipeline.1.interpolation=area',
    ]
    cfg = plan_cpu_run(scenes, set=overrides)
    assert (cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (50, 10)
    assert cfg.model.bbox_head.num_classes == 2
    assert get_test_size(cfg) == 96
    assert cfg.model.fast is False
    assert cfg.val_dataloader.dataset.pipeline[1].interpolation == 'area'


def test_dict_overrides_keep_their_values(scenes):
    overrides = {'optim_wrapper.optimizer': dict(type='SGD', lr=0.1), 'load_from': "it's, {{x}}"}
    cfg = plan_cpu_run(scenes, set=format_overrides(overrides))
    assert (cfg.optim_wrapper.optimizer, cfg.load_from) == tuple(overrides.values())


def test_overrides_accept_numpy_values_and_paths(tmp_path):
    overrides = format_overrides({'a': np.float64(0.1), 'b': [np.int64(3)], 'c': tmp_path})
    assert TrainOptions(set=overrides).overrides == dict(a=0.1, b=[3], c=str(tmp_path))


def test_numpy_options_are_converted_to_builtin_types():
    options = TrainOptions(epochs=np.int64(2), lr=np.float32(0.5), flip=np.False_)
    assert repr((options.epochs, options.lr, options.flip)) == '(2, 0.5, False)'


@pytest.mark.parametrize(
    'options, message',
    [
        (dict(set=['modle.fast=False']), 'has no modle'),
        (dict(set=['model.bakbone.depth=3']), r'has no model\.bakbone'),
        (dict(set=['param_scheduler.9.end=3']), r'has no param_scheduler\.9'),
        (dict(set=['lr']), 'KEY=VALUE'),
        (dict(set=['model.a=[1,(2]']), 'brackets'),
        (dict(size=7), 'size must be an integer from 32 to 131072, got 7'),
        (dict(epochs=1.5), 'epochs must be an integer of at least 1'),
        (dict(lr=float('nan')), 'lr must be a positive number'),
        (dict(flip='no'), 'flip must be True or False'),
        (dict(model='dino', size=4096), 'at most 8 times the images. long side of 320, got 4096'),
        (dict(minutes=0), 'minutes must be a positive number'),
        (dict(minutes=1, epochs=2), '--minutes and --epochs both set'),
        (dict(minutes=1, set=['train_cfg.max_iters=5']), r'--minutes and train_cfg\.max_iters both set'),
        (dict(model='yolo'), 'must be dino, hg104, mobile, r18, tiny or a config'),
        (dict(set=['optim_wrapper.optimizer.lrr=3']), 'cannot start.*lrr'),
    ],
)
def test_invalid_option_is_reported_and_leaves_run_directory_empty(options, message, scenes, tmp_path):
    with pytest.raises(InputError, match=message):
        cornernet_mmdet.train(scenes, tmp_path, **dict(model='tiny') | options)
    assert not list(tmp_path.glob('[!.]*'))


def test_preset_names_match_their_configs():
    preset_names = {name: Config.fromfile(path).preset.name for name, path in get_preset_paths().items()}
    assert preset_names == {name: name for name in ('dino', 'mobile', 'tiny', 'r18', 'hg104')}
