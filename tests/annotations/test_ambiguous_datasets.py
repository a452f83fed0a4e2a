"""Datasets that could be misread: existing paths take precedence, no guess crosses splits, unused files are listed."""

import json
import os
import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.annotations.formats.image_finder import find_images
from cornernet_mmdet.data import LabelledImages
from cornernet_mmdet.data.config_overrides import apply_dataset_overrides
from cornernet_mmdet.training.config_builder import build_training_config
from cornernet_mmdet.training.options import TrainOptions
from cornernet_mmdet.training.resume import plan_resume
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import CLASS_NAMES, EXAMPLE_DATASET, LAYOUTS, make_coco_dict, write_file, write_images
from ..helpers import load_config
from ..runs import invoke_cli
from .dataset_views import list_image_names, load_boxes, load_samples, read_warnings

ONE_BOX_IMAGE = ((32, 32), [('no', 4, 4, 20, 20)])
EMPTY_IMAGE = ((32, 32), [])
YAML_NAMES = f'names: {json.dumps(CLASS_NAMES)}\n'


def make_images(count, start=0, image=ONE_BOX_IMAGE):
    """Return a split of ``count`` images whose file names are consecutive numbers."""
    return {f'{index:04}.jpg': image for index in range(start, start + count)}


def randomize_pixels(root):
    """Overwrite each JPEG with different noise, so that no two images are duplicates."""
    for seed, path in enumerate(sorted(root.rglob('*.jpg'))):
        cv2.imwrite(str(path), np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8))


def replace_text(path, old, new):
    assert old in path.read_text()
    write_file(path, path.read_text().replace(old, new))


def assert_loads_example(root):
    assert {split: load_samples(root, split) for split in EXAMPLE_DATASET} == EXAMPLE_DATASET


@pytest.mark.parametrize('layout', LAYOUTS)
def test_clean_dataset_has_no_unused_or_excluded_files(layout, tmp_path):
    LAYOUTS[layout](tmp_path, EXAMPLE_DATASET)
    warnings = read_warnings(tmp_path)
    for phrase in ('Not used', 'excluded', 'left out'):
        assert phrase not in warnings


@pytest.mark.parametrize(
    'kpt_shape, keypoints', [('[2, 3]', '.1 .1 2 .9 .9 1'), ('[2, 2]', '.1 .1 .9 .9'), ('[1, 3]', '0 0 0')]
)
def test_yolo_pose_row_gives_its_box(kpt_shape, keypoints, tmp_path):
    LAYOUTS['yolo'](tmp_path, EXAMPLE_DATASET)
    write_file(tmp_path / 'labels/val/c.txt', f'1 .5 .5 .2 .2 {keypoints}')
    replace_text(tmp_path / 'data.yaml', 'names:', f'kpt_shape: {kpt_shape}\nnames:')
    assert load_boxes(tmp_path, 'val', 'c.jpg') == [('no', 20, 20, 30, 30)]


def test_yolo_pose_row_without_kpt_shape_raises(tmp_path):
    LAYOUTS['yolo'](tmp_path, EXAMPLE_DATASET)
    write_file(tmp_path / 'labels/val/c.txt', '1 .5 .5 .2 .2 .1 .1 2 .9 .9 1')
    with pytest.raises(InputError, match='no kpt_shape'):
        load_samples(tmp_path, 'val')


def test_existing_path_takes_precedence_and_missing_path_does_not_alias_another_entry(tmp_path):
    root = tmp_path / 'a'
    external_root = tmp_path / 'b'
    LAYOUTS['yolo'](root, dict(train=make_images(2), val=make_images(1, 10)))
    LAYOUTS['yolo'](external_root, dict(train=make_images(3, 20), val=make_images(1, 30)))
    entries = f'train: [images/train, ../b/images/train]\nval: {external_root}/images/val\n'
    write_file(root / 'data.yaml', entries + YAML_NAMES)
    assert len(DatasetReader(root).read_split('train').paths) == 5
    assert list_image_names(DatasetReader(root).read_split('val')) == ['0030.jpg']
    assert '0010.jpg' in read_warnings(root)

    shutil.rmtree(external_root)
    assert list_image_names(DatasetReader(root).read_full_split('val')) == ['0010.jpg']
    assert 'is read instead' in read_warnings(root)
    with pytest.raises(InputError, match='b/images/train, which does not exist'):
        DatasetReader(root).read_split('train')


