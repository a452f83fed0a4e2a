"""Copies of an image are detected in any encoding and size, and merely similar images are not."""

import os

import cv2
import numpy as np
import pytest
from PIL import Image

from cornernet_mmdet.annotations import duplicates, fingerprints, validation
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.annotations.duplicates import find_duplicate_pairs, find_duplicates
from cornernet_mmdet.utils.errors import InputError

from ..processes import REAL_DATA_ROOT, needs_real_data
from .dataset_views import list_image_names
from .photo_datasets import make_photo, save_image, write_annotations, write_photo_split


@pytest.mark.parametrize(
    'suffix, quality, size',
    [
        ('.jpg', 90, (160, 120)),
        ('.jpg', 40, (160, 120)),
        ('.png', 0, (160, 120)),
        ('.webp', 80, (160, 120)),
        ('.jpg', 75, (80, 60)),
        ('.jpg', 75, (333, 250)),
        ('.jpg', 75, (128, 128)),
    ],
)
def test_reencoded_copy_is_detected(suffix, quality, size, tmp_path):
    paths = [save_image(make_photo(seed), tmp_path / f'{seed}.jpg', quality=95) for seed in range(4)]
    copy = save_image(Image.open(paths[2]).resize(size), tmp_path / f'copy{suffix}', quality=quality)
    assert find_duplicates(paths, [copy]) == {paths[2]: copy}


@pytest.mark.parametrize('orientation, transpose', [(3, Image.Transpose.ROTATE_180), (6, Image.Transpose.ROTATE_270)])
def test_copy_is_detected_with_orientation_applied_or_stripped(orientation, transpose, tmp_path):
    exif = Image.Exif()
    exif[0x112] = orientation
    original = save_image(make_photo(0), tmp_path / 'original.jpg', exif=exif)
    applied = save_image(make_photo(0).transpose(transpose), tmp_path / 'applied.jpg')
    stripped = save_image(make_photo(0), tmp_path / 'stripped.jpg')
    assert find_duplicates([applied, stripped], [original]) == {applied: original, stripped: original}


