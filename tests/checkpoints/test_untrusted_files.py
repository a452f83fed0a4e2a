"""Opening a checkpoint executes, imports, downloads and deletes nothing, and allocates a bounded amount of memory."""

import functools
import http.server
import os
import re
import sys
import threading

import pytest
from mmdet.registry import RUNNERS

from cornernet_mmdet import Detector
from cornernet_mmdet.utils.errors import InputError

from ..runs import build_checkpointing_runner, invoke_cli
from ..stored import FORMAT_2, write_edited_checkpoint
from .stored_config import load_stored_config


class MkdirPayload:
    """Creates a directory when it is unpickled."""

    def __init__(self, marker_path):
        self.marker_path = str(marker_path)

    def __reduce__(self):
        return os.mkdir, (self.marker_path,)


@pytest.fixture
def payload_checkpoint(tmp_path):
    return write_edited_checkpoint(
        tmp_path / 'a.pth', lambda content: content.update(payload=MkdirPayload(tmp_path / 'marker'))
    )


@pytest.mark.parametrize('command', ['predict', 'evaluate', 'convert', 'export', 'train'])
def test_command_does_not_unpickle_code(command, payload_checkpoint, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')  # many MMDetection users set it
    output_option = ['--out', tmp_path / 'out']
    arguments = dict(
        predict=[payload_checkpoint, scenes, *output_option],
        evaluate=[payload_checkpoint, scenes],
        convert=[payload_checkpoint, *output_option],
        export=[payload_checkpoint, *output_option],
        train=[scenes, '--weights', payload_checkpoint, *output_option],
    )
    with pytest.raises(InputError, match=r'a\.pth contains the Python object \w+\.mkdir'):
        invoke_cli(command, *arguments[command])
    assert list(tmp_path.iterdir()) == [payload_checkpoint]


def test_checkpoint_from_url_does_not_unpickle_code(payload_checkpoint, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f'http://127.0.0.1:{server.server_port}/{payload_checkpoint.name}'
        with pytest.raises(InputError, match='contains the Python object'):
            build_checkpointing_runner(scenes, tmp_path / 'run', load_from=url).train()
    assert not (tmp_path / 'marker').exists()


@pytest.mark.parametrize(
    'original, replacement, message',
    [
        ('\nmodel = dict(', '\nmodel = dict(x=open(MARKER, "w"),', 'does not contain the config'),
        ("'cornernet_mmdet.HourglassNet'", "'os.mkdir', path=MARKER", "'os.mkdir' in the model spec is not registered"),
        ('bbox_head=dict(', "bbox_head=[('type', 'os.mkdir'), ('path', MARKER)], x=dict(", "the value 'type'"),
        ('backbone=dict(', 'backbone=dict({"a\': 1, \'b": 2},', 'key of network.backbone must be a Python identifier'),
        ('bbox_head=dict(', "bbox_head={('type', 'os.mkdir')}, x=dict(", 'network.bbox_head must be a string, a'),
    ],
)
def test_config_text_is_not_executed(original, replacement, message, tmp_path):
    def inject_code(content):
        code = replacement.replace('MARKER', repr(str(tmp_path / 'marker')))
        content['meta']['cfg'] = content['meta']['cfg'].replace(original, code)

    with pytest.raises(InputError, match=message):
        Detector(write_edited_checkpoint(tmp_path / 'a.pth', inject_code))
    assert not (tmp_path / 'marker').exists()


@pytest.mark.parametrize(
    'setting, value, message',
    [
        ('stage_blocks', '[1000000, 1]', r'network.backbone.stage_blocks\[0\] must be int <= 16, got 1000000'),
        ('stage_channels', '[600000, 600000]', 'does not match its own config: .* far larger'),
        ('test_margin', '5000', 'preprocessing.test_margin must be int <= 512, got 5000'),
        ('scale', '(100000, 100000)', r'preprocessing.size\[0\] must be int <= 8192, got 100000'),
        ('pad_size_divisor', '0', 'preprocessing.pad_size_divisor must be int >= 1, got 0'),
        ('centroid_radius', '9999', 'network.bbox_head.centroid_radius must be int <= 16, got 9999'),
    ],
)
def test_config_text_beyond_limits_is_rejected_before_allocation(setting, value, message, tmp_path):
    def replace_value(content):
        assignment = rf'\b{setting}=(\[[^]]*\]|\([^)]*\)|\d+)'
        content['meta']['cfg'] = re.sub(assignment, f'{setting}={value}', content['meta']['cfg'])

    with pytest.raises(InputError, match=rf'^[^\n]*{message}[^\n]*$') as error_info:
        Detector(write_edited_checkpoint(tmp_path / 'a.pth', replace_value))
    assert 'allocate' not in str(error_info.value)


@pytest.mark.parametrize(
    'backbone, message',
    [
        (dict(type='this.Zen'), 'not registered'),
        (dict(type='this'), 'not registered'),
        (dict(type='ConvModule', in_channels=1, out_channels=1, kernel_size=1, padding_mode='this'), 'not registered'),
        (dict(type='KnowledgeDistillationSingleStageDetector', teacher_config='teacher.py'), 'not a layer'),
        (dict(type='BertModel', name='bert-base-uncased'), 'not a layer'),
        (dict(type='ResNet', depth=18, init_cfg=dict(type='Pretrained', checkpoint='a.pth')), 'the key init_cfg'),
        (dict(type='ResNet', depth=18, norm_cfg=[['_scope_', 'this']]), "the value '_scope_'"),
        (dict(type='SwinTransformer', depths=[10**7] * 4), 'far larger'),
        (dict(type='SwinTransformer', embed_dims=3, num_heads=[1] * 4, depths=[10**4] * 4), 'far larger'),
        (dict(type='SwinTransformer', window_size=700), 'far larger'),
    ],
)
def test_spec_cannot_import_download_or_exhaust_memory(backbone, message, tmp_path):
    def replace_backbone(content):
        content['meta']['spec']['network']['backbone'] = backbone

    with pytest.raises(InputError, match=message):
        Detector(write_edited_checkpoint(tmp_path / 'a.pth', replace_backbone, FORMAT_2))
    assert 'this' not in sys.modules


@pytest.mark.slow
def test_resume_executes_no_config_and_deletes_no_file_named_in_checkpoint(scenes, tmp_path):
    unrelated_file = tmp_path / 'best_of_another_run.pth'
    unrelated_file.write_text('unrelated')

    def inject_paths(content):
        content['meta']['config'] = f'x = open({str(tmp_path / "marker")!r}, "w").close()'
        content['message_hub']['runtime_info'].update(
            best_ckpt=str(unrelated_file),
            best_score=-1,
            kept_checkpoints=[str(unrelated_file), f'../{unrelated_file.name}'] * 3,
        )

    path = write_edited_checkpoint(tmp_path / 'a.pth', inject_paths)
    cfg = load_stored_config(scenes, tmp_path / 'run', load_from=str(path), resume=True)
    cfg.train_cfg.max_iters = 401
    cfg.default_hooks.checkpoint.save_best = 'auto'
    cfg.model.test_cfg.score_thr = 0
    RUNNERS.build(cfg).train()
    assert [path.name for path in (tmp_path / 'run').glob('best_*')] == ['best_coco_bbox_mAP_iter_401.pth']
    assert unrelated_file.read_text() == 'unrelated'
    assert not (tmp_path / 'marker').exists()
