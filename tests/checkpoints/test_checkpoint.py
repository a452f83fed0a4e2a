"""Reading a checkpoint, verifying its integrity, and building its model."""

import os
import random
import runpy
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope

from cornernet_mmdet import Detector
from cornernet_mmdet.checkpoints.config_parser import list_config_keys, parse_config_text
from cornernet_mmdet.engine.hooks.checkpoint_hook import find_latest_checkpoint
from cornernet_mmdet.utils.errors import InputError

from ..helpers import ROOT
from ..runs import TINY_CONFIG
from ..stored import FORMAT_1, FORMAT_2, write_edited_checkpoint

HEATMAP_WEIGHT = 'bbox_head.stacks.0.top_left.heatmap.out.weight'
RUNNING_VARIANCE = 'backbone.stem.0.bn.running_var'


def corrupt_largest_tensor(path, fill_byte):
    with zipfile.ZipFile(path) as archive:
        tensor_members = [member for member in archive.infolist() if '/data/' in member.filename]
    largest_member = max(tensor_members, key=lambda member: member.file_size)
    with path.open('r+b') as file:
        file.seek(largest_member.header_offset + 512)
        file.write(fill_byte * 4096)


@pytest.mark.parametrize('fill_byte', [b'\xff', b'\0'])
def test_corrupt_tensor_is_detected_by_checksum(fill_byte, tmp_path):
    path = shutil.copy(FORMAT_1, tmp_path / 'iter_9.pth')
    corrupt_largest_tensor(path, fill_byte)
    with pytest.raises(InputError, match='is damaged: Bad CRC'):
        Detector(path)
    shutil.copy(FORMAT_1, tmp_path / 'iter_6.pth')
    (tmp_path / 'last_checkpoint').write_text(str(path))
    assert find_latest_checkpoint(tmp_path) == str(tmp_path / 'iter_6.pth')


@pytest.mark.parametrize(
    'content',
    [b'', b'<!DOCTYPE html>', b'version https://git-lfs', FORMAT_1.read_bytes()[:9999]],
    ids=['empty', 'html', 'lfs_pointer', 'truncated'],
)
def test_non_checkpoint_file_gives_one_line_error(content, tmp_path):
    (tmp_path / 'a.pth').write_bytes(content)
    with pytest.raises(InputError, match=r'^\S+a\.pth is not a checkpoint, or it is damaged \(\w+\)\.$'):
        Detector(tmp_path / 'a.pth')


