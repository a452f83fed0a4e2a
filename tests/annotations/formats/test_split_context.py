"""Layouts in which the meaning of a split word, a split field or a directory depends on the rest of the dataset."""

import json

import pytest

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.utils.errors import InputError

from ..text_datasets import read_splits, write_dataset

for_csv_and_coco = pytest.mark.parametrize('suffix', ['csv', 'json'])


def make_annotation_text(suffix, names, split=None):
    """Return the text of a CSV or COCO file with one box for each image."""
    if suffix == 'csv':
        return 'file,x1,y1,x2,y2,class,split\n' + ''.join(f'{name},10,10,50,50,cat,{split or ""}\n' for name in names)
    images = [dict(id=index, file_name=name, split=split) for index, name in enumerate(names)]
    boxes = [dict(id=index, image_id=index, category_id=1, bbox=[10, 10, 40, 40]) for index in range(len(names))]
    return json.dumps(dict(images=images, annotations=boxes, categories=[dict(id=1, name='cat')]))


def write_yolo_lists(root, **names_by_split):
    """Write a YOLO dataset with an image list for each split. The values are space-separated image stems."""
    names = sorted({name for split_names in names_by_split.values() for name in split_names.split()})
    files = {f'labels/{name}.txt': '0 .5 .5 .2 .2' for name in names}
    files['data.yaml'] = ''.join(f'{split}: fold_{split}.txt\n' for split in names_by_split) + 'names: [cat]'
    for split, split_names in names_by_split.items():
        files[f'fold_{split}.txt'] = '\n'.join(f'images/{name}.jpg' for name in split_names.split())
    return write_dataset(root, files, [f'images/{name}.jpg' for name in names])


@pytest.mark.parametrize(
    'names_by_split, expected_train',
    [
        (dict(train='train/a val/c', val='train/b val/d'), 'train/a val/c'),
        (dict(train='train/a val/c', val='val/d'), 'train/a'),
        (dict(train='train/a val/c test/e', val='train/b test/f'), 'train/a val/c'),
        (dict(train='test/e train/a', val='val/c', test='train/b'), 'test/e train/a'),
        (dict(train='x/train/a y/val/c', val='x/train/b'), 'x/train/a'),
        (dict(train='train/a val/c', val='train/a val/c'), 'train/a'),
    ],
)
def test_lists_override_directories_only_if_conflict_is_bidirectional(names_by_split, expected_train, tmp_path):
    paths = DatasetReader(write_yolo_lists(tmp_path, **names_by_split)).layout.readers['train']().paths
    assert sorted(paths) == [f'{tmp_path}/images/{name}.jpg' for name in expected_train.split()]


@for_csv_and_coco
def test_annotation_files_override_conflicting_directories(suffix, tmp_path):
    expected = dict(train=['train/a.jpg', 'val/c.jpg'], val=['train/b.jpg', 'val/d.jpg'])
    files = {f'{split}.{suffix}': make_annotation_text(suffix, names) for split, names in expected.items()}
    assert read_splits(write_dataset(tmp_path, files, expected['train'] + expected['val'])) == expected


def test_suggested_name_resolves_conflict(tmp_path):
    with pytest.raises(InputError, match="rename 'flight_test_1' to a train name such as train_2, on disk"):
        DatasetReader(write_yolo_lists(tmp_path / 'before', train='flight_test_1/a', val='flight_test_2/b'))
    root = write_yolo_lists(tmp_path / 'after', train='train_2/a', val='flight_test_2/b')
    assert read_splits(root) == dict(train=['images/train_2/a.jpg'], val=['images/flight_test_2/b.jpg'])


@pytest.mark.parametrize(
    'directories, expected_splits, expects_warning',
    [('dev prod', ['train'], False), ('dev train', ['train', 'val'], False), ('val prod', ['train', 'val'], True)],
)
def test_listed_directory_depends_on_train_marker(directories, expected_splits, expects_warning, tmp_path):
    names = [f's3://acme/{directory}/{index}.jpg' for index, directory in enumerate(directories.split())]
    reader = DatasetReader(
        write_dataset(tmp_path, {'labels.csv': make_annotation_text('csv', names)}, ['0.jpg', '1.jpg'])
    )
    assert reader.splits == expected_splits
    assert any("the listed directory 'val'" in warning for warning in reader.layout.warnings) == expects_warning


@for_csv_and_coco
@pytest.mark.parametrize('directory', ['train', 'train_images'])
def test_val_images_are_found_in_train_directory(suffix, directory, tmp_path):
    files = {
        f'train.{suffix}': make_annotation_text(suffix, ['a.jpg']),
        f'val.{suffix}': make_annotation_text(suffix, ['b.jpg']),
    }
    paths = [f'{directory}/a.jpg', f'{directory}/b.jpg']
    assert read_splits(write_dataset(tmp_path, files, paths)) == dict(train=paths[:1], val=paths[1:])