def test_missing_yolo_split_directories_do_not_resolve_to_same_directory(tmp_path):
    write_images(tmp_path / 'images', make_images(2))
    write_file(tmp_path / 'labels/0000.txt', '1 .5 .5 .2 .2')
    write_file(tmp_path / 'data.yaml', f'train: ../train/images\nval: ../valid/images\n{YAML_NAMES}')
    with pytest.raises(InputError, match='train/images, which does not exist'):
        DatasetReader(tmp_path).get_classes()


def test_missing_coco_image_directories_do_not_resolve_to_same_directory(tmp_path):
    write_images(tmp_path / 'images', make_images(1))
    for split, prefix in dict(train='/a/monday/', val='/a/friday/').items():
        write_file(tmp_path / f'{split}.json', json.dumps(make_coco_dict(make_images(1), prefix=prefix)))
    with pytest.raises(InputError, match=r'friday/0000\.jpg: the image is missing'):
        load_samples(tmp_path, 'val')


@pytest.mark.parametrize('val_count', [1, 3])
@pytest.mark.parametrize('layout', ['plain', 'coco', 'roboflow', 'cvat', 'label_studio', 'voc_directories', 'yolo'])
def test_missing_image_does_not_resolve_to_another_split(layout, val_count, tmp_path):
    LAYOUTS[layout](tmp_path, dict(train=make_images(4), val=make_images(val_count)))
    os.remove(DatasetReader(tmp_path).read_full_split('val').paths[0])
    with pytest.raises(InputError, match=r'0000\.(jpg|txt): the image is missing'):
        load_samples(tmp_path, 'val')


def test_missing_image_does_not_resolve_to_same_name_in_another_directory(tmp_path):
    write_file(tmp_path / 'coco/annotations/instances_default.json', json.dumps(make_coco_dict(make_images(3))))
    write_images(tmp_path / 'coco/images', make_images(2))
    write_images(tmp_path / 'coco/thermal', make_images(3))
    LAYOUTS['voc_directories'](tmp_path / 'voc', dict(cat=make_images(1, 2), dog=make_images(3)))
    for name in ('cat/0002.jpg', 'dog/0002.xml'):
        (tmp_path / 'voc' / name).unlink()
    for dataset_name in ('coco', 'voc'):
        with pytest.raises(InputError, match=r'0002\.jpg: the image is missing'):
            DatasetReader(tmp_path / dataset_name).get_classes()


def test_find_images_returns_correct_file_or_missing_path(tmp_path_factory):
    image_keys = st.tuples(st.sampled_from(['train', 'val']), st.sampled_from(['cam1', 'cam2']), st.sampled_from('ab'))

    @given(st.sets(image_keys, min_size=1), st.sets(image_keys), st.sampled_from(['', 'C:\\old\\', '/content/']))
    def check_resolution(annotated_keys, missing_keys, prefix):
        root = tmp_path_factory.mktemp('images')
        for split, camera, stem in annotated_keys - missing_keys:
            write_file(root / split / camera / f'{stem}.jpg', '')
        val_keys = sorted(key for key in annotated_keys if key[0] == 'val')
        annotated_paths = [f'{prefix}{camera}/{stem}.jpg' for _, camera, stem in val_keys]
        resolved_paths = find_images(annotated_paths, [root / 'val'], [root], root, 'val').paths
        for key, path in zip(val_keys, resolved_paths, strict=True):
            if key in missing_keys:
                assert not os.path.exists(path)
            else:
                assert path == f'{root.joinpath(*key)}.jpg'

    check_resolution()


@pytest.mark.parametrize('layout', ['plain', 'voc_directories', 'yolo'])
def test_image_in_train_and_val_is_reported_and_excluded_from_train(layout, tmp_path):
    LAYOUTS[layout](tmp_path, dict(train=make_images(4), val=make_images(2, 10)))
    randomize_pixels(tmp_path)
    reader = DatasetReader(tmp_path)
    shutil.copy(reader.read_full_split('train').paths[1], reader.read_full_split('val').paths[0])
    assert list(load_samples(tmp_path, 'train')) == ['0000.jpg', '0002.jpg', '0003.jpg']
    assert len(load_samples(tmp_path, 'val')) == 2
    assert '0001.jpg' in invoke_cli('check', tmp_path).stdout


