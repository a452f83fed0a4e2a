"""Padding of short batches."""

import pytest
from mmengine.hooks import Hook

from .helpers import build_stub_runner

pytestmark = pytest.mark.slow


class BatchRecorderHook(Hook):
    def __init__(self):
        self.image_ids = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.image_ids.append([sample.img_id for sample in data_batch['data_samples']])


def record_batches(scenes, work_dir, by_epoch, image_count):
    """Train with a batch size of 2, and return the image ids of each batch."""
    options = {'train_dataloader.dataset.indices': image_count, 'train_dataloader.sampler': dict(type='DefaultSampler')}
    runner = build_stub_runner(scenes, work_dir, by_epoch, **options)
    recorder = BatchRecorderHook()
    runner.register_hook(recorder)
    runner.train()
    return recorder.image_ids


@pytest.mark.parametrize('by_epoch', [True, False])
def test_last_batch_of_epoch_is_padded(by_epoch, scenes, tmp_path):
    batches = record_batches(scenes, tmp_path, by_epoch, image_count=5)
    assert [len(batch) for batch in batches] == [2] * 9
    assert len({image_id for batch in batches[3:6] for image_id in batch}) == 5


def test_dataset_smaller_than_batch_is_padded(scenes, tmp_path):
    batches = record_batches(scenes, tmp_path, by_epoch=True, image_count=1)
    assert [len(batch) for batch in batches] == [2] * 3
