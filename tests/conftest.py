"""Process-wide test settings and shared fixtures."""

import gc
import os
import signal

import torch

if not torch.cuda.is_available():
    os.environ['TRITON_INTERPRET'] = '1'

import numpy as np
import pytest
from hypothesis import settings
from mmengine.registry import init_default_scope

import cornernet_mmdet.compat  # lets mmdet.models import beside mmcv-lite

settings.register_profile('seeded', derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile('seeded')
# A shell starts a background job with Ctrl-C ignored, and the runs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems():
    gc.freeze()  # mmengine calls gc.collect() for every dataset, which would otherwise traverse all of torch


@pytest.fixture(autouse=True)
def _reset_seeds_and_scope():
    torch.manual_seed(0)
    np.random.seed(0)
    init_default_scope('mmdet')


@pytest.fixture(scope='session', autouse=True)
def _export_one_box_limit():
    """Each additional box limit slows tracing, so only the tests of crowded images enable them."""
    from cornernet_mmdet.export import box_limits

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(box_limits, '_MAX_RAISED_BOX_LIMIT', 0)
        yield


@pytest.fixture
def float32(monkeypatch):
    """Disable bf16 on the CPU, for comparisons whose tolerance is below its rounding error."""
    monkeypatch.setattr(cornernet_mmdet.compat, 'has_bf16', lambda device: device.type == 'cuda')


@pytest.fixture(scope='session')
def scenes(tmp_path_factory):
    """A generated COCO dataset of 12 training and 5 validation images."""
    from cornernet_mmdet.data.synthetic import write_scenes

    root = tmp_path_factory.mktemp('scenes')
    write_scenes(root, train=12, val=5)
    return root


@pytest.fixture(scope='session')
def checkpoint(tmp_path_factory):
    """A weights-only checkpoint of configs/cornernet_tiny.py after 300 steps on generated scenes."""
    from .stored import TINY_SCENES_CHECKPOINT

    content = torch.load(TINY_SCENES_CHECKPOINT)
    state_dict = content['state_dict']
    state_dict.update({key: value.float() for key, value in state_dict.items() if value.dtype == torch.float16})
    path = tmp_path_factory.mktemp('checkpoint') / 'iter_300.pth'
    torch.save(content, path)
    return path
