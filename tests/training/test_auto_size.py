"""The image size, crop size and run length that are chosen from the data, and the ``size`` setting."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config

from cornernet_mmdet import compat
from cornernet_mmdet.annotations.annotation_table import AnnotationTable
from cornernet_mmdet.checkpoints.migrations import migrate_config
from cornernet_mmdet.data.size_config import apply_size, get_crop_size, get_test_size
from cornernet_mmdet.engine.work_dir import WorkDir
from cornernet_mmdet.training.auto_size import choose_crop_size, choose_image_size

from ..dataset_writers import LAYOUTS
from ..helpers import load_config
from ..processes import REAL_DATA_ROOT, needs_real_data
from ..stored import FORMAT_1, FORMAT_2, write_edited_checkpoint
from .planning import plan_cpu_run, write_user_config

FIT_CFG = load_config('cornernet_dino').preset.fit


def make_table(image_side, object_sides, labels=None):
    """Return the annotations of one square image with square objects."""
    labels = labels or [0] * len(object_sides)
    rows = [(0, 0, 0, side, side, label, 0, 0) for side, label in zip(object_sides, labels, strict=True)]
    return AnnotationTable.from_rows(None, ['a', 'b'], ['a.jpg'], [(image_side, image_side)], rows)


@given(st.integers(32, 8000), st.lists(st.floats(0.002, 1), min_size=1, max_size=20))
def test_image_and_crop_sizes_are_monotonic_in_object_size(image_side, side_ratios):
    large_objects = make_table(image_side, [ratio * image_side for ratio in side_ratios])
    small_objects = make_table(image_side, [0.5 * ratio * image_side for ratio in side_ratios])
    image_size = choose_image_size(large_objects, FIT_CFG)
    max_image_size = max(min(1024, 1.5 * image_side + 16), 320)
    assert 320 <= image_size <= choose_image_size(small_objects, FIT_CFG) <= max_image_size
    assert image_size % 32 == 0
    small_crop_size = choose_crop_size(small_objects, image_size, FIT_CFG)
    assert 256 <= small_crop_size <= choose_crop_size(large_objects, image_size, FIT_CFG) <= min(image_size, 512)


def test_image_size_weights_classes_equally():
    object_sides = [200] * 99 + [40]
    assert choose_image_size(make_table(1000, object_sides), FIT_CFG) == 320
    assert choose_image_size(make_table(1000, object_sides, labels=[0] * 99 + [1]), FIT_CFG) == 800


@pytest.mark.parametrize('model, expected_size', [('dino', 1024), ('tiny', 1024), ('r18', 1280), ('hg104', 1280)])
def test_many_small_objects_increase_image_size_and_box_limit(model, expected_size, tmp_path):
    images = {'a.jpg': ((1280, 200), [('no', 8 * index, 0, 8 * index + 12, 12) for index in range(150)])}
    LAYOUTS['plain'](tmp_path, dict(train=images, val=images))
    cfg = plan_cpu_run(tmp_path, model)
    WorkDir(tmp_path).save_command_config(cfg)
    cfg = Config.fromfile(tmp_path / 'config.py')
    assert cfg.train_dataloader.dataset.pipeline[2].long_side == expected_size
    assert cfg.val_dataloader.dataset.pipeline[1].scale == (expected_size, expected_size)
    assert cfg.test_dataloader.dataset.pipeline[1].scale == (expected_size, expected_size)
    assert cfg.model.test_cfg.max_per_img == 300


@needs_real_data
def test_harder_datasets_get_larger_images_and_more_steps():
    tables, bccd, aquarium = (plan_cpu_run(REAL_DATA_ROOT / name, None) for name in ('tables', 'bccd', 'aquarium'))
    assert get_test_size(tables) < get_test_size(bccd) < get_test_size(aquarium)
    assert get_crop_size(tables) == get_test_size(tables)
    assert 2 * bccd.train_cfg.max_iters < aquarium.train_cfg.max_iters
    assert bccd.request.model == 'dino'


def test_user_image_and_crop_sizes_are_kept(scenes, tmp_path):
    text = (
        'train_transforms = _base_.train_pipeline\n'
        'train_transforms[2].update(size=96, long_side=200)\n'
        'train_dataloader = dict(dataset=dict(pipeline=train_transforms))\n'
        'val_transforms = _base_.test_pipeline\n'
        'val_transforms[1].update(scale=(200, 200))\n'
        'val_dataloader = dict(dataset=dict(pipeline=val_transforms))\n'
    )
    cfg = plan_cpu_run(scenes, write_user_config(tmp_path / 'user_config.py', text, 'dino'))
    assert (get_test_size(cfg), get_crop_size(cfg)) == (200, 96)


@pytest.mark.parametrize('size, expected_size', [(None, 448), (96, 96)])
def test_fine_tuning_defaults_to_checkpoint_size(size, expected_size, scenes, tmp_path):
    def set_size(content):
        content['meta']['spec']['preprocessing']['size'] = [448, 448]

    weights = write_edited_checkpoint(tmp_path / 'a.pth', set_size, FORMAT_2)
    assert get_test_size(plan_cpu_run(scenes, None, weights=str(weights), size=size)) == expected_size


def test_fine_tuning_format_1_defaults_to_checkpoint_size(scenes, tmp_path):
    def set_size(content):
        content['meta']['cfg'] = re.sub(r'scale=\([\s\d,]+\)', 'scale=(448, 448)', content['meta']['cfg'])

    weights = write_edited_checkpoint(tmp_path / 'a.pth', set_size, FORMAT_1)
    assert get_test_size(plan_cpu_run(scenes, None, weights=str(weights))) == 448


@pytest.mark.parametrize(
    'name', ['cornernet_dino', 'cornernet_tiny', 'cornernet_r18', 'cornernet_hg104', 'swap/retinanet_r50_fpn']
)
def test_size_setting_reaches_all_pipelines(name):
    cfg = load_config(name, size=256)
    apply_size(cfg)
    for split in ('train', 'val', 'test'):
        pipeline = cfg[f'{split}_dataloader'].dataset.pipeline
        resizes = [transform for transform in pipeline if 'long_side' in transform or 'scale' in transform]
        assert [resize.get('long_side') or max(resize['scale']) for resize in resizes] == [256]
    if name.startswith('cornernet'):
        assert sorted(resize.scale[0] for resize in cfg.tta_pipeline[1].transforms[0]) == [128, 192, 256, 320, 384]


@pytest.mark.parametrize('size, saved_keys', [((640, 640), {}), (512, dict(launcher='none'))])
def test_size_variable_in_stored_config_is_not_a_setting(size, saved_keys):
    cfg = load_config('cornernet_r18', size=size, **saved_keys)
    cfg.pop('preset')
    stored_cfg = Config.fromstring(compat.copy_as_literal_config(cfg).pretty_text, '.py')
    migrate_config(stored_cfg)
    apply_size(stored_cfg)
    assert get_test_size(stored_cfg) == 640
    if saved_keys:  # the same value from --cfg-options is a setting
        migrate_config(cfg)
        apply_size(cfg)
        assert get_test_size(cfg) == size
