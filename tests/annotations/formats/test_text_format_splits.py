"""Split assignment in CSV, YOLO, Darknet and VOC datasets."""

import os

import pytest

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.utils.errors import InputError

from ..text_datasets import read_splits, write_dataset

CSV_HEADER = 'file,x1,y1,x2,y2,class'
YOLO_ROW = '0 .3 .4 .2 .4'
VOC_XML = (
    '<annotation><object><name>x</name>'
    '<bndbox><xmin>40</xmin><ymin>20</ymin><xmax>80</xmax><ymax>60</ymax></bndbox></object></annotation>'
)
PATHS_BY_SPLIT = dict(train=['train/0.jpg'], val=['val/6.jpg'], test=['test/9.jpg'])
FLAT_NAMES = ['0.jpg', '6.jpg', '9.jpg']


def make_csv(names, column='', values=None):
    """Return a table with one box for each image, and an extra ``column`` with ``values``."""
    rows = [f'{name},40,20,80,60,x,{value}' for name, value in zip(names, values or [''] * len(names), strict=True)]
    return '\n'.join([f'{CSV_HEADER},{column}', *rows])


def make_annotation_files(image_names, suffix):
    content = {'.txt': YOLO_ROW, '.xml': VOC_XML}[suffix]
    return {os.path.splitext(name)[0] + suffix: content for name in image_names}


def list_images(paths_by_split):
    return [path for paths in paths_by_split.values() for path in paths]


@pytest.mark.parametrize('prefix', [None, '', './', 'C:\\Users\\me\\test\\'])
def test_csv_image_directories_define_splits(prefix, tmp_path):
    names = FLAT_NAMES if prefix is None else [prefix + path for path in list_images(PATHS_BY_SPLIT)]
    assert (
        read_splits(write_dataset(tmp_path, {'labels.csv': make_csv(names)}, list_images(PATHS_BY_SPLIT)))
        == PATHS_BY_SPLIT
    )


@pytest.mark.parametrize(
    'column, values, expected',
    [
        ('dataset', 'train val test', 'train val test'),
        ('dataset', 'coco voc test', 'train train test'),
        ('dataset', 'coco voc my_photos', 'train train train'),
        ('Data Split', 'TRAIN Eval Holdout', 'train val test'),
        ('ml_use', 'training validation test', 'train val test'),
        ('source', 'coco_train2017 coco_val2017 web', 'train val train'),
        ('is_valid', 'False True False', 'train val train'),
        ('is_valid', 'True True True', 'train train train'),
        ('is_train', '1 1 0', 'train train test'),
        ('holdout', 'no no yes', 'train train test'),
        ('fold', '0 1 2', 'train train train'),
        ('status', 'valid invalid valid', 'train train train'),
        ('vehicle', 'train bus car', 'train train train'),
    ],
)
def test_csv_column_defines_splits(column, values, expected, tmp_path):
    write_dataset(tmp_path, {'labels.csv': make_csv(FLAT_NAMES, column, values.split())}, FLAT_NAMES)
    split_by_name = {name: split for split, names in read_splits(tmp_path).items() for name in names}
    assert [split_by_name[name] for name in FLAT_NAMES] == expected.split()


@pytest.mark.parametrize('column, values', [('split', '0 0 1'), ('dataset', 'external train train')])
def test_csv_unknown_split_error_names_line(column, values, tmp_path):
    write_dataset(tmp_path, {'labels.csv': make_csv(FLAT_NAMES, column, values.split())}, FLAT_NAMES)
    with pytest.raises(InputError, match=f"line 2: the split '{values.split()[0]}' is not"):
        DatasetReader(tmp_path)


def test_csv_blank_split_is_filled_from_other_rows_of_image(tmp_path):
    table = make_csv(['0.jpg', '9.jpg', '9.jpg'], 'split', ['', 'test', ''])
    assert read_splits(write_dataset(tmp_path, {'l.csv': table}, FLAT_NAMES)) == dict(train=['0.jpg'], test=['9.jpg'])


@pytest.mark.parametrize(
    'files',
    [
        {'train.csv': make_csv(['0.jpg']), 'holdout.csv': make_csv(['9.jpg'])},
        {'train.csv': make_csv(['0.jpg']), 'test.csv': make_csv(['9.jpg'], 'split', ['train'])},
        {'labels.csv': make_csv(['0.jpg', '9.jpg']), 'test.csv': 'image_id\n9'},
        {'labels.csv': make_csv(['0.jpg', '9.jpg']), 'test.txt': '9.jpg'},
        {'labels.csv': make_csv(['0.jpg', '9.jpg']), 'splits.csv': 'file,split\n0.jpg,train\n9.jpg,test'},
    ],
)
def test_csv_file_names_and_lists_define_splits(files, tmp_path):
    assert read_splits(write_dataset(tmp_path, files, FLAT_NAMES)) == dict(train=['0.jpg'], test=['9.jpg'])


def test_csv_test_list_does_not_match_train_image_with_same_name(tmp_path):
    files = {'train.csv': make_csv(['0.jpg', '1.jpg']), 'test.csv': 'image\n0.jpg'}
    write_dataset(tmp_path, files, ['train/0.jpg', 'train/1.jpg', 'test/0.jpg'])
    assert read_splits(tmp_path) == dict(train=['train/0.jpg', 'train/1.jpg'])


