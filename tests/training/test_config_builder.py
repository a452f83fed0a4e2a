"""The automatic settings fill in only the values that the user has not set."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import Config

from cornernet_mmdet import compat
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.data.flip_config import has_horizontal_flip
from cornernet_mmdet.data.size_config import get_crop_size, get_test_size
from cornernet_mmdet.training.config_builder import build_training_config, load_dataset_and_build_config
from cornernet_mmdet.training.options import TrainOptions
from cornernet_mmdet.training.overrides import format_overrides
from cornernet_mmdet.utils import cpu_count
from cornernet_mmdet.utils.config_search import find_configs
from cornernet_mmdet.utils.errors import InputError

from ..helpers import CONFIGS
from ..stored import FORMAT_1, FORMAT_2, write_edited_checkpoint
from .planning import write_user_config

CROP_TEMPLATE = (
    'pipeline = _base_.train_pipeline\n'
    'pipeline[2].update({})\n'
    'train_dataloader = dict(dataset=dict(pipeline=pipeline))\n'
)


@pytest.fixture(scope='module')
def plan_config(scenes, tmp_path_factory):
    """A function that plans a user's config, given as the text below its ``_base_`` line, on 12 training images."""
    reader = DatasetReader(scenes)
    path = tmp_path_factory.mktemp('configs') / 'user_config.py'

    def plan_text(text='', base='tiny', **options):
        return build_training_config(reader, TrainOptions(write_user_config(path, text, base), gpus=0, **options))

    return plan_text


def get_setting(cfg, dotted_key):
    for key in dotted_key.split('.'):
        cfg = cfg[key]
    return cfg


def format_config(values):
    """Return the text of a config that sets ``values``, which has dotted keys."""
    cfg = Config()
    cfg.merge_from_dict(values)
    return ''.join(f'{key} = {value!r}\n' for key, value in cfg.to_dict().items())


# Each list starts with the value in the tiny preset, which a comparison by value would mistake for a default.
AUTOMATIC_SETTINGS = {
    'model.test_cfg.flip': [False, True],
    'model.test_cfg.max_per_img': [100, 20],
    'train_dataloader.num_workers': [0, 3],
    'train_dataloader.batch_size': [6, 3],
    'train_dataloader.sampler.type': ['InfiniteSampler', 'DefaultSampler'],
    'train_dataloader.dataset.cache_gib': [0],
    'train_cfg.max_iters': [2000, 70],
    'train_cfg.val_interval': [1000, 7],
    'optim_wrapper.optimizer.lr': [4e-3, 0.5],
    'default_hooks.checkpoint.interval': [500, 11],
    'default_hooks.checkpoint.max_keep_ckpts': [3, -1],
    'default_hooks.logger.interval': [50, 2],
    'auto_scale_lr.base_batch_size': [6, 64],
    'val_evaluator.best_score_thr': [False],
}


@settings(max_examples=12)
@given(
    st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in AUTOMATIC_SETTINGS.items()}),
    st.booleans(),
)
def test_user_settings_are_kept(plan_config, values, is_in_file):
    cfg = plan_config(format_config(values)) if is_in_file else plan_config(set=format_overrides(values))
    actual = {key: get_setting(cfg, key) for key in values}
    assert repr(actual) == repr(values)


def test_user_value_equal_to_default_is_kept_and_inherited_value_is_replaced(plan_config):
    user_cfg = plan_config('model = dict(test_cfg=dict(flip=True))\ntrain_dataloader = dict(batch_size=6)', 'hg104')
    default_cfg = plan_config('', 'hg104')
    assert (user_cfg.model.test_cfg.flip, user_cfg.train_dataloader.batch_size) == (True, 6)
    assert (default_cfg.model.test_cfg.flip, default_cfg.train_dataloader.batch_size) == (False, 2)
    assert type(default_cfg.model.fast) is bool


def test_copied_preset_counts_as_default_unless_modified(plan_config, tmp_path):
    preset = shutil.copytree(CONFIGS, tmp_path / 'configs') / 'cornernet_tiny.py'
    preset.write_bytes(preset.read_bytes().replace(b'\n', b'\r\n'))
    assert plan_config(base=preset).train_cfg.max_iters == 600
    preset.write_text(preset.read_text().replace('max_iters=2000', 'max_iters=2001'))
    assert plan_config(base=preset).train_cfg.max_iters == 2001


