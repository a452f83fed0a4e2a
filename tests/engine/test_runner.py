"""How the Runner interprets a config."""

from unittest.mock import Mock

import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.hooks import CheckpointHook

from cornernet_mmdet.checkpoints import checkpoint_io
from cornernet_mmdet.data import collate
from cornernet_mmdet.data.config_overrides import apply_dataset_overrides
from cornernet_mmdet.data.synthetic import CLASSES
from cornernet_mmdet.engine import Runner
from cornernet_mmdet.engine.hooks.checkpoint_hook import SafeCheckpointHook

from ..runs import make_small_config
from .helpers import build_stub_runner, run_tool

pytestmark = pytest.mark.slow


def test_loaders_use_split_version_of_checkpoint(scenes, tmp_path):
    one_step = {'train_cfg.max_iters': 1}
    build_stub_runner(scenes, tmp_path, **one_step, **{'train_dataloader.dataset.split_version': 1}).train()

    resumed_runner = build_stub_runner(scenes, tmp_path, resume=True, **one_step)
    resumed_runner.train()
    assert resumed_runner.train_dataloader.dataset.split_version == 1
    assert resumed_runner.val_dataloader.dataset.split_version == 1

    test_runner = build_stub_runner(scenes, tmp_path, load_from=str(tmp_path / 'iter_1.pth'))
    test_runner.test()
    assert test_runner.test_dataloader.dataset.split_version == 1


def test_testing_reads_checkpoint_once(scenes, tmp_path, monkeypatch):
    runner = build_stub_runner(scenes, tmp_path, load_from=str(tmp_path / 'weights.pth'), custom_hooks=[])
    torch.save(dict(state_dict=runner.model.state_dict()), tmp_path / 'weights.pth')
    read_checkpoint = Mock(wraps=checkpoint_io.read_checkpoint)
    monkeypatch.setattr(checkpoint_io, 'read_checkpoint', read_checkpoint)
    runner.test()
    read_checkpoint.assert_called_once()


@pytest.mark.parametrize('hook_type', ['CheckpointHook', 'mmengine.CheckpointHook', CheckpointHook])
def test_checkpoint_hook_is_replaced_by_subclass(hook_type, scenes, tmp_path):
    runner = build_stub_runner(scenes, tmp_path, **{'default_hooks.checkpoint': None})
    runner.register_hook(dict(type=hook_type))
    assert [type(hook) for hook in runner.hooks if isinstance(hook, CheckpointHook)] == [SafeCheckpointHook]


def test_plain_config_keeps_its_variables_and_collation(scenes, tmp_path):
    cfg = make_small_config('cornernet_tiny', scenes, tmp_path)
    cfg.model = dict(type='StubDetector', bbox_head={})
    apply_dataset_overrides(cfg)
    assert Runner.from_cfg(cfg).val_dataloader.collate_fn is collate

    cfg.update(data_root='unused', size=7)
    loader = Runner.from_plain_cfg(cfg).val_dataloader
    assert loader.dataset.data_root == str(scenes)
    assert loader.collate_fn.func is pseudo_collate


def test_config_without_runner_type_writes_spec(scenes, tmp_path):
    cfg = make_small_config('swap/centernet_r18', scenes, tmp_path)
    apply_dataset_overrides(cfg)
    cfg.pop('runner_type')
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', by_epoch=False)
    cfg.dump(tmp_path / 'user_config.py')
    run_tool('train', tmp_path / 'user_config.py', '--resume')
    assert torch.load(tmp_path / 'iter_2.pth')['meta']['spec']['classes'] == sorted(CLASSES)