@pytest.mark.parametrize(
    'keys, directory, split',
    [
        ('train: images', 'test', 'test'),
        ('train: images', 'holdout', 'test'),
        ('train: images\nval: images/val', 'val', 'val'),
        ('train: all.txt', 'val', 'val'),
        ('', 'test', 'test'),
    ],
)
def test_yolo_subdirectory_is_excluded_from_train(keys, directory, split, tmp_path):
    images = ['images/0.jpg', f'images/{directory}/9.jpg']
    files = {'data.yaml': f'names: [x]\n{keys}', 'all.txt': '\n'.join(images)}
    files |= make_annotation_files([name.replace('images', 'labels') for name in images], '.txt')
    assert read_splits(write_dataset(tmp_path, files, images)) == {'train': images[:1], split: images[1:]}


def test_yolo_holdout_key_defines_test_split(tmp_path):
    images = ['images/0.jpg', 'images/later/9.jpg']
    files = {'data.yaml': 'names: [x]\ntrain: images\nholdout: images/later\ntest_size: 0.2'}
    reader = DatasetReader(write_dataset(tmp_path, files | make_annotation_files(images, '.txt'), images))
    assert reader.read_split('train').paths == [str(tmp_path / images[0])]
    assert reader.read_split('test').paths == [str(tmp_path / images[1])]


def test_yolo_val_entry_may_name_test_directory(tmp_path):
    images = ['my_test/train/0.jpg', 'my_test/test/9.jpg']
    files = {'data.yaml': 'names: [x]\npath: my_test\ntrain: train\nval: test'} | make_annotation_files(images, '.txt')
    assert read_splits(write_dataset(tmp_path, files, images)) == dict(train=images[:1], val=images[1:])


@pytest.mark.parametrize(
    'images, list_files',
    [
        (['obj/0.jpg', 'holdout/9.jpg'], {}),
        (['obj/0.jpg', 'obj/9.jpg'], {'lists/test_list.txt': '9'}),
        (['a/0.jpg', 'b/0.jpg'], {'train.txt': 'data/a/0.jpg', 'test.txt': 'data/b/0.jpg'}),
        (
            ['obj/0.jpg', 'obj/test/9.jpg'],
            {'obj.data': 'train = l.txt\neval = coco', 'l.txt': 'obj/0.jpg\nobj/test/9.jpg'},
        ),
        (
            ['obj/0.jpg', 'obj/9.jpg'],
            {'obj.data': 'Train = data/a.txt\nHoldout = data/b.txt', 'a.txt': 'obj/0.jpg', 'b.txt': 'obj/9.jpg'},
        ),
    ],
)
def test_darknet_lists_and_directories_define_splits(images, list_files, tmp_path):
    write_dataset(tmp_path, {'obj.names': 'x'} | list_files | make_annotation_files(images, '.txt'), images)
    assert read_splits(tmp_path) == dict(train=images[:1], test=images[1:])


def test_darknet_image_in_two_lists_is_excluded_from_train(tmp_path):
    files = {'obj.names': 'x', 'train.txt': '\n'.join(FLAT_NAMES), 'val.txt': '6.jpg'}
    reader = DatasetReader(write_dataset(tmp_path, files | make_annotation_files(FLAT_NAMES, '.txt'), FLAT_NAMES))
    assert [os.path.basename(path) for path in reader.read_split('train').paths] == ['0.jpg', '9.jpg']


@pytest.mark.parametrize(
    'stems, list_files',
    [
        (['0', '9'], {'ImageSets/Main/train.txt': '0', 'ImageSets/Main/Holdout.txt': '9'}),
        (['0', '9'], {'ImageSets/Main/default.txt': '0', 'ImageSets/Main/test_night.txt': '9'}),
        (['0', '9'], {'ImageSets/Main/test.txt': '9', 'ImageSets/Main/train_val.txt': '0  1\n9 -1'}),
        (['0', '9'], {'ImageSets/test.txt': '9'}),
        (['0', '9'], {'test.txt': 'JPEGImages/9.jpg Annotations/9.xml'}),
        (['a/0', 'b/0'], {'ImageSets/Main/Train.txt': 'a/0', 'ImageSets/Main/Test.txt': 'b/0'}),
        (['0', 'holdout/9'], {'ImageSets/Main/train.txt': '0\nholdout/9'}),
    ],
)
def test_voc_lists_define_splits(stems, list_files, tmp_path):
    images = [f'JPEGImages/{stem}.jpg' for stem in stems]
    write_dataset(tmp_path, list_files | {f'Annotations/{stem}.xml': VOC_XML for stem in stems}, images)
    assert read_splits(tmp_path) == dict(train=images[:1], test=images[1:])


def test_voc_image_directories_define_splits(tmp_path):
    files = make_annotation_files([f'Annotations/{name}' for name in FLAT_NAMES], '.xml')
    assert read_splits(write_dataset(tmp_path, files, list_images(PATHS_BY_SPLIT))) == PATHS_BY_SPLIT


@pytest.mark.parametrize(
    'files',
    [
        {'ImageSets/Main/fold1.txt': '0'} | make_annotation_files(FLAT_NAMES, '.xml'),
        {'obj.names': 'x', 'obj.data': 'fold1 = fold1.txt', 'fold1.txt': '0.jpg'}
        | make_annotation_files(FLAT_NAMES, '.txt'),
    ],
)
def test_unknown_list_is_rejected_without_train_list(files, tmp_path):
    with pytest.raises(InputError, match="the split 'fold1' is not"):
        DatasetReader(write_dataset(tmp_path, files, FLAT_NAMES))


def test_unknown_sibling_of_train_file_is_rejected(tmp_path):
    files = {f'{name}.csv': f'file,x1,y1,x2,y2\n{name}_a.jpg,1,2,30,40' for name in ('train', 'qa')}
    with pytest.raises(InputError, match=r'qa\.csv is next to train\.csv'):
        DatasetReader(write_dataset(tmp_path, files, ['train_a.jpg', 'qa_a.jpg']))
