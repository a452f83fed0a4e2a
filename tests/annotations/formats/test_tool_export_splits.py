"""Split assignment in the exports of CVAT, Label Studio and LabelMe, and in COCO files."""

import pytest

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.annotations.formats.coco import file_selection
from cornernet_mmdet.utils.errors import InputError

from ..text_datasets import read_splits
from ..tool_exports import (
    make_coco,
    make_cvat,
    make_cvat_image,
    make_cvat_track,
    make_labelme,
    make_result,
    make_task,
    write_export,
)

IMAGE_PATHS = ['train/0.jpg', 'val/6.jpg', 'test/9.jpg']


def make_coco_for_images(*names):
    return make_coco([dict(file_name=name) for name in names])


THREE_SPLIT_EXPORTS = dict(
    cvat={'annotations.xml': make_cvat(*map(make_cvat_image, IMAGE_PATHS))},
    coco={'annotations/instances_default.json': make_coco_for_images(*IMAGE_PATHS)},
    coco_named_train={'train.json': make_coco_for_images(*IMAGE_PATHS)},
    label_studio={
        'tasks.json': [make_task(dict(image=f'/data/local-files/?d={name}'), make_result()) for name in IMAGE_PATHS]
    },
    labelme={f'labels/{name[-5]}.json': make_labelme(f'../{name}') for name in IMAGE_PATHS},
)


@pytest.mark.parametrize('case', THREE_SPLIT_EXPORTS)
def test_image_directories_define_three_splits(case, tmp_path):
    write_export(tmp_path, THREE_SPLIT_EXPORTS[case], IMAGE_PATHS)
    assert read_splits(tmp_path) == dict(train=IMAGE_PATHS[:1], val=IMAGE_PATHS[1:2], test=IMAGE_PATHS[2:])


# Each make_marked_* function returns the annotation files of a.jpg and b.jpg, with the given fields on b.jpg only.
def make_marked_coco(**fields):
    return {'result.json': make_coco([dict(file_name='a.jpg'), dict(file_name='b.jpg', **fields)])}


def make_marked_cvat(shapes='', attributes=''):
    marked_image = make_cvat_image('b.jpg', attributes=attributes).replace('</image>', f'{shapes}</image>')
    return {'annotations.xml': make_cvat(make_cvat_image('a.jpg'), marked_image)}


def make_marked_label_studio(*results, data=(), **fields):
    marked_task = make_task(dict(data, image='b.jpg'), make_result(), *results, **fields)
    return {'tasks.json': [make_task(dict(image='a.jpg'), make_result()), marked_task]}


def make_marked_labelme(**flags):
    return {'a.json': make_labelme('a.jpg'), 'b.json': make_labelme('b.jpg', flags=flags)}


EXPORTS_WITH_TEST_IMAGE = dict(
    cvat_subset=make_marked_cvat(attributes='subset="Holdout"'),
    cvat_tag=make_marked_cvat('<tag label="holdout"/>'),
    cvat_tag_attribute=make_marked_cvat('<tag label="info"><attribute name="split">test</attribute></tag>'),
    cvat_task={
        'one.xml': make_cvat('<meta><task><subset>default</subset></task></meta>', make_cvat_image('a.jpg')),
        'two.xml': make_cvat('<meta><job><subset>Test</subset></job></meta>', make_cvat_image('b.jpg')),
    },
    coco_split=make_marked_coco(split='test'),
    coco_dataset=make_marked_coco(dataset='holdout'),
    coco_user_tags=make_marked_coco(extra=dict(user_tags=['night', 'test'])),
    coco_is_train=make_marked_coco(is_train=False),
    coco_file_name={
        'annotations/instances_default.json': make_coco_for_images('a.jpg'),
        'annotations/instances_holdout.json': make_coco_for_images('b.jpg'),
    },
    label_studio_data=make_marked_label_studio(data=dict(subset='Holdout')),
    label_studio_meta=make_marked_label_studio(meta=dict(split='test')),
    label_studio_choice=make_marked_label_studio(dict(from_name='choice', value=dict(choices=['Test']))),
    labelme_flag=make_marked_labelme(train=False, test=True),
)


@pytest.mark.parametrize('case', EXPORTS_WITH_TEST_IMAGE)
def test_marked_image_is_assigned_to_test(case, tmp_path):
    write_export(tmp_path, EXPORTS_WITH_TEST_IMAGE[case], ['a.jpg', 'b.jpg'])
    assert read_splits(tmp_path) == dict(train=['a.jpg'], test=['b.jpg'])


@pytest.mark.parametrize(
    'files',
    [
        make_marked_coco(dataset='voc', source='test_tubes', is_valid=True, split=None),
        make_marked_cvat('<tag label="valid"/>', 'subset="default"'),
        make_marked_labelme(car=True, train=False, test=False),
        make_marked_label_studio(data=dict(comment='test', test='glucose')),
    ],
)
def test_unrelated_fields_leave_images_in_train(files, tmp_path):
    assert read_splits(write_export(tmp_path, files, ['a.jpg', 'b.jpg'])) == dict(train=['a.jpg', 'b.jpg'])


@pytest.mark.parametrize(
    'files',
    [
        make_marked_coco(split='Benchmark'),
        make_marked_cvat(attributes='subset="Benchmark"'),
        {
            'annotations.xml': make_cvat(
                make_cvat_track(attributes='subset="Benchmark"') + make_cvat_track(attributes='subset="Train"')
            )
        },
        make_marked_label_studio(data=dict(split='Benchmark')),
    ],
)
def test_unknown_split_error_names_value(files, tmp_path):
    write_export(tmp_path, files, ['a.jpg', 'b.jpg'])
    with pytest.raises(InputError, match="the split 'Benchmark' is not train, val or test"):
        read_splits(tmp_path)


def test_coco_split_field_selects_between_equal_file_names(tmp_path):
    content = make_coco([dict(file_name='0.jpg', split=split) for split in ('train', 'val')])
    write_export(tmp_path, {'result.json': content}, ['train/0.jpg', 'val/0.jpg'])
    assert read_splits(tmp_path) == dict(train=['train/0.jpg'], val=['val/0.jpg'])
    assert DatasetReader(tmp_path).read_full_split('val').ids == [1]


def test_coco_test_and_holdout_files_are_one_split(tmp_path):
    files = {
        f'{split}.json': make_coco_for_images(f'{index}.jpg')
        for index, split in enumerate(['train', 'test', 'holdout'])
    }
    write_export(tmp_path, files | {'eval.json': dict(mAP=0.5)}, ['0.jpg', '1.jpg', '2.jpg'])
    assert read_splits(tmp_path) == dict(train=['0.jpg'], test=['1.jpg', '2.jpg'])


def test_lazily_parsed_coco_train_file_excludes_holdout_images(tmp_path, monkeypatch):
    monkeypatch.setattr(file_selection, '_MIN_OFFICIAL_TRAIN_BYTES', 0)
    write_export(tmp_path, {'annotations/instances_train2017.json': make_coco_for_images(*IMAGE_PATHS)}, IMAGE_PATHS)
    assert read_splits(tmp_path) == dict(train=IMAGE_PATHS[:1])


def test_labelme_holdout_directory_is_test_split(tmp_path):
    names = ['batch/a.jpg', 'holdout/b.jpg']
    write_export(tmp_path, {name.replace('jpg', 'json'): make_labelme(name[-5:]) for name in names}, names)
    assert read_splits(tmp_path) == dict(train=names[:1], test=names[1:])
