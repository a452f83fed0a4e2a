"""Collation of batches for the transfer from a worker process."""

import pickle

import pytest
import torch

from cornernet_mmdet.data import collate

from ..helpers import make_random_batch


@pytest.mark.parametrize('sizes, is_stacked', [([(8, 8), (8, 8)], True), ([(8, 8), (8, 12)], False)])
def test_batch_round_trips_through_pickle(sizes, is_stacked):
    items = [{key: values[0] for key, values in make_random_batch([2], size).items()} for size in sizes]
    batch = pickle.loads(pickle.dumps(collate(items)))
    assert isinstance(batch['inputs'], torch.Tensor) == is_stacked
    for item, image, data_sample in zip(items, batch['inputs'], batch['data_samples'], strict=True):
        assert torch.equal(image, item['inputs'])
        assert data_sample.ori_shape == item['data_samples'].ori_shape
        assert torch.equal(data_sample.gt_instances.bboxes, item['data_samples'].gt_instances.bboxes)
