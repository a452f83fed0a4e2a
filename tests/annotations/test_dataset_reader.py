"""Reading datasets in every layout, and the errors for invalid ones."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.annotations.formats import coco
from cornernet_mmdet.annotations.statistics import summarize_dataset
from cornernet_mmdet.image_io.decoding import read_image
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import CLASS_NAMES, EXAMPLE_DATASET, LAYOUTS, make_coco_dict, write_file, write_images
from ..processes import REAL_DATA_ROOT, needs_real_data
from .dataset_views import load_boxes, load_samples


@pytest.mark.parametrize('layout', LAYOUTS)
def test_every_layout_loads_same_samples(layout, tmp_path):
    root = tmp_path / 'données val'
    LAYOUTS[layout](root, EXAMPLE_DATASET)
    assert DatasetReader(root).get_classes() == sorted(CLASS_NAMES)
    for split, expected in EXAMPLE_DATASET.items():
        assert list(load_samples(root, split).items()) == list(expected.items())


# name -> the list of a COCO file to edit, and a function from each of its records to the edited record
COCO_RECORD_EDITS = dict(
    no_area=('annotations', lambda record: {key: value for key, value in record.items() if key != 'area'}),
    zero_area=('annotations', lambda record: dict(record, area=0)),
    string_ids=(
        'annotations',
        lambda record: dict(record, image_id=str(record['image_id']), category_id=float(record['category_id'])),
    ),
    string_numbers=('annotations', lambda record: dict(record, bbox=list(map(str, record['bbox'])), iscrowd='0')),
    repeated_id=('annotations', lambda record: dict(record, id=1)),
    no_sizes=('images', lambda record: dict(record, width=None, height=0)),
    windows_paths=('images', lambda record: dict(record, file_name='x\\val\\' + record['file_name'].upper())),
)
COCO_VARIANTS = ['byte_order_mark', 'categories_reversed', *COCO_RECORD_EDITS]


def write_coco_variant(path, content, variant):
    prefix = ''
    if variant == 'byte_order_mark':
        prefix = '\ufeff'
    elif variant == 'categories_reversed':
        content['categories'].reverse()
    else:
        key, edit_record = COCO_RECORD_EDITS[variant]
        content[key] = [edit_record(record) for record in content[key]]
    write_file(path, prefix + json.dumps(content))


@pytest.mark.parametrize('variant', COCO_VARIANTS)
def test_coco_variant_loads_same_samples(variant, tmp_path):
    LAYOUTS['plain'](tmp_path, EXAMPLE_DATASET)
    write_coco_variant(tmp_path / 'annotations/train.json', make_coco_dict(EXAMPLE_DATASET['train']), variant)
    assert load_samples(tmp_path, 'train') == EXAMPLE_DATASET['train']
    assert load_samples(tmp_path, 'train', CLASS_NAMES[::-1]) == EXAMPLE_DATASET['train']


@needs_real_data
@pytest.mark.parametrize('variant', COCO_VARIANTS)
def test_coco_variant_of_bccd_keeps_all_boxes(variant, tmp_path):
    (tmp_path / 'val').symlink_to(REAL_DATA_ROOT / 'bccd/val')
    content = json.loads((REAL_DATA_ROOT / 'bccd/annotations/val.json').read_text())
    write_coco_variant(tmp_path / 'annotations/val.json', content, variant)
    assert summarize_dataset(DatasetReader(tmp_path))['val']['classes'] == dict(RBC=967, WBC=87, Platelets=83)


@needs_real_data
@pytest.mark.parametrize(
    'name, image_count, box_count',
    [
        ('cvat', 100, 273),
        ('voc2coco_big_ids', 100, 273),
        ('zero_based_ids', 10, 12),
        ('roboflow', 2, 10),
        ('datumaro_instances', 1, 2),
        ('datumaro_image_info', 1, 0),
    ],
)
def test_real_coco_export_keeps_all_images_and_boxes(name, image_count, box_count, tmp_path):
    path = REAL_DATA_ROOT / 'coco-exports' / f'{name}.json'
    table = coco.read_coco_file(path, [tmp_path]).drop_invalid_boxes()
    assert (len(table.paths), len(table.boxes)) == (image_count, box_count)
    content = json.loads(path.read_text())
    name_by_id = {category['id']: category['name'] for category in content['categories']}
    expected_names = [name_by_id[annotation['category_id']] for annotation in content['annotations']]
    assert sorted(table.classes[label] for label in table.labels) == sorted(expected_names)


def test_class_names_match_case_insensitively_and_typo_raises(tmp_path):
    LAYOUTS['plain'](tmp_path, EXAMPLE_DATASET)
    assert load_boxes(tmp_path, 'val', 'c.jpg', ['NO']) == [('NO', 1, 2, 33, 44)]
    assert load_boxes(tmp_path, 'train', 'b ü.PNG', ['no']) == []
    with pytest.raises(InputError, match=r"'zèbre'.* no 'zebra'"):
        load_samples(tmp_path, 'train', ['zebra', 'no'])


def test_class_name_whitespace_and_accents_are_normalized(tmp_path):
    LAYOUTS['yolo'](tmp_path, EXAMPLE_DATASET)
    original_text = (tmp_path / 'data.yaml').read_text()
    write_file(tmp_path / 'data.yaml', original_text.replace('è', 'e\u0300').replace(' & ', '\xa0&  '))
    assert DatasetReader(tmp_path).get_classes() == sorted(CLASS_NAMES)
    write_file(tmp_path / 'data.yaml', original_text.replace('zèbre', ''))
    with pytest.raises(InputError, match='names must be'):
        DatasetReader(tmp_path)


def test_invalid_boxes_are_skipped_with_reason(tmp_path):
    boxes = [('no', -8, 2, 9, 99), ('no', 5, 5, 5, 9), ('no', 60, 0, 70, 9), ('no', 0, 0, float('nan'), 9)]
    LAYOUTS['plain'](tmp_path, EXAMPLE_DATASET | dict(val={'c.jpg': ((50, 50), boxes)}))
    assert load_boxes(tmp_path, 'val', 'c.jpg') == [('no', 0, 2, 9, 50)]
    skipped = summarize_dataset(DatasetReader(tmp_path))['val']['skipped']
    assert [message.rpartition('c.jpg: ')[2] for message in skipped] == [
        'a coordinate is not a finite number',
        'the box is under a pixel wide or high',
        'the box lies outside the image',
    ]


def test_every_format_holds_out_same_images(tmp_path):
    images = {f'{index}.jpg': ((32, 32), [('no', 1, 1, 9, 9)]) for index in range(20)}
    val_names_by_layout = {}
    for layout in ('plain', 'voc_directories', 'yolo'):
        LAYOUTS[layout](tmp_path / layout, dict(train=images))
        val_names_by_layout[layout] = load_samples(tmp_path / layout, 'val').keys()
        assert len(val_names_by_layout[layout]) == 3
        assert load_samples(tmp_path / layout, 'train').keys() == images.keys() - val_names_by_layout['plain']


@pytest.mark.parametrize('orientation', [5, 6, 7, 8])
@pytest.mark.parametrize('is_annotated_upright', [True, False])
def test_boxes_align_with_exif_rotated_image(orientation, is_annotated_upright, tmp_path):
    stored = Image.new('L', (60, 40))
    stored.paste(255, (8, 4, 24, 16))
    exif = Image.Exif()
    exif[0x112] = orientation
    stored.save(tmp_path / 'a.png', exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / 'a.png'))
    displayed = upright if is_annotated_upright else stored
    content = make_coco_dict({'a.png': (displayed.size, [('no', *displayed.getbbox())])})
    write_file(tmp_path / 'val.json', json.dumps(content))
    assert load_samples(tmp_path, 'val')['a.png'] == ((40, 60), [('no', *upright.getbbox())])
    assert Image.fromarray(read_image(str(tmp_path / 'a.png'))).getbbox() == upright.getbbox()


def delete_file(path):
    path.unlink()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-20])


def shrink_image(path):
    write_images(path.parent, {path.name: ((32, 24), [])})


def rename_class(path):
    write_file(path, path.read_text().replace('>no<', '>ox<'))


@pytest.mark.parametrize(
    'layout, file_name, change, message',
    [
        ('plain', 'train/a.jpg', delete_file, r'a\.jpg: the image is missing'),
        ('yolo', 'images/train/a.jpg', delete_file, r'a\.txt: the image is missing'),
        ('plain', 'train/a.jpg', truncate_file, r'a\.jpg: the image cannot be read'),
        ('plain', 'train/a.jpg', shrink_image, 'is 32x24, but .* 64x48'),
        ('plain', 'annotations/train.json', truncate_file, r'train\.json is not valid JSON'),
        ('plain', 'annotations/train.json', json.dumps(make_coco_dict({})), 'no usable boxes'),
        ('plain', 'train2.json', '{"annotations": []}', 'could be the train split'),
        ('voc', 'VOC/Annotations/a.xml', truncate_file, r'a\.xml: .*line 1'),
        ('voc', 'VOC/Annotations/c.xml', rename_class, "'ox'"),
        ('yolo', 'labels/train/a.txt', '\n7 .5 .5 .1 .1', r'a\.txt, line 2: class 7'),
        ('yolo', 'labels/train/a.txt', '0 5 5 20 20', 'not pixels'),
        pytest.param('yolo', 'labels/train/a.txt', '0 .5 .5 .1 .1\n' * 5000, 'the limit is 4096', id='too_many_boxes'),
    ],
)
def test_error_names_file_and_cause(layout, file_name, change, message, tmp_path):
    """``change`` is a function that modifies the file, or the file's new text."""
    LAYOUTS[layout](tmp_path, EXAMPLE_DATASET)
    if callable(change):
        change(tmp_path / file_name)
    else:
        write_file(tmp_path / file_name, change)
    with pytest.raises(InputError, match=message):
        DatasetReader(tmp_path, decode=True).get_classes()