@pytest.mark.parametrize('val_directory', ['train', 'copy', 'empty'])
def test_val_split_that_repeats_train_or_is_empty_is_replaced_by_holdout(val_directory, tmp_path):
    LAYOUTS['yolo'](tmp_path, dict(train=make_images(20)))
    randomize_pixels(tmp_path)
    (tmp_path / 'images/empty').mkdir()
    if val_directory == 'copy':
        shutil.copytree(tmp_path / 'images/train', tmp_path / 'images/copy')
        shutil.copytree(tmp_path / 'labels/train', tmp_path / 'labels/copy')
    replace_text(tmp_path / 'data.yaml', 'names:', f'val: images/{val_directory}\nnames:')
    train_samples = load_samples(tmp_path, 'train')
    val_samples = load_samples(tmp_path, 'val')
    assert (len(train_samples), len(val_samples)) == (17, 3)
    assert not train_samples.keys() & val_samples.keys()


@pytest.fixture
def partly_annotated_root(tmp_path):
    """A YOLO dataset in which 10 of the 15 training images have no label file."""
    root = tmp_path / 'data'
    LAYOUTS['yolo'](root, dict(train=make_images(5) | make_images(10, 10, EMPTY_IMAGE), val=make_images(1, 30)))
    return root


def test_many_images_without_label_file_require_unlabelled_option(partly_annotated_root):
    result = invoke_cli('check', partly_annotated_root)
    assert result.exit_code == 1
    assert '10 of 15' in result.stderr
    assert '--unlabelled skip' in result.stderr


@pytest.mark.parametrize('unlabelled, image_count', [('skip', 5), ('background', 15)])
def test_unlabelled_option_applies_to_check_train_and_configs(unlabelled, image_count, partly_annotated_root):
    root = partly_annotated_root
    summary = json.loads(invoke_cli('check', root, '--json', '--unlabelled', unlabelled).stdout)
    assert summary['train']['images'] == image_count
    planned_cfg = build_training_config(DatasetReader(root, unlabelled=unlabelled), TrainOptions('tiny', gpus=0))
    shipped_cfg = load_config('cornernet_tiny', data_root=str(root), unlabelled=unlabelled)
    apply_dataset_overrides(shipped_cfg)
    for cfg in (planned_cfg, shipped_cfg):
        settings = {key: value for key, value in cfg.train_dataloader.dataset.items() if key != 'type'}
        assert len(LabelledImages(**settings)) == image_count


def test_few_images_without_label_file_are_background_with_warning(partly_annotated_root):
    for index in range(10, 17):
        write_file(partly_annotated_root / f'labels/train/{index:04}.txt', '')
    assert len(load_samples(partly_annotated_root, 'train')) == 15
    assert '3 of 15' in read_warnings(partly_annotated_root)


def test_format_1_run_resumes_with_unlabelled_images_as_background(partly_annotated_root, tmp_path):
    cfg = build_training_config(DatasetReader(partly_annotated_root, unlabelled='skip'), TrainOptions('tiny', gpus=0))
    for section in (cfg.request, *(cfg[f'{split}_dataloader'].dataset for split in ('train', 'val', 'test'))):
        section.pop('unlabelled', None)
    cfg.dump(tmp_path / 'config.py')
    reader, cfg = plan_resume(partly_annotated_root, tmp_path / 'config.py', TrainOptions())
    assert len(reader.read_split('train').paths) == 15
    assert cfg.train_dataloader.dataset.unlabelled == 'background'


def test_voc_image_without_xml_is_reported_unless_background(tmp_path):
    LAYOUTS['voc_directories'](tmp_path, dict(train=make_images(3), val=make_images(1, 10)))
    (tmp_path / 'train/0001.xml').unlink()
    assert len(DatasetReader(tmp_path).read_split('train').paths) == 2
    assert '0001.jpg' in read_warnings(tmp_path)
    assert len(DatasetReader(tmp_path, unlabelled='background').read_split('train').paths) == 3


def test_many_coco_images_without_boxes_are_reported_and_can_be_skipped(tmp_path):
    LAYOUTS['plain'](tmp_path, dict(train=make_images(2) | make_images(8, 2, EMPTY_IMAGE)))
    assert '8 of 10 images' in read_warnings(tmp_path)
    assert len(DatasetReader(tmp_path, unlabelled='skip').read_full_split('train').paths) == 2


@pytest.mark.parametrize('layout, has_image_sets', [('voc', True), ('voc', False), ('plain', False)])
def test_copied_annotation_directory_raises_and_names_both(layout, has_image_sets, tmp_path):
    LAYOUTS[layout](tmp_path, EXAMPLE_DATASET)
    directory = next(tmp_path.rglob('[aA]nnotations'))
    shutil.copytree(directory, f'{directory}_old')
    if not has_image_sets:
        shutil.rmtree(tmp_path / 'VOC/ImageSets', ignore_errors=True)
    with pytest.raises(InputError, match=r'Both .*nnotations/.* and .*nnotations_old/'):
        DatasetReader(tmp_path).get_classes()


