"""``assign_splits``: images marked as val or test are never train, and incidental words are not markers."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.annotations.formats.splits.assignment import SplitEvidence, assign_splits
from cornernet_mmdet.utils.errors import InputError

ROOT = Path('/datasets/test/my_test')


def assign_paths(*paths):
    return assign_splits([SplitEvidence(image_path=str(ROOT / path)) for path in paths], ROOT).splits


@pytest.mark.parametrize(
    'expected, directories',
    [
        ('val', 'val Valid validation val2017 valset eval minival images/val val/images night_val train_eval'),
        ('test', 'test TestImages testset Holdout hold-out held_out test-dev2017 cam1_test test/train non_train'),
        ('train', 'train contest latest interval test_tubes blood_test dev_board trainval train_val my_test/train'),
    ],
)
def test_directory_name_selects_split(expected, directories):
    for directory in directories.split():
        assert assign_paths('images/0.jpg', f'{directory}/1.jpg') == ['train', expected], directory


@pytest.mark.parametrize(
    'paths, expected',
    [
        ('my_test/0.jpg my_test/1.jpg', 'train train'),
        ('test/train/0.jpg test/val/1.jpg', 'train val'),
        ('train/0.jpg dev/1.jpg', 'train val'),
        ('prod/0.jpg dev/1.jpg', 'train train'),
        ('test/0.jpg test/1.jpg', 'test test'),
        ('contest_01.jpg test_tube_3.jpg train_1.jpg', 'train train train'),
        ('valid/0.jpg invalid/1.jpg', 'train train'),
        ('train/valid/0.jpg train/invalid/1.jpg valid/invalid/2.jpg', 'train train val'),
        ('/home/dev/project/images/0.jpg /home/dev/project/images/1.jpg', 'train train'),
        ('/mnt/train/day/cam/0.jpg /mnt/test/day/cam/1.jpg', 'train test'),
        ('test1.jpg IMG_1.jpg', 'train train'),
        ('train_1.jpg val_1.jpg test_1.jpg test_tube_3.jpg', 'train val test train'),
        ('train/test_1.jpg train/train_1.jpg val/train_2.jpg', 'train train val'),
    ],
)
def test_shared_directories_and_file_names_depend_on_context(paths, expected):
    assert assign_paths(*paths.split()) == expected.split()


@pytest.mark.parametrize('prefix', ['', '/data/upload/3/', 'C:\\Users\\dev\\test\\', 's3://test-bucket/val/'])
def test_shared_prefix_of_image_names_is_ignored(prefix):
    for names, expected in [('0.jpg 1.jpg', 'train train'), ('a/0.jpg test/1.jpg', 'train test')]:
        images = [SplitEvidence(image_name=prefix + name) for name in names.split()]
        assert assign_splits(images, ROOT).splits == expected.split()


def test_declared_split_is_parsed_and_tags_may_name_sources():
    images = [SplitEvidence(declared_split=value) for value in ('default', '', 'trainval', 'Holdout', 'Validation')]
    images += [SplitEvidence(tags=(value,)) for value in ('coco', 'voc', 'test')]
    assert assign_splits(images, ROOT).splits == ['train', 'train', 'train', 'test', 'val', 'train', 'train', 'test']


@pytest.mark.parametrize('value', ['dev', '0', 'fold2', 'Batch A', 'train/test'])
def test_unknown_declared_split_is_rejected(value):
    with pytest.raises(InputError, match=f"labels.csv: the split '{value}' is not"):
        assign_splits([SplitEvidence(ROOT / 'labels.csv', declared_split=text) for text in (value, '')], ROOT)


def test_unknown_directory_among_splits_is_rejected():
    assert assign_paths('train/0.jpg', 'car/1.jpg', 'bus/2.jpg', 'tram/3.jpg') == ['train'] * 4
    with pytest.raises(InputError, match='qa is next to the directories of train,'):
        assign_paths('train/0.jpg', 'qa/1.jpg')
    splits = assign_paths('train/0.jpg', 'val/1.jpg', 'train_external/2.jpg', '3.jpg')
    assert splits == ['train', 'val', 'train', 'train']
    with pytest.raises(InputError, match='images/external is next to the directories of train and val'):
        assign_paths('images/train/0.jpg', 'images/val/1.jpg', 'images/external/day/2.jpg')


def test_conflict_warns_or_raises_if_train_is_empty():
    conflicting_image = SplitEvidence(image_path=f'{ROOT}/test/1.jpg', declared_split='train')
    splits, (warning,) = assign_splits([SplitEvidence(image_path=f'{ROOT}/0.jpg'), conflicting_image], ROOT)
    assert splits == ['train', 'test']
    assert "directory 'test', although the declared split 'train'" in warning
    with pytest.raises(InputError, match='no images left to train on'):
        assign_splits([conflicting_image], ROOT)


@given(st.lists(st.tuples(*[st.sampled_from(['', 'train', 'val', 'test', 'holdout'])] * 5), max_size=6))
def test_image_is_train_only_without_holdout_marker(rows):
    rows = [('',) * 5, *rows]
    images = [
        SplitEvidence(
            ROOT / annotation_directory / 'labels',
            f'{listed_directory}/0.jpg',
            str(ROOT / image_directory / '0.jpg'),
            declared_split,
            (tag,),
        )
        for annotation_directory, listed_directory, image_directory, declared_split, tag in rows
    ]
    for row, split in zip(rows, assign_splits(images, ROOT).splits, strict=True):
        assert (split == 'train') == (set(row) <= {'', 'train'})
