"""The automatic holdout selects whole groups of related images, about 15% in total, and keeps every class in train."""

import os
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cornernet_mmdet import Detector, evaluate
from cornernet_mmdet.annotations import holdout
from cornernet_mmdet.annotations.annotation_table import AnnotationTable
from cornernet_mmdet.annotations.data_profile import compute_data_profile
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.annotations.holdout import hold_out_groups
from cornernet_mmdet.data import LabelledImages
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import LAYOUTS
from ..stored import FORMAT_1
from .dataset_views import list_image_names
from .photo_datasets import make_photo, save_image, write_annotations, write_photo_split


def make_table(paths, class_ids=None):
    """Return a table with a box on each image whose class id is not None. Missing files are grouped by name only."""
    class_ids = class_ids or [0] * len(paths)
    rows = [(index, 0, 0, 9, 9, label, 0, 0) for index, label in enumerate(class_ids) if label is not None]
    return AnnotationTable.from_rows(Path(), list('abcdefghij'), list(map(str, paths)), [(32, 32)] * len(paths), rows)


def make_group_paths(pattern, sizes):
    """Return the paths of groups of the given ``sizes``, and each path's group index."""
    paths = []
    for group, size in enumerate(sizes):
        for index in range(size):
            digest = f'{zlib.crc32(bytes([group, index])):08x}'
            fields = dict(row=index // 4, column=index % 4, letter='ABCDEFGHIJKL'[group % 12], digest=digest)
            paths.append(pattern.format(group=group, index=index, **fields))
    return paths, np.repeat(np.arange(len(sizes)), sizes)


@pytest.mark.parametrize('sizes', [[10] * 6, [12] * 4, [50, 9, 10, 11, 12, 8], [3] * 12])
@pytest.mark.parametrize(
    'pattern',
    [
        'clip{letter}_{index:06}.jpg',
        'video {group}-{index:04}.png',
        'clip{letter}/{index:04}.jpg',
        'task_{group}/images/frame_{index:06}.PNG',
        'IMG_{group}_jpg.rf.{digest}.jpg',
        'IMG_{group}_MOV-{index}_jpg.rf.{digest}.jpg',
        '{digest}-clip{letter}_{index:06}.jpg',
        'photo{group}_r{row}_c{column}.tif',
        'P{group:04}__1024__{row}___{column}.png',
    ],
)
def test_groups_are_held_out_whole(pattern, sizes):
    paths, groups = make_group_paths(pattern, sizes)
    train, val = hold_out_groups(make_table(paths))
    assert not set(groups[train]) & set(groups[val])
    assert sorted(train + val) == list(range(len(paths)))
    assert 0.08 <= len(val) / len(paths) <= 0.25


@pytest.mark.parametrize('sizes', [[100], [50, 50], [34, 33, 33], [60, 22, 18]])
@pytest.mark.parametrize('pattern', ['cam{letter}_{index:04}.jpg', 'cam{letter}/IMG_{index:05}.jpg', '{digest}.jpg'])
def test_numbered_photos_are_held_out_from_every_prefix(pattern, sizes):
    paths, groups = make_group_paths(pattern, sizes)
    train, val = hold_out_groups(make_table(paths))
    assert (len(train), len(val)) == (85, 15)
    assert set(groups[val]) == set(groups)


@pytest.mark.parametrize('pattern', ['{letter}_{index:03}.jpg', '{letter}_{index:06}.jpg', '{letter}/{index}.jpg'])
@pytest.mark.parametrize('class_count', [2, 3, 10])
def test_class_prefixes_are_split(pattern, class_count):
    paths, class_ids = make_group_paths(pattern, [20] * class_count)
    train, val = hold_out_groups(make_table(paths, class_ids.tolist()))
    assert len(val) == 3 * class_count
    assert set(class_ids[train]) == set(class_ids)
    assert set(class_ids[val]) == set(class_ids)


@pytest.mark.parametrize('clip_count', [1, 2, 3])
def test_last_frames_are_held_out_if_there_are_few_clips(clip_count):
    paths, _ = make_group_paths('clip{letter}_{index:06}.jpg', [40] * clip_count)
    _, val = hold_out_groups(make_table(paths))
    assert val == [index for index in range(len(paths)) if index % 40 >= 34]


def test_clip_is_recognized_by_its_pixels(tmp_path):
    panorama = make_photo(0, (400, 64))
    paths = [save_image(panorama.crop((5 * x, 0, 5 * x + 64, 64)), tmp_path / f'{x}.jpg') for x in range(40)]
    assert hold_out_groups(make_table(paths)).val == list(range(34, 40))


def test_long_clip_among_photos_stays_in_train():
    paths = [f'clip_{index:06}.jpg' for index in range(60)] + [f'IMG_{index:04}.jpg' for index in range(40)]
    _, val = hold_out_groups(make_table(paths))
    assert len(val) == 15
    assert min(val) >= 60


@pytest.mark.parametrize('rare_clip', range(6))
def test_clip_with_rare_class_stays_in_train_and_background_frames_follow_their_clip(rare_clip):
    paths, groups = make_group_paths('clip{letter}_{index:06}.jpg', [10] * 6)
    class_ids = [None if index % 10 == 9 else 0 for index in range(60)]
    class_ids[10 * rare_clip] = 1
    _, val = hold_out_groups(make_table(paths, class_ids))
    assert len(val) == 10
    assert len(set(groups[val]) - {rare_clip}) == 1


def test_group_over_val_limit_is_sampled_and_not_trained_on(monkeypatch):
    monkeypatch.setattr(holdout, '_MAX_VAL_IMAGES', 4)
    paths, groups = make_group_paths('clip{letter}_{index:06}.jpg', [10] * 6)
    train, val = hold_out_groups(make_table(paths))
    assert (len(train), len(val)) == (50, 4)
    assert not set(groups[train]) & set(groups[val])


NAME_TOKENS = st.sampled_from(['a', 'b', '1', '02', '_', '/x', '_000001', 'frame', '.rf.f'])
IMAGE_NAMES = st.lists(NAME_TOKENS, min_size=1, max_size=5).map(''.join)


@given(st.dictionaries(IMAGE_NAMES, st.sampled_from([None, 0, 0, 1, 2]), min_size=1, max_size=40))
def test_holdout_keeps_every_class_and_ignores_dataset_location(class_by_name):
    class_ids = list(class_by_name.values())
    results = [
        hold_out_groups(make_table([f'{root}/i{name}.jpg' for name in class_by_name], class_ids))
        for root in ('data', 'moved/copy 2')
    ]
    assert results[0] == results[1]
    train, val = results[0]
    assert sorted(train + val) == list(range(len(class_ids)))
    labels = [label for label in class_ids if label is not None]
    assert any(class_ids[index] is not None for index in val) == (len(labels) > 1)
    if len(set(labels)) < len(labels):
        assert {class_ids[index] for index in train} >= set(labels)


def test_copies_under_other_names_are_held_out_together(tmp_path):
    for seed in range(14):
        save_image(make_photo(seed), tmp_path / f'train/{seed}.jpg', quality=95)
        save_image(make_photo(seed).reduce(2), tmp_path / f'train/{seed + 100}.png')
        shutil.copy(tmp_path / f'train/{seed}.jpg', tmp_path / f'train/{seed + 200}.jpg')
    write_annotations(tmp_path, 'train')
    reader = DatasetReader(tmp_path)
    train, val = ([int(Path(path).stem) % 100 for path in reader.read_split(split).paths] for split in ('train', 'val'))
    assert (len(train), len(val)) == (36, 6)
    assert not set(train) & set(val)


def test_copies_of_one_image_still_give_both_splits(tmp_path):
    paths = [save_image(make_photo(0), tmp_path / f'{index}.jpg') for index in range(7)]
    assert tuple(map(len, hold_out_groups(make_table(paths)))) == (6, 1)


def test_val_split_that_reencodes_train_is_replaced_by_holdout(tmp_path):
    write_photo_split(tmp_path, 'train', range(7), quality=95)
    write_photo_split(tmp_path, 'val', range(7), quality=80)
    assert [len(DatasetReader(tmp_path).read_split(split).paths) for split in ('train', 'val')] == [6, 1]


def test_every_format_holds_out_same_clip(tmp_path):
    paths, _ = make_group_paths('clip{letter}_{index:06}.jpg', [10] * 6)
    images = dict.fromkeys(paths, ((32, 32), [('no', 1, 1, 9, 9)]))
    holdouts = set()
    for layout in ('plain', 'voc_directories', 'yolo'):
        LAYOUTS[layout](tmp_path / layout, dict(train=images))
        holdouts.add(tuple(list_image_names(DatasetReader(tmp_path / layout).read_split('val'))))
    assert holdouts < {tuple(paths[start : start + 10]) for start in range(0, 60, 10)}
    assert len(holdouts) == 1


def test_split_version_1_holds_out_single_images_by_name_hash(tmp_path):
    paths, _ = make_group_paths('clip{letter}_{index:06}.jpg', [10] * 6)
    for path in paths:
        save_image(Image.new('L', (32, 32)), tmp_path / 'train' / path)
    write_annotations(tmp_path, 'train')
    dataset = LabelledImages('val', data_root=str(tmp_path), split_version=1, metainfo=dict(classes=['disc']))
    val_names = [os.path.basename(dataset.get_data_info(index)['img_path']) for index in range(len(dataset))]
    assert val_names == sorted(sorted(paths, key=lambda path: zlib.crc32(path[:-4].encode()))[:9])


def write_unsplit_dataset(root, seeds):
    write_photo_split(root, 'images', seeds)
    return root


def test_split_directories_given_as_separate_datasets_keep_their_splits(tmp_path):
    seeds_by_name = dict(train=range(4), valid=[4, 5], test=[6])
    reader = DatasetReader([write_unsplit_dataset(tmp_path / name, seeds) for name, seeds in seeds_by_name.items()])
    assert [len(reader.read_split(split).paths) for split in ('train', 'val', 'test')] == [4, 2, 1]


def test_evaluate_excludes_images_that_model_was_trained_on(tmp_path):
    table = DatasetReader(write_unsplit_dataset(tmp_path, range(10))).read_full_split('train')
    detector = Detector(FORMAT_1, 'cpu')
    val_paths = DatasetReader(tmp_path).read_split('val').paths
    train_indices = [index for index, path in enumerate(table.paths) if path not in val_paths]

    def evaluate_after_training_on(indices):
        profile = compute_data_profile(table.select_images(indices))
        detector.backend.spec = replace(detector.spec, profile=profile, split_version=2)
        return evaluate(detector, tmp_path)

    assert evaluate_after_training_on(train_indices[:3])['images'] == len(val_paths) == 2
    complementary_indices = [index for index in range(10) if index not in train_indices[:3]]
    assert evaluate_after_training_on(complementary_indices)['images'] == 3
    with pytest.raises(InputError, match='trained on all of its annotated images'):
        evaluate_after_training_on(range(10))