@pytest.mark.parametrize(
    'edit, message',
    [
        (lambda content: content['meta'].update(score_thr=float('nan')), 'score_thr must be float >= 0.0, got nan'),
        (lambda content: content['meta'].update(score_thr=37), 'score_thr must be float <= 1.0, got 37'),
        (lambda content: content['state_dict'][HEATMAP_WEIGHT].view(-1)[:1].fill_(torch.inf), 'damaged: .* not finite'),
        (lambda content: content['state_dict'][RUNNING_VARIANCE].fill_(-1), 'damaged: .* is negative'),
        (
            lambda content: content['state_dict'].update(x=torch.zeros(1).expand(10**5, 10**5)),
            'damaged: .* the limit of 1000 million',
        ),
    ],
)
def test_unusable_value_is_rejected(edit, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Detector(write_edited_checkpoint(tmp_path / 'a.pth', edit))


def test_entry_of_wrong_type_gives_input_error_or_working_detector(tmp_path):
    rng = random.Random(0)
    original = torch.load(FORMAT_1)
    rejected_count = 0
    for _ in range(40):
        meta = original['meta'] | dict(dataset_meta=dict(original['meta']['dataset_meta']))
        content = dict(meta=meta, state_dict=original['state_dict'].copy())
        container = rng.choice([content, meta, meta['dataset_meta'], content['state_dict']])
        container[rng.choice(list(container))] = rng.choice([None, 3, 'text', [], {}, [1.5], torch.zeros(2, 3)])
        torch.save(content, tmp_path / 'a.pth')
        try:
            assert Detector(tmp_path / 'a.pth')(np.zeros((30, 40), np.uint8)).boxes.shape[1] == 4
        except InputError as error:
            assert 'a.pth' in str(error)
            assert '\n' not in str(error)
            rejected_count += 1
    assert 15 < rejected_count < 40


def test_newer_format_is_rejected_with_its_release(tmp_path, monkeypatch, capsys):
    path = write_edited_checkpoint(
        tmp_path / 'new.pth', lambda content: content['meta'].update(format_version=3, cornernet_version='3.1')
    )
    with pytest.raises(InputError, match=r'new\.pth has format version 3, from cornernet_mmdet 3\.1'):
        Detector(path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, 'argv', ['test.py', str(TINY_CONFIG), str(path)])
    with pytest.raises(SystemExit, match=r'^1$'):
        runpy.run_path(str(ROOT / 'tools/test.py'), run_name='__main__')
    stderr = capsys.readouterr().err
    assert 'format version 3' in stderr
    assert 'Traceback' not in stderr


def test_stored_spec_takes_precedence_over_config_text(tmp_path):
    def edit(content):
        content['meta']['cfg'] = 'not a config ('
        content['meta']['spec']['preprocessing']['size'] = [96, 96]
        content['meta']['spec']['from_a_later_release'] = 1

    assert Detector(write_edited_checkpoint(tmp_path / 'a.pth', edit, FORMAT_2)).spec.preprocessing.size == (96, 96)


def test_config_parser_evaluates_only_requested_settings():
    text = "model = dict({'a': (1, -2)}, b=[None])\nhook = open('x')\nmodel.b = 1\n"
    assert parse_config_text(text, 'model', 'absent') == dict(model=dict(a=(1, -2), b=[None]))
    assert list_config_keys(text) == ['model', 'hook']


def test_concurrent_detectors_leave_global_state_unchanged():
    def get_global_state():
        scope_name = DefaultScope.get_current_instance().scope_name
        return dict(os.environ), torch.load, scope_name, torch.get_rng_state().tolist()

    def predict_scores(_):
        return Detector(FORMAT_1)(np.full((40, 40), 99, np.uint8), 0).scores

    initial_state = get_global_state()
    with ThreadPoolExecutor(4) as executor:
        scores_by_call = list(executor.map(predict_scores, range(8)))
    assert get_global_state() == initial_state
    assert all(np.array_equal(scores, scores_by_call[0]) for scores in scores_by_call)


def test_float32_overflow_raises_error(tmp_path):
    path = write_edited_checkpoint(
        tmp_path / 'a.pth', lambda content: content['state_dict'][HEATMAP_WEIGHT].fill_(3e38)
    )
    detector = Detector(path)
    with pytest.raises(FloatingPointError, match='not finite'):
        detector(np.full((40, 40), 200, np.uint8))


@pytest.mark.parametrize('source', [FORMAT_1, FORMAT_2], ids=['format_1', 'format_2'])
@pytest.mark.parametrize('config_lists_names', [False, True])
def test_fewer_names_than_classes_require_matching_config(source, config_lists_names, tmp_path):
    names = ['disc', 'triangle', 'star']

    def replace_names(content):
        meta = content['meta']
        meta['dataset_meta']['classes'] = names
        if 'spec' in meta:
            meta['spec']['classes'] = names
        if config_lists_names:
            meta['cfg'] += f'train_dataloader = dict(dataset=dict(metainfo={meta["dataset_meta"]!r}))'

    path = write_edited_checkpoint(tmp_path / 'a.pth', replace_names, source)
    if config_lists_names:
        detector = Detector(path)
        assert detector.model.bbox_head.num_classes == 3
        assert set(detector(FORMAT_1.with_name('scene.jpg'), 0).names) == set(names)
    else:
        with pytest.raises(InputError, match='names 3 classes, and has 4'):
            Detector(path)