def test_coco_file_name_with_two_image_ids_raises(tmp_path):
    LAYOUTS['plain'](tmp_path, dict(train=make_images(2)))
    replace_text(tmp_path / 'annotations/train.json', '0001.jpg', '0000.jpg')
    with pytest.raises(InputError, match='annotated as image 0 and 1'):
        DatasetReader(tmp_path).get_classes()


def test_annotation_files_are_used_or_reported(tmp_path):
    LAYOUTS['plain'](tmp_path, EXAMPLE_DATASET)
    (tmp_path / 'annotations/val.json').rename(tmp_path / 'annotations/labels_val.json')
    write_file(tmp_path / 'annotations/batch2.json', json.dumps(make_coco_dict(make_images(1))))
    write_images(tmp_path / 'train', make_images(1))
    assert load_samples(tmp_path, 'val') == EXAMPLE_DATASET['val']
    output = invoke_cli('check', tmp_path).stdout
    assert 'batch2.json' in output
    assert '0000.jpg' in output


def test_voc_train_is_trainval_minus_val_and_only_test_images_may_lack_xml(tmp_path):
    LAYOUTS['voc'](tmp_path, EXAMPLE_DATASET)
    list_directory = tmp_path / 'VOC/ImageSets/Main'
    write_file(list_directory / 'trainval.txt', (list_directory / 'train.txt').read_text() + '\nc')
    (list_directory / 'train.txt').unlink()
    write_file(list_directory / 'test.txt', 'present\nabsent')
    write_images(tmp_path / 'VOC/JPEGImages', {'present.jpg': ONE_BOX_IMAGE})
    assert_loads_example(tmp_path)
    assert list_image_names(DatasetReader(tmp_path).read_full_split('test')) == ['present.jpg']
    assert invoke_cli('check', tmp_path).exit_code == 0

    write_file(list_directory / 'val.txt', 'c\npresent')
    with pytest.raises(InputError, match="'present', without an XML file"):
        load_samples(tmp_path, 'val')


def test_voc_object_gives_each_bndbox_but_not_its_parts(tmp_path):
    LAYOUTS['voc_directories'](tmp_path, dict(val={'c.jpg': ((200, 50), [('no', 120, 30, 80, 10)])}))
    bndbox = '<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>{}</ymax></bndbox>'
    elements = f'{bndbox.format(8)}{bndbox.format(9)}<part><name>hand</name>{bndbox.format(5)}</part>'
    replace_text(tmp_path / 'val/c.xml', '</object>', f'{elements}</object>')
    assert load_boxes(tmp_path, 'val', 'c.jpg') == [('no', 80, 10, 120, 30), ('no', 1, 2, 9, 8), ('no', 1, 2, 9, 9)]


def test_coco_box_with_negative_size_has_its_corners_swapped(tmp_path):
    LAYOUTS['plain'](tmp_path, dict(val={'c.jpg': ((200, 50), [('no', 120, 30, 80, 10)])}))
    assert load_boxes(tmp_path, 'val', 'c.jpg') == [('no', 80, 10, 120, 30)]


def test_coco_xyxy_box_raises_and_rotated_box_is_enclosed(tmp_path):
    LAYOUTS['plain'](tmp_path, dict(val={'c.jpg': ((100, 80), [('no', 70, 50, 160, 120)])}))
    with pytest.raises(InputError, match='looks like x1, y1, x2, y2'):
        load_samples(tmp_path, 'val')
    rotated_box = '[30, 30, 40, 10], "attributes": {"rotation": 90}'
    replace_text(tmp_path / 'annotations/val.json', '[70, 50, 90, 70]', rotated_box)
    assert load_boxes(tmp_path, 'val', 'c.jpg') == [('no', 45, 15, 55, 55)]


def test_coco_2017_files_take_precedence_over_2014_and_lvis(tmp_path):
    LAYOUTS['coco'](tmp_path, EXAMPLE_DATASET)
    for name in ('instances_train2014', 'instances_val2014', 'lvis_v1_train', 'lvis_v1_val', 'image_info_test2017'):
        write_file(tmp_path / f'annotations/{name}.json', json.dumps(make_coco_dict(make_images(1))))
    assert_loads_example(tmp_path)


