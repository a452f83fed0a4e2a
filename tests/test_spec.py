"""Serialization and validation of the model spec, and importing the package without a framework."""

import json
import math
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.checkpoints.checkpoint import Checkpoint
from cornernet_mmdet.spec import DataProfile, ModelSpec, compute_resized_shape
from cornernet_mmdet.utils.errors import InputError

from .processes import run_subprocess
from .stored import FORMAT_1, FORMAT_2


def make_container_strategy(items):
    lists = st.lists(items, max_size=3)
    return lists | lists.map(tuple) | st.dictionaries(st.sampled_from('abc'), items)


SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.floats(allow_nan=False) | st.text(max_size=4)
SETTINGS = st.recursive(SCALARS, make_container_strategy)


@pytest.fixture(scope='module')
def spec():
    return Checkpoint.read(FORMAT_2).spec


@given(SETTINGS)
def test_spec_round_trips_through_json(spec, setting):
    spec = replace(spec, network=dict(backbone=setting))
    assert ModelSpec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec


@given(st.data(), SETTINGS)
def test_arbitrary_value_gives_input_error_or_usable_spec(spec, data, value):
    stored = spec.to_dict()
    section = data.draw(st.sampled_from([stored, stored['preprocessing'], stored['profile'], stored['decoding']]))
    section[data.draw(st.sampled_from(list(section)))] = value
    try:
        loaded_spec = ModelSpec.from_dict(stored)
    except InputError as error:
        assert '\n' not in str(error)
    else:
        assert loaded_spec.magnification > 0
        assert loaded_spec.classes
        assert 0 <= (loaded_spec.score_thr or 0) <= 1


@pytest.mark.parametrize(
    'path, value, expected_message',
    [
        ('classes', [], 'classes must be array of length >= 1, got []'),
        ('classes', 'cat', "classes must be array, got 'cat'"),
        ('classes', {'cat'}, "classes must be array, got {'cat'}"),
        ('classes', ['cat', 3], 'classes[1] must be str, got 3'),
        ('preprocessing.std', [0, 1, 1], 'preprocessing.std must be non-zero, got (0.0, 1.0, 1.0)'),
        ('preprocessing.mean', [0, 1], 'preprocessing.mean must be array of length 3, got [0, 1]'),
        ('preprocessing.mean', [0, 1, math.inf], 'preprocessing.mean must be finite, got (0.0, 1.0, inf)'),
        ('preprocessing.pad_value', math.nan, 'preprocessing.pad_value must be finite, got nan'),
        ('preprocessing.size', [64, 96], 'preprocessing.size must be (long side, short side), got (64, 96)'),
        ('preprocessing.max_side', None, 'preprocessing.max_side must be int, got None'),
        ('profile.usual_size', [2, 3], 'profile.usual_size must be (long side, short side), got (2, 3)'),
        ('profile.pixel_range', [9, 9], 'profile.pixel_range must be finite and increasing, got (9, 9)'),
        ('profile', dict(usual_size=[3, 2]), 'profile: Object missing required field longest_side'),
        ('decoding.max_per_img', 0, 'decoding.max_per_img must be non-zero, got 0'),
        ('decoding.local_maximum_kernel', 33, 'decoding.local_maximum_kernel must be int <= 31, got 33'),
        ('network.neck', [dict(type='mmdet.FPN', num_outs=17)], 'network.neck[0].num_outs must be int <= 16, got 17'),
        ('network.neck', {'__tuple__': 3}, 'network.neck must be array, got 3'),
    ],
)
def test_error_names_field_and_value(spec, path, value, expected_message):
    stored = spec.to_dict()
    section_name, _, key = path.rpartition('.')
    section = stored[section_name] if section_name else stored
    section[key] = value
    with pytest.raises(InputError) as error_info:
        ModelSpec.from_dict(stored)
    assert str(error_info.value) == f'Invalid model spec: {expected_message}.'


@pytest.mark.parametrize('key', ['classes', 'preprocessing', 'network', 'decoding'])
def test_missing_required_key_is_rejected(spec, key):
    stored = spec.to_dict()
    del stored[key]
    with pytest.raises(InputError, match=f'{key} is missing'):
        ModelSpec.from_dict(stored)


def test_unknown_keys_are_ignored(spec):
    stored = spec.to_dict()
    for section in (stored, stored['preprocessing'], stored['profile']):
        section['from_a_later_release'] = 1
    assert ModelSpec.from_dict(stored) == spec


def test_profile_is_validated_on_its_own(spec):
    stored_profile = spec.to_dict()['profile']
    assert DataProfile.from_dict(stored_profile) == spec.profile
    with pytest.raises(InputError, match=r'profile\.box_limit must be int >= 1, got 0'):
        DataProfile.from_dict(stored_profile | dict(box_limit=0))


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(32, 2000))
def test_compute_resized_shape_is_idempotent(height, width, side):
    resized_shape = compute_resized_shape((height, width), (side, side))
    assert max(resized_shape) == side
    assert compute_resized_shape(resized_shape, (side, side)) == resized_shape


def test_package_import_defers_frameworks_but_patches_them():
    program = f"""
import sys
import cornernet_mmdet
import cornernet_mmdet.checkpoints.migrations
assert not {{'torch', 'mmdet', 'mmcv', 'mmengine'}} & sys.modules.keys()
import torch
torch.load({str(FORMAT_1)!r}, weights_only=True)
import mmcv.ops
"""
    run_subprocess(sys.executable, '-c', program)
