"""Migration of the configs, checkpoints and ONNX metadata that releases stored."""

import json
import zipfile
from dataclasses import replace

import onnx
import pytest
import torch
from mmengine.config import Config

from cornernet_mmdet.checkpoints.checkpoint import Checkpoint
from cornernet_mmdet.checkpoints.checkpoint_io import read_checkpoint
from cornernet_mmdet.checkpoints.migrations import (
    CONFIG_VERSION,
    is_saved_config,
    migrate_config,
    migrate_onnx_metadata,
    migrate_profile,
)
from cornernet_mmdet.spec import ModelSpec
from cornernet_mmdet.utils.errors import InputError

from ..stored import FORMAT_1, FORMAT_2, TINY_SCENES_CHECKPOINT

TIMED_LOOP = "train_cfg = dict(type='cornernet_mmdet.TimedLoop', minutes=1, max_iters=1000, val_steps=0.2)\n"
CROP_FROM_VARIABLE = (
    'size = 192\n'
    "train_dataloader = dict(dataset=dict(pipeline=[dict(type='cornernet_mmdet.RandomScaledCrop', size=192)]))\n"
)


@pytest.fixture
def load_config_text(tmp_path):
    def load(text, name='config.py'):
        (tmp_path / name).write_text(text)
        return Config.fromfile(tmp_path / name)

    return load


@pytest.fixture(scope='module')
def format_2_spec():
    return Checkpoint.read(FORMAT_2).spec


def test_released_configs_only_gain_a_version(load_config_text):
    with zipfile.ZipFile(FORMAT_1.with_name('format_2_run.zip')) as archive:
        texts = [torch.load(FORMAT_1)['meta']['cfg'], archive.read('config.py').decode()]
    for text in texts:
        cfg = load_config_text(text)
        expected = cfg.to_dict() | dict(config_version=CONFIG_VERSION)
        migrate_config(cfg)
        assert cfg.to_dict() == expected


def test_user_config_is_unchanged(load_config_text):
    cfg = load_config_text(f"{TIMED_LOOP}{CROP_FROM_VARIABLE}resume = 'auto'\n")
    expected = cfg.to_dict()
    migrate_config(cfg, reset_resume=True)
    assert cfg.to_dict() == expected
    assert not is_saved_config(cfg)


def test_config_that_inherits_from_saved_config_is_migrated(load_config_text):
    load_config_text(f"{TIMED_LOOP}request = dict(model='tiny')\n", 'saved.py')
    cfg = load_config_text("_base_ = ['saved.py']\ntrain_cfg = dict(minutes=5)\n")
    migrate_config(cfg)
    assert cfg.train_cfg == dict(type='cornernet_mmdet.TimedLoop', minutes=5, max_iters=1000)
    assert cfg.request == dict(model='tiny', unlabelled='background')
    assert cfg.config_version == CONFIG_VERSION


@pytest.mark.parametrize(
    'text, reset_resume, expected',
    [("launcher = 'none'", True, False), ("launcher = 'none'", False, 'auto'), ('config_version = 2', True, 'auto')],
)
def test_saved_resume_is_reset_only_on_request(load_config_text, text, reset_resume, expected):
    cfg = load_config_text(f"{text}\nresume = 'auto'\n")
    migrate_config(cfg, reset_resume=reset_resume)
    assert cfg.resume == expected


def test_size_variable_is_cleared_unless_it_is_an_override(load_config_text):
    cfg = load_config_text(f"{CROP_FROM_VARIABLE}launcher = 'none'\n")
    migrate_config(cfg)
    assert cfg.size is None

    cfg = load_config_text(CROP_FROM_VARIABLE.replace('size = 192', "launcher = 'none'"))
    cfg.size = 192
    migrate_config(cfg)
    assert cfg.size == 192


@pytest.mark.parametrize('version', [CONFIG_VERSION + 1, 0, '2'])
def test_unknown_config_version_is_rejected(load_config_text, version):
    with pytest.raises(InputError, match=rf'config\.py has config_version={version!r}, .* Upgrade the package'):
        migrate_config(load_config_text(f'config_version = {version!r}\n'))


@pytest.mark.parametrize('path, expected', [(FORMAT_1, 1), (FORMAT_2, 1), (TINY_SCENES_CHECKPOINT, 2)])
def test_checkpoint_has_split_version_of_its_release(path, expected):
    assert read_checkpoint(path)['meta']['split_version'] == expected
    assert Checkpoint.read(path).spec.split_version == expected


def test_format_1_checkpoint_gets_spec_of_format_2(format_2_spec):
    assert Checkpoint.read(FORMAT_1).spec == replace(format_2_spec, profile=None)
    assert format_2_spec.preprocessing.size == (320, 320)
    assert format_2_spec.preset == 'tiny'
    assert format_2_spec.profile.usual_size == (320, 240)


@pytest.mark.parametrize('measured_range, expected_range', [(None, None), ((0, 4096), (0, 2**16))])
def test_missing_profile_assumes_16_bit_images(format_2_spec, measured_range, expected_range):
    profile = replace(format_2_spec.profile, pixel_range=measured_range)
    spec = migrate_profile(replace(format_2_spec, profile=None), lambda: profile)
    assert spec.profile == replace(profile, pixel_range=expected_range)
    assert migrate_profile(format_2_spec, pytest.fail) is format_2_spec


@pytest.mark.parametrize('name, expected_size', [('format_1.onnx', None), ('format_2.onnx', (160, 160))])
def test_onnx_metadata_gets_complete_spec(name, expected_size):
    metadata = {entry.key: entry.value for entry in onnx.load(FORMAT_1.with_name(name)).metadata_props}
    spec = ModelSpec.from_dict(json.loads(migrate_onnx_metadata(metadata)['spec']))
    assert list(spec.classes) == json.loads(metadata['classes'])
    assert spec.score_thr == float(metadata['score_thr'])
    assert spec.preprocessing.size == expected_size
    assert spec.split_version == 1