@for_csv_and_coco
@pytest.mark.parametrize(
    'val_names, extra_image', [('a.jpg b.jpg', 'c.jpg'), ('old/b.jpg', 'c.jpg'), ('b.jpg', 'val/c.jpg')]
)
def test_train_directory_is_not_searched_if_match_is_uncertain(suffix, val_names, extra_image, tmp_path):
    files = {
        f'train.{suffix}': make_annotation_text(suffix, ['a.jpg']),
        f'val.{suffix}': make_annotation_text(suffix, val_names.split()),
    }
    write_dataset(tmp_path, files, ['train/a.jpg', 'train/b.jpg', extra_image])
    with pytest.raises(InputError, match=r'b\.jpg: the image is missing'):
        read_splits(tmp_path)


@for_csv_and_coco
@pytest.mark.parametrize('value, expected', [('batch1', 'train'), ('Holdout', 'test')])
def test_shared_split_value_is_ignored_unless_known(suffix, value, expected, tmp_path):
    names = ['a.jpg', 'b.jpg']
    write_dataset(tmp_path, {f'labels.{suffix}': make_annotation_text(suffix, names, value)}, names)
    assert read_splits(tmp_path) == {expected: names}


def test_single_unknown_cvat_subset_is_train(tmp_path):
    box = '<box label="cat" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    xml = f'<annotations><image name="a.jpg" subset="batch1" width="200" height="100">{box}</image></annotations>'
    write_dataset(tmp_path, {'annotations.xml': xml}, ['images/batch1/a.jpg'])
    assert read_splits(tmp_path) == dict(train=['images/batch1/a.jpg'])


def test_different_unknown_split_values_are_rejected(tmp_path):
    files = {
        'a.csv': make_annotation_text('csv', ['a.jpg'], 'batch1'),
        'b.csv': make_annotation_text('csv', ['b.jpg'], 'batch2'),
    }
    with pytest.raises(InputError, match="the split 'batch1' is not"):
        DatasetReader(write_dataset(tmp_path, files, ['a.jpg', 'b.jpg']))


def test_directories_matching_class_names_are_not_splits(tmp_path):
    def write_class_directories(root, directories, class_names):
        names = [f'{directory}/{index}.jpg' for index, directory in enumerate(directories)]
        rows = [f'{name},1,1,9,9,{class_name}' for name, class_name in zip(names, class_names, strict=True)]
        return write_dataset(root, {'labels.csv': '\n'.join(['file,x1,y1,x2,y2,class', *rows])}, names)

    assert list(read_splits(write_class_directories(tmp_path / 'a', ['bus', 'train'], ['Bus', 'Train']))) == ['train']
    with pytest.raises(InputError, match='rename train instead, for example to trains'):
        DatasetReader(write_class_directories(tmp_path / 'b', ['bus', 'train'], ['bus', 'bus']))
    assert list(read_splits(write_class_directories(tmp_path / 'c', ['bus', 'trains'], ['bus', 'bus']))) == ['train']


@pytest.mark.parametrize('file_name', ['_annotations.csv', '_annotations.coco.json'])
@pytest.mark.parametrize('exports', [['My Project.v1i'], ['b1', 'b2']])
def test_nested_roboflow_exports_are_joined(file_name, exports, tmp_path):
    directories = [f'{export}/{split}' for export in exports for split in ('train', 'valid')]
    files = {
        f'{name}/{file_name}': make_annotation_text(file_name.rpartition('.')[2], ['a.jpg']) for name in directories
    }
    paths = [f'{directory}/a.jpg' for directory in directories]
    assert read_splits(write_dataset(tmp_path, files, paths)) == dict(train=paths[::2], val=paths[1::2])


@for_csv_and_coco
def test_deeply_nested_annotations_error_names_directory(suffix, tmp_path):
    write_dataset(
        tmp_path, {f'a/b/train/labels.{suffix}': make_annotation_text(suffix, ['a.jpg'])}, ['a/b/train/a.jpg']
    )
    with pytest.raises(InputError, match=f'nested too deeply. Give {tmp_path}/a/b as'):
        DatasetReader(tmp_path)
    assert read_splits(tmp_path / 'a/b') == dict(train=['train/a.jpg'])


def test_missing_image_column_is_reported(tmp_path):
    write_dataset(tmp_path, {'train.csv': 'patientId,x,y,width,height,Target\na,10,10,40,40,1\n'})
    with pytest.raises(InputError, match=r"no image column. .* one of 'patientId', 'Target', to \"file\""):
        DatasetReader(tmp_path)
