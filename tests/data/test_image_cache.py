"""The image cache, and the substitution of image loaders in a pipeline's config."""

import copy
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from mmcv.transforms import LoadImageFromFile

from cornernet_mmdet.data import LabelledImages
from cornernet_mmdet.data.loader_config import substitute_image_loaders
from cornernet_mmdet.data.transforms import image_cache

from ..dataset_writers import LAYOUTS
from ..helpers import load_config

LARGE_CACHE_GIB = 1
TOO_SMALL_CACHE_GIB = 1e-6
CROP = dict(type='cornernet_mmdet.RandomScaledCrop', long_side=320, ratios=(0.5, 1))


@pytest.fixture(scope='module')
def sample_crops(tmp_path_factory):
    """A function that samples six seeded crops of one large black image with a white box."""
    root = tmp_path_factory.mktemp('large_image')
    annotation = ((2000, 1200), [('no', 600, 300, 1000, 800)])
    LAYOUTS['plain'](root, {split: {f'{split}.jpg': annotation} for split in ('train', 'val')})
    image = cv2.rectangle(np.zeros((1200, 2000, 3), np.uint8), (600, 300), (999, 799), (255, 255, 255), cv2.FILLED)
    cv2.imwrite(str(root / 'train/train.jpg'), image)
    pipeline = load_config('cornernet_tiny').train_dataloader.dataset.pipeline

    def sample(cache_gib):
        dataset = LabelledImages(
            data_root=str(root), metainfo=dict(classes=['no']), pipeline=pipeline, cache_gib=cache_gib
        )
        np.random.seed(0)
        return [dataset[0] for _ in range(6)]

    return sample


@pytest.mark.parametrize('cache_gib, expected_read_count', [(LARGE_CACHE_GIB, 1), (TOO_SMALL_CACHE_GIB, 6)])
def test_cached_image_is_decoded_once(sample_crops, cache_gib, expected_read_count, monkeypatch):
    read_image = Mock(wraps=image_cache.read_image)
    monkeypatch.setattr(image_cache, 'read_image', read_image)
    sample_crops(cache_gib)
    assert read_image.call_count == expected_read_count


def test_box_is_downscaled_with_its_image(sample_crops):
    for crop in sample_crops(LARGE_CACHE_GIB):
        rows, columns = torch.where(crop['inputs'][0] > 140)
        for box in crop['data_samples'].gt_instances.bboxes.tensor.tolist():
            expected_box = [columns.min().item(), rows.min().item(), columns.max().item() + 1, rows.max().item() + 1]
            assert box == pytest.approx(expected_box, abs=1.5)


def test_crops_are_independent_of_cache_capacity(sample_crops):
    for cached, uncached in zip(sample_crops(LARGE_CACHE_GIB), sample_crops(TOO_SMALL_CACHE_GIB), strict=True):
        assert torch.equal(cached['inputs'], uncached['inputs'])


@pytest.mark.parametrize(
    'loader, crop, cache_gib, expected_loader',
    [
        (dict(type='LoadImageFromFile'), CROP, 2, dict(type='LoadCachedImage', max_gib=2, long_side=640)),
        (dict(type='mmcv.LoadImageFromFile'), CROP, 0, dict(type='LoadImage', to_float32=False)),
        (dict(type=LoadImageFromFile), CROP | dict(long_side=None), 2, dict(type='LoadImage', to_float32=False)),
        (dict(type='LoadImageFromFile', to_float32=True), CROP, 2, dict(type='LoadImage', to_float32=True)),
    ],
)
def test_loader_is_substituted_in_copy_of_pipeline(loader, crop, cache_gib, expected_loader):
    pipeline = [loader, dict(type='LoadAnnotations'), crop]
    original_pipeline = copy.deepcopy(pipeline)
    expected_loader = expected_loader | dict(type=f'cornernet_mmdet.{expected_loader["type"]}')
    assert substitute_image_loaders(pipeline, cache_gib) == [expected_loader, *pipeline[1:]]
    assert pipeline == original_pipeline


def test_grayscale_loader_and_built_transform_are_not_substituted():
    pipeline = [dict(type='LoadImageFromFile', color_type='grayscale'), copy.copy, CROP]
    assert substitute_image_loaders(pipeline, 2) == pipeline