@pytest.mark.parametrize('encoding', ['utf-16', 'utf-16-le', 'utf-16-be'])
@pytest.mark.parametrize('layout, file_name', [('yolo', 'labels/val/c.txt'), ('voc', 'VOC/ImageSets/Main/val.txt')])
def test_utf_16_text_file_raises(layout, file_name, encoding, tmp_path):
    LAYOUTS[layout](tmp_path, EXAMPLE_DATASET)
    write_file(tmp_path / file_name, (tmp_path / file_name).read_text().encode(encoding))
    with pytest.raises(InputError, match=f'{file_name} is in UTF-16'):
        load_samples(tmp_path, 'val')


def remove_split_keys(root):
    write_file(root / 'data.yaml', YAML_NAMES)


def move_to_subdirectory(root):
    entries = list(root.iterdir())
    (root / 'export').mkdir()
    for entry in entries:
        entry.rename(root / 'export' / entry.name)


def capitalize_directories(root):
    for name in ('images', 'labels'):
        (root / name).rename(root / name.title())


def use_image_lists(root):
    for split, prefix in dict(train='./', val='D:\\old\\').items():
        write_file(
            root / f'{split}.txt', '\n'.join(f'{prefix}images/{split}/{name}' for name in EXAMPLE_DATASET[split])
        )
    write_file(root / 'data.yaml', f'train: train.txt\nval: val.txt\n{YAML_NAMES}')


def repeat_row(root):
    path = root / 'labels/val/c.txt'
    write_file(path, path.read_text() + path.read_text().removeprefix('\ufeff'))


def add_model_yaml(root):
    write_file(root / 'a_model.yaml', 'nc: 80\nbackbone: []')


@pytest.mark.parametrize(
    'modify_dataset',
    [remove_split_keys, move_to_subdirectory, capitalize_directories, use_image_lists, repeat_row, add_model_yaml],
)
def test_yolo_variant_loads_same_samples(modify_dataset, tmp_path):
    LAYOUTS['yolo'](tmp_path, EXAMPLE_DATASET)
    modify_dataset(tmp_path)
    assert_loads_example(tmp_path)


def test_yolo_nc_generates_class_names_or_must_match_them(tmp_path):
    LAYOUTS['yolo'](tmp_path, EXAMPLE_DATASET)
    write_file(tmp_path / 'data.yaml', 'train: images/train\nval: images/val\nnc: 3\n')
    assert DatasetReader(tmp_path).get_classes() == ['class_0', 'class_1', 'class_2']
    replace_text(tmp_path / 'data.yaml', 'nc: 3', f'nc: 4\n{YAML_NAMES}')
    with pytest.raises(InputError, match='nc is 4, but there are 3 names'):
        DatasetReader(tmp_path)
    (tmp_path / 'data.yaml').unlink()
    with pytest.raises(InputError, match=r'4 images, 3 \.txt files\. These are YOLO labels.*Add .*classes\.txt'):
        DatasetReader(tmp_path)


def test_merged_yolo_datasets_require_same_class_indices(tmp_path):
    for start, name in enumerate('ab'):
        LAYOUTS['yolo'](tmp_path / name, dict(train=make_images(1, start)))
    write_file(tmp_path / 'data.yaml', f'train: [a/images/train, b/images/train]\n{YAML_NAMES}')
    assert len(DatasetReader(tmp_path).read_full_split('train').paths) == 2
    replace_text(tmp_path / 'b/data.yaml', '1: no', '1: dog')
    with pytest.raises(InputError, match=r"Class 1 is 'no' .* but 'dog'"):
        DatasetReader(tmp_path)


STRAY_FILES = {
    'predictions.json': '[{"file_name": "a.jpg", "label": "no", "score": 0.5, "bbox": [1, 1, 5, 5]}]',
    'val/predictions.json': '[]',
    'train_stats.json': '{"images": 205}',
    'people.yaml': 'names: [ann, bob]',
    'notes.yml': 'a: [b',
    'train/layout.xml': '<svg/>',
}


@pytest.mark.parametrize('file_name', STRAY_FILES)
@pytest.mark.parametrize('layout', ['plain', 'voc', 'voc_directories', 'yolo'])
def test_stray_file_is_reported_and_ignored(layout, file_name, tmp_path):
    LAYOUTS[layout](tmp_path, EXAMPLE_DATASET)
    write_file(tmp_path / file_name, STRAY_FILES[file_name])
    assert_loads_example(tmp_path)
    assert os.path.basename(file_name) in read_warnings(tmp_path)


def test_empty_voc_train_list_raises(tmp_path):
    LAYOUTS['voc'](tmp_path, EXAMPLE_DATASET)
    write_file(tmp_path / 'VOC/ImageSets/Main/train.txt', '')
    with pytest.raises(InputError, match=r'train\.txt lists no images'):
        DatasetReader(tmp_path)