@pytest.mark.parametrize(
    'schedule, options, expected_steps',
    [
        ([dict(type='CosineAnnealingLR', by_epoch=False, end=3000)], {}, 3000),
        ([dict(type='CosineAnnealingLR', by_epoch=False, end=3000)], dict(minutes=1), 3000),
        ([dict(type='CosineAnnealingLR', by_epoch=False, end=3000)], dict(epochs=5), 10),
        ([dict(type='CosineAnnealingLR', by_epoch=False, T_max=90)], {}, 90),
        ([dict(type='CosineAnnealingLR', by_epoch=False)], {}, 600),
        ([dict(type='LinearLR', by_epoch=False, end=400)], {}, 600),
        ([dict(type='LinearLR', by_epoch=False, end=400), dict(type='PolyLR', by_epoch=False, begin=400)], {}, 600),
        ([dict(type='MultiStepLR', by_epoch=False, milestones=[900])], {}, 901),
        (dict(_delete_=True, type='CosineAnnealingLR', by_epoch=False, end=50), {}, 50),
        (None, {}, 600),
        ([], {}, 600),
    ],
)
def test_user_schedule_is_kept_and_determines_default_length(plan_config, schedule, options, expected_steps):
    cfg = plan_config(f'param_scheduler = {schedule!r}', **options)
    if isinstance(schedule, dict):
        schedule = {key: value for key, value in schedule.items() if key != '_delete_'}
    assert (cfg.param_scheduler, cfg.train_cfg.max_iters) == (schedule, expected_steps)


def test_only_preset_warmup_is_shortened(plan_config):
    assert plan_config(epochs=25).param_scheduler[0].end == 5
    assert plan_config(epochs=25, set=['param_scheduler.0.end=20']).param_scheduler[0].end == 20


def test_epoch_scheduler_is_converted_for_step_loop(plan_config):
    cfg = plan_config("param_scheduler = [dict(type='MultiStepLR', milestones=[8, 11], end=12)]")
    expected = dict(type='MultiStepLR', milestones=[8, 11], end=12, convert_to_iter_based=True, epoch_length=2)
    assert (cfg.param_scheduler, cfg.train_cfg.max_iters) == ([expected], 24)


@pytest.mark.parametrize(
    'base, text, options, expected',
    [
        ('hg104', 'train_cfg = dict(max_epochs=7)', {}, dict(max_epochs=7, val_interval=2)),
        ('hg104', 'train_cfg = dict(val_interval=3)', dict(epochs=9), dict(max_epochs=9, val_interval=3)),
        ('dino', 'train_cfg = dict(max_epochs=5)', {}, dict(max_epochs=5, val_interval=1)),
        ('tiny', 'train_cfg = dict(max_epochs=7)', dict(epochs=2), dict(max_epochs=2, val_interval=1)),
    ],
)
def test_epoch_based_config_keeps_epoch_loop(plan_config, base, text, options, expected):
    cfg = plan_config(text, base, **options)
    assert cfg.train_cfg == dict(expected, type='EpochBasedTrainLoop')
    assert (cfg.train_dataloader.sampler.type, cfg.default_hooks.checkpoint.by_epoch) == ('DefaultSampler', True)


def test_epoch_interval_is_rejected_with_minutes(plan_config):
    with pytest.raises(InputError, match=r'train_cfg\.val_interval in epochs'):
        plan_config('train_cfg = dict(val_interval=3)', 'hg104', minutes=1)


def test_options_override_user_config(plan_config):
    text = CROP_TEMPLATE.format('long_side=200') + format_config(
        {'train_cfg.max_iters': 70, 'optim_wrapper.optimizer.lr': 0.5}
    )
    cfg = plan_config(text, epochs=2, lr=0.1, size=96)
    assert (cfg.train_cfg.max_iters, cfg.optim_wrapper.optimizer.lr, get_test_size(cfg)) == (4, 0.1, 96)
    assert cfg.train_dataloader.dataset.pipeline[2].long_side == 96


def test_user_training_size_reaches_default_pipelines(plan_config):
    cfg = plan_config(CROP_TEMPLATE.format('long_side=200, size=224'))
    scales = [resize['scale'][0] for resize in find_configs([cfg.test_dataloader, cfg.tta_pipeline], 'Resize')]
    assert (get_test_size(cfg), get_crop_size(cfg), scales) == (200, 224, [200, 200, 100, 150, 250, 300])


def test_val_pipeline_without_resize_keeps_native_resolution(plan_config):
    text = 'pipeline = _base_.test_pipeline\ndel pipeline[1]\nval_dataloader = dict(dataset=dict(pipeline=pipeline))'
    cfg = plan_config(text)
    assert (get_test_size(cfg), cfg.train_dataloader.dataset.pipeline[2].long_side) == (None, None)


