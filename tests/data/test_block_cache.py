"""Training crops of a tiled model, read from images that are stored in blocks."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.data import LabelledImages, block_cache
from cornernet_mmdet.data.block_cache import BlockImage
from cornernet_mmdet.image_io.resizing import rescale_image
from cornernet_mmdet.spec import Tiling

from ..dataset_writers import LAYOUTS

SCALES = [1, 0.4]


@pytest.fixture(scope='module')
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp('photo') / 'a.png'
    cv2.imwrite(str(path), cv2.resize(np.random.default_rng(0).integers(0, 256, (40, 70, 3), np.uint8), (701, 413)))
    return path


def generate_slice(length):
    return st.integers(0, length - 1).flatmap(
        lambda start: st.builds(slice, st.just(start), st.integers(start + 1, length))
    )


@given(st.sampled_from([0, 1]), st.data())
def test_region_matches_resized_image(photo, level, data):
    expected = rescale_image(cv2.imread(str(photo)), SCALES[level])
    image = BlockImage(photo.parent, str(photo), None, SCALES).levels[level]
    assert image.shape == expected.shape
    slices = tuple(data.draw(generate_slice(length)) for length in expected.shape[:2])
    assert np.abs(image[slices].astype(int) - expected[slices]).max() <= 8


def test_changed_image_is_stored_again(tmp_path):
    path = tmp_path / 'a.png'
    for value, side in ((50, 20), (200, 30)):
        cv2.imwrite(str(path), np.full((side, side, 3), value, np.uint8))
        assert (BlockImage(tmp_path, str(path), None, [1]).levels[0][0:9, 0:9] == value).all()


def build_dataset(root, block_directory, coarse_prob):
    tiling = dict(magnification=0.75, size=256, overlap=32, levels=3)
    pipeline = [
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations', with_bbox=True),
        dict(
            type='cornernet_mmdet.RandomScaledCrop',
            size=128,
            ratios=[1],
            tiling=tiling,
            coarse_prob=coarse_prob,
            focus=1,
        ),
    ]
    metainfo = dict(classes=['no'])
    return LabelledImages(data_root=str(root), metainfo=metainfo, pipeline=pipeline, block_directory=block_directory)


@pytest.fixture(scope='module')
def large_images(tmp_path_factory):
    """Two black images of different sizes, each with a white square of 24 pixels and one of 360."""
    root = tmp_path_factory.mktemp('large')
    boxes = [('no', 100, 100, 124, 124), ('no', 500, 300, 860, 660)]
    images = {'a.png': ((2400, 1600), boxes), 'b.png': ((900, 700), boxes)}
    LAYOUTS['plain'](root, dict(train=images, val={'c.png': ((900, 600), boxes[:1])}))
    for name, (size, _) in images.items():
        pixels = np.zeros((*size[::-1], 3), np.uint8)
        for _, x1, y1, x2, y2 in boxes:
            pixels[y1:y2, x1:x2] = 255
        cv2.imwrite(str(next(root.rglob(name))), pixels)
    return root


@pytest.mark.parametrize('uses_blocks', [True, False])
def test_crops_have_magnification_of_their_level_and_boxes_follow_pixels(uses_blocks, large_images, tmp_path):
    dataset = build_dataset(large_images, str(tmp_path) if uses_blocks else None, coarse_prob=0.5)
    sides = set()
    for index in range(60):
        sample = dataset[index % len(dataset)]
        for x1, y1, x2, y2 in sample['gt_bboxes'].tensor.round().int().tolist():
            assert (sample['img'][y1 + 1 : y2 - 1, x1 + 1 : x2 - 1] > 200).all()
            sides.add(x2 - x1)
    assert {24 * 0.75, 360 * 0.75 / 3, 360 * 0.75 / 9} <= sides


def test_coarse_crop_ignores_objects_of_finer_level(large_images):
    dataset = build_dataset(large_images, None, coarse_prob=1)
    dataset.pipeline.transforms[2].tiling = Tiling(1.5, size=256, overlap=64, levels=2)
    dataset.pipeline.transforms[2].size = 512
    sample = dataset[-1]
    assert sample['gt_bboxes'].widths.round().tolist() == [12, 180]
    assert sample['gt_ignore_flags'].tolist() == [True, False]


def test_each_image_is_decoded_once_and_sampled_by_area(large_images, tmp_path, monkeypatch):
    decoded_paths = []
    read_image = block_cache.read_image
    monkeypatch.setattr(block_cache, 'read_image', lambda path, _: decoded_paths.append(path) or read_image(path))
    dataset = build_dataset(large_images, str(tmp_path), coarse_prob=0.5)
    names = [dataset[index]['img_path'][-5:] for index in range(len(dataset))]
    assert names == ['a.png'] * 8 + ['b.png']
    assert len(decoded_paths) == 2
