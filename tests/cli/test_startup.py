"""What a new process imports: an incompatible mmcv, spawned workers, and optional packages."""

import os
import sys

import pytest
import torch

from ..dataset_writers import write_file
from ..helpers import ROOT
from ..processes import BIN_DIRECTORY, run_subprocess
from ..runs import TINY_CONFIG, build_checkpointing_runner
from ..stored import FORMAT_1, SCENE_IMAGE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    'command',
    [
        [BIN_DIRECTORY / 'cornernet', 'evaluate', FORMAT_1, '.'],
        [sys.executable, ROOT / 'tools/train.py', TINY_CONFIG],
    ],
)
def test_incompatible_mmcv_prints_one_line(command, tmp_path):
    write_file(tmp_path / 'mmcv/__init__.py', "__version__ = '2.2.0'")
    process = run_subprocess(*command, check=False, PYTHONPATH=f'{tmp_path}{os.pathsep}{ROOT}')
    assert process.returncode == 1
    assert process.stderr.count('\n') == 1
    assert 'mmcv-lite>=2.1,<2.2' in process.stderr


def test_spawned_workers_train_with_command_argv(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, 'argv', ['cornernet', 'train'])  # a spawned process inherits it
    monkeypatch.setattr(sys.modules['__main__'], '__spec__', None)
    monkeypatch.delattr(sys.modules['__main__'], '__file__', raising=False)
    overrides = {
        'train_dataloader.num_workers': 1,
        'train_dataloader.multiprocessing_context': 'spawn',
        'train_cfg.max_iters': 3,
    }
    build_checkpointing_runner(scenes, tmp_path, **overrides).train()
    assert torch.load(tmp_path / 'iter_3.pth')['meta']['iter'] == 3


def test_predict_does_not_import_optional_packages(tmp_path):
    script = 'import sys; from cornernet_mmdet.cli.main import app; app(standalone_mode=False); print(*sys.modules)'
    arguments = ['predict', FORMAT_1, SCENE_IMAGE, '--out', tmp_path]
    module_names = run_subprocess(sys.executable, '-c', script, *arguments, PYTHONPATH=str(ROOT)).stdout.split()
    assert 'mmdet.models' in module_names
    assert not {'seaborn', 'transformers', 'matplotlib', 'sympy', 'torch._dynamo'} & set(module_names)