def test_user_metainfo_and_unlabelled_are_kept(scenes, tmp_path):
    text = "unlabelled = 'skip'\ntrain_dataloader = dict(dataset=dict(metainfo=dict(classes=['star', 'box'])))"
    reader, cfg = load_dataset_and_build_config(
        scenes, TrainOptions(write_user_config(tmp_path / 'user_config.py', text), gpus=0)
    )
    assert (reader.unlabelled, cfg.val_dataloader.dataset.unlabelled) == ('skip', 'skip')
    assert cfg.val_dataloader.dataset.metainfo.classes == ['star', 'box']


def test_user_classes_seed_and_length_are_kept(plan_config):
    cfg = plan_config("class_names = ['star']\nrandomness = dict(seed=7)\ntrain_cfg = dict(max_iters=3)")
    assert (cfg.model.bbox_head.num_classes, cfg.randomness.seed, cfg.train_cfg.max_iters) == (1, 7, 3)


def test_syntax_error_in_user_config_is_reported(plan_config):
    with pytest.raises(InputError, match=r'user_config\.py cannot be read: SyntaxError'):
        plan_config('model = dict(')


def test_saved_config_is_migrated_when_used_as_model(plan_config):
    text = "launcher = 'none'\ntrain_cfg = dict(type='cornernet_mmdet.TimedLoop', minutes=1, val_steps=5)"
    cfg = plan_config(text, epochs=2)
    assert cfg.train_cfg == dict(type='cornernet_mmdet.StepLoop', max_iters=4, val_interval=2)


def test_fine_tuning_merges_user_and_checkpoint_arguments(plan_config):
    inherited = plan_config(weights=str(FORMAT_2)).model.backbone
    merged = plan_config('model = dict(backbone=dict(with_cp=True))', weights=str(FORMAT_2)).model.backbone
    assert merged == inherited | dict(with_cp=True)
    assert inherited.feat_channel < 32


def test_fine_tuning_inherits_no_flip(plan_config, tmp_path):
    def remove_flip(content):
        content['meta']['cfg'] = compat.copy_as_literal_config(plan_config(flip=False)).pretty_text

    weights = str(write_edited_checkpoint(tmp_path / 'a.pth', remove_flip, FORMAT_2))
    assert not has_horizontal_flip(plan_config(weights=weights))
    assert has_horizontal_flip(plan_config(weights=weights, flip=True))


@pytest.mark.parametrize('flip', [None, True])
def test_fine_tuning_inherits_flip(plan_config, flip):
    assert has_horizontal_flip(plan_config(weights=str(FORMAT_1), flip=flip))


def test_no_flip_reaches_nested_flips_and_flip_testing(plan_config):
    text = "pipeline = _base_.train_pipeline\npipeline[4] = dict(type='RandomChoice', transforms=[[pipeline[4]], []])\n"
    text += 'train_dataloader = dict(dataset=dict(pipeline=pipeline))\nmodel = dict(test_cfg=dict(flip=True))'
    assert has_horizontal_flip(plan_config(text))
    cfg = plan_config(text, flip=False)
    assert (has_horizontal_flip(cfg), cfg.model.test_cfg.flip) == (False, False)


@pytest.mark.parametrize(
    'affinity_count, cpu_max, expected_workers',
    [(2, 'max 100000', 0), (128, '200000 100000', 0), (32, 'max 100000', 4)],
)
def test_worker_count_follows_usable_cores(
    plan_config, affinity_count, cpu_max, expected_workers, tmp_path, monkeypatch
):
    monkeypatch.setattr('os.cpu_count', lambda: 128)
    monkeypatch.setattr('os.process_cpu_count', lambda: affinity_count, raising=False)
    monkeypatch.setattr(cpu_count, '_CGROUP_CPU_LIMIT', tmp_path / 'cpu.max')
    (tmp_path / 'cpu.max').write_text(cpu_max)
    loader = plan_config().train_dataloader
    assert (loader.num_workers, loader.persistent_workers) == (expected_workers, expected_workers > 0)


def test_user_val_root_is_kept(plan_config, scenes, tmp_path):
    cfg = plan_config(format_config({'val_dataloader.dataset.data_root': str(tmp_path)}))
    assert cfg.train_dataloader.dataset.data_root == str(scenes)
    assert cfg.val_dataloader.dataset.data_root == str(tmp_path)