def make_scene(index):
    """Return a fixed background with a small object at a position that depends on ``index``."""
    image = make_photo(0)
    left = 7 * (index % 20) + 4
    top = 9 * (index // 20) + 4
    color = 'black' if image.convert('L').getpixel((left, top)) > 128 else 'white'
    image.paste(color, (left, top, left + 5, top + 5))
    return image


def make_invoice(index):
    pixels = np.full((240, 180, 3), 255, np.uint8)
    for line, text in enumerate(['Invoice', 'Item 1', 'Item 2', f'Total {"147"[index]}']):
        cv2.putText(pixels, text, (10, 30 + 40 * line), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (0, 0, 0), 2)
    return Image.fromarray(pixels)


def make_blank_frame(index):
    """Return sensor noise on a brightness gradient."""
    noise = np.random.default_rng(index).normal(0, 2, (120, 160))
    return Image.fromarray((np.linspace(20, 40, 160) + noise).astype(np.uint8))


def make_recolored_scene(index):
    """Return a fixed background with an object in one of three colors of equal luma."""
    image = make_photo(0)
    image.paste([(200, 60, 60), (40, 140, 60), (70, 90, 240)][index], (40, 40, 52, 52))
    return image


@pytest.mark.parametrize('make_image', [make_scene, make_invoice, make_blank_frame, make_recolored_scene])
def test_similar_images_are_not_duplicates(make_image, tmp_path):
    paths = [save_image(make_image(index), tmp_path / f'{index}.jpg', quality=90) for index in range(3)]
    assert find_duplicate_pairs(paths) == []


def test_comparisons_grow_linearly_among_similar_images(tmp_path, monkeypatch):
    paths = [save_image(make_scene(index), tmp_path / f'{index}.jpg', quality=95) for index in range(100)]
    copies = [save_image(Image.open(path), tmp_path / f'copy{index}.jpg') for index, path in enumerate(paths[::10])]
    comparisons = []

    def record_comparison(first, second):
        comparisons.append((first, second))
        return fingerprints.is_duplicate(first, second)

    monkeypatch.setattr(duplicates, 'is_duplicate', record_comparison)
    assert find_duplicates(paths, copies) == dict(zip(paths[::10], copies, strict=True))
    assert len(paths) <= len(comparisons) <= 2 * (len(paths) + len(copies))


def test_copy_is_detected_when_images_exceed_search_window(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, '_BLOCK_SIZE', 2)
    paths = [save_image(make_photo(seed), tmp_path / f'{seed}.jpg') for seed in range(30)]
    copies = [save_image(make_photo(seed), tmp_path / f'{seed}.webp') for seed in range(30)]
    assert find_duplicates(paths, copies) == dict(zip(paths, copies, strict=True))


@pytest.mark.parametrize('split', ['val', 'test'])
def test_reencoded_copy_in_other_split_is_excluded_from_train(split, tmp_path):
    for name, seeds in (dict(train=range(4), val=[8]) | {split: [1, 9]}).items():
        write_photo_split(tmp_path, name, seeds, quality=95 if name == 'train' else 90)
    reader = DatasetReader(tmp_path)
    assert list_image_names(reader.read_split('train')) == ['0.jpg', '2.jpg', '3.jpg']
    assert any(f'1 image is in both train and {split}' in warning for warning in reader.collect_warnings())
    assert len(DatasetReader(tmp_path, split_version=1).read_split('train').paths) == 4


def test_joined_datasets_keep_first_of_reencoded_copies(tmp_path):
    write_photo_split(tmp_path / 'a', 'train', [0, 1], quality=95)
    write_photo_split(tmp_path / 'a', 'val', [2], quality=95)
    write_photo_split(tmp_path / 'b', 'train', [1, 2, 3], quality=80)
    paths = DatasetReader([tmp_path / 'a', tmp_path / 'b']).read_split('train').paths
    assert paths == [str(tmp_path / name) for name in ('a/train/0.jpg', 'a/train/1.jpg', 'b/train/3.jpg')]


def test_each_image_is_decoded_once_until_it_changes(tmp_path, monkeypatch):
    write_photo_split(tmp_path, 'train', range(3))
    write_photo_split(tmp_path, 'val', [3])
    decoded_paths = []
    read_resized = fingerprints._read_resized

    def record_read(path, size):
        decoded_paths.append(path)
        return read_resized(path, size)

    monkeypatch.setattr(fingerprints, '_read_resized', record_read)
    monkeypatch.setattr(validation, 'decode_image', decoded_paths.append)
    for decode in (True, False):
        DatasetReader(tmp_path, decode).read_split('train')
    assert sorted(decoded_paths) == sorted(map(str, tmp_path.rglob('*.jpg')))
    save_image(make_photo(0), tmp_path / 'val/3.jpg', quality=90)
    assert list_image_names(DatasetReader(tmp_path).read_split('train')) == ['1.jpg', '2.jpg']


@pytest.mark.parametrize('splits', [['train'], ['train', 'val']])
def test_official_coco_images_are_not_fingerprinted(splits, tmp_path):
    class_names = [f'class {index}' for index in range(80)]
    for index, split in enumerate(splits):
        for seed in (2 * index, 2 * index + 1):
            save_image(make_photo(seed), tmp_path / f'{split}2017/{seed}.jpg')
        write_annotations(tmp_path, f'{split}2017', f'instances_{split}2017.json', class_names)
    initial_cache_info = fingerprints._compute_fingerprints.cache_info()
    assert len(DatasetReader(tmp_path).read_split('train').paths) == len(splits)
    assert fingerprints._compute_fingerprints.cache_info() == initial_cache_info


def test_unknown_split_version_is_rejected(tmp_path):
    with pytest.raises(InputError, match='split_version must be 1 or 2, got 3'):
        DatasetReader(tmp_path, split_version=3)


@needs_real_data
@pytest.mark.parametrize('name, expected', [('bccd', set()), ('chess', {'IMG_0159'})])
def test_real_similar_images_are_not_duplicates(name, expected):
    """The chess dataset has two photos of one unchanged position."""
    reader = DatasetReader(REAL_DATA_ROOT / name)
    duplicate_by_path = find_duplicates(reader.read_full_split('train').paths, reader.read_full_split('val').paths)
    assert {os.path.basename(path)[:8] for path in duplicate_by_path.values()} == expected


def test_test_split_that_repeats_train_is_not_scored(tmp_path):
    for split, seeds in dict(train=range(4), val=[9], test=range(4)).items():
        write_photo_split(tmp_path, split, seeds)
    reader = DatasetReader(tmp_path)
    assert len(reader.read_split('train').paths) == 4
    with pytest.raises(InputError, match=r'test split .* repeats the training images'):
        reader.read_split('test')