def test_oversized_annotation_file_is_rejected_before_parsing(tmp_path):
    LAYOUTS['plain'](tmp_path, EXAMPLE_DATASET)
    with (tmp_path / 'annotations/train.json').open('ab') as file:
        file.truncate(coco.MAX_COCO_FILE_BYTES + 1)  # a sparse file
    with pytest.raises(InputError, match='2048 MiB'):
        DatasetReader(tmp_path).get_classes()


@pytest.mark.parametrize(
    'layout, file_name',
    [
        ('plain', 'annotations/train.json'),
        ('voc', 'VOC/Annotations/a.xml'),
        ('yolo', 'labels/train/a.txt'),
        ('yolo', 'data.yaml'),
    ],
)
def test_corrupt_annotations_give_input_error_or_valid_boxes(layout, file_name, tmp_path):
    LAYOUTS[layout](tmp_path, EXAMPLE_DATASET)
    path = tmp_path / file_name
    original = path.read_bytes()

    @given(
        offset=st.integers(0, len(original)),
        removed_count=st.integers(0, 6),
        inserted=st.sampled_from([b'', b'9e999', b'-', b'null', b'"', b'[', b'\xff', b'\0']),
    )
    def check_corruption(offset, removed_count, inserted):
        path.write_bytes(original[:offset] + inserted + original[offset + removed_count :])
        try:
            table = DatasetReader(tmp_path).read_full_split('train')
            table.raise_errors()
        except InputError as error:
            assert str(tmp_path) in str(error)
        else:
            assert (table.boxes >= 0).all()
            assert (table.boxes[:, 2:] <= table.sizes[table.image_indices]).all()
            assert (table.boxes[:, 2:] > table.boxes[:, :2]).all()

    check_corruption()
