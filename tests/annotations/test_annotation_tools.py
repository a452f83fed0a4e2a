"""Exports of annotation tools: non-box shapes, unfinished annotation, unrecognized layouts and joined datasets."""

import json
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from shapely import Point, affinity, box

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.annotations.formats import bounding_boxes
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import EXAMPLE_DATASET, LAYOUTS, make_label_studio_region, write_file, write_images
from ..processes import REAL_DATA_ROOT, needs_real_data
from .dataset_views import list_image_names, load_samples, read_warnings
from .photo_datasets import make_photo, save_image
from .text_datasets import read_boxes

# One box in a 200x100 image, as corners and as a YOLO row.
BOX = (40, 20, 80, 60)
YOLO_ROW = '0 .3 .4 .2 .4'
CSV_HEADER = 'file,class,x1,y1,x2,y2\n'


def write_dataset(root, files, image_names=('a.jpg',)):
    """Write 200x100 images, and ``files``, whose values are text, bytes, or content to serialize as JSON."""
    write_images(root, {name: ((200, 100), []) for name in image_names})
    for name, content in files.items():
        write_file(root / name, content if isinstance(content, str | bytes) else json.dumps(content))
    return root


def count_train_images(root, unlabelled=None):
    return len(DatasetReader(root, unlabelled=unlabelled).read_full_split('train').paths)


def make_cvat_files(shapes):
    image = f'<image name="a.jpg" width="200" height="100">{shapes}</image>'
    return {'annotations.xml': f'<annotations>{image}</annotations>'}


def make_labelme_files(*shapes, group_id=None):
    records = [
        dict(label='x', shape_type=shape_type, points=points, group_id=group_id) for shape_type, points in shapes
    ]
    return {'a.json': dict(shapes=records, imagePath='before_renaming.jpg', imageData=None)}


def make_label_studio_task(*values, image='a.jpg', key='annotations', **fields):
    results = [dict(id='r', original_width=200, original_height=100, from_name='tag', value=value) for value in values]
    return {'data': dict(photo=f'/data/local-files/?d={image}'), key: [dict(fields, result=results)]}


def make_label_studio_files(*values):
    return {'tasks.json': [make_label_studio_task(*values)]}


def make_voc_files(shape):
    return {'a.xml': f'<annotation><object><name>x</name>{shape}</object></annotation>'}


def make_coco_files(**fields):
    content = dict(
        images=[dict(id=1, file_name='a.jpg')],
        categories=[dict(id=1, name='x')],
        annotations=[dict(fields, image_id=1, category_id=1)],
    )
    return {'result.json': content}


@needs_real_data
def test_real_exports_in_five_formats_load_same_samples(tmp_path):
    exports_directory = REAL_DATA_ROOT / 'label-exports'
    records = json.loads((exports_directory / 'coco/instances_default.json').read_text())['images']
    for seed, record in enumerate(records):  # identical images would all be compared as possible duplicates
        image = make_photo(seed, (8, 6)).resize((record['width'], record['height']), Image.Resampling.NEAREST)
        save_image(image, tmp_path / 'images' / record['file_name'])
    image_directories = dict(coco='images', cvat='images', darknet='obj_train_data', labelme='.', voc='.')
    samples_by_format = {}
    for format_name, image_directory in image_directories.items():
        root = shutil.copytree(exports_directory / format_name, tmp_path / format_name)
        shutil.copytree(tmp_path / 'images', root / image_directory, dirs_exist_ok=True)
        reader = DatasetReader(root)
        classes = reader.get_classes()
        samples_by_format[format_name] = {
            (split, name): (size, sorted(boxes))
            for split in ('train', 'val')
            for name, (size, boxes) in load_samples(root, split, classes).items()
        }
        assert samples_by_format[format_name] == samples_by_format['coco']
        assert 'Not used' not in '\n'.join(reader.collect_warnings())
    assert sum(len(boxes) for _, boxes in samples_by_format['coco'].values()) == 273


@given(
    x=st.floats(-99, 99),
    y=st.floats(-99, 99),
    width=st.floats(1, 99),
    height=st.floats(1, 99),
    angle=st.floats(-360, 360),
)
def test_enclosing_boxes_match_shapely_bounds(x, y, width, height, angle):
    rectangle = box(x, y, x + width, y + height)
    ellipse = affinity.scale(Point(x, y).buffer(1, 256), width, height)
    for actual, shape, origin in [
        (bounding_boxes.enclose_rotated_box(rectangle.bounds, angle), rectangle, 'center'),
        (bounding_boxes.enclose_corner_rotated_box(x, y, width, height, angle), rectangle, (x, y)),
        (bounding_boxes.enclose_ellipse(x, y, width, height, angle), ellipse, 'center'),
    ]:
        assert actual == pytest.approx(affinity.rotate(shape, angle, origin).bounds, abs=0.01)


LABEL_STUDIO_RECTANGLE = dict(x=20, y=20, width=20, height=40)
FILES_BY_SHAPE = dict(
    cvat_rotated=make_cvat_files('<box label="x" xtl="40" ytl="30" xbr="80" ybr="50" rotation="90"/>'),
    cvat_ellipse=make_cvat_files('<tag label="y"/><ellipse label="x" cx="60" cy="40" rx="20" ry="20" rotation="30"/>'),
    cvat_mask=make_cvat_files('<mask label="x" rle="0, 5" left="40" top="20" width="40" height="40"/>'),
    cvat_group=make_cvat_files(
        '<polygon label="x" group_id="1" points="40,20;50,30"/><polygon label="x" group_id="1" points="70,50;80,60"/>'
    ),
    labelme_circle=make_labelme_files(('circle', [[60, 40], [72, 56]])),
    labelme_group=make_labelme_files(
        ('polygon', [[40, 20], [45, 30], [41, 22]]), ('mask', [[70, 50], [79, 59]]), group_id=0
    ),
    labelme_rotated=make_labelme_files(('oriented_rectangle', [[60, 20], [80, 40], [60, 60], [40, 40]])),
    label_studio_rotated=make_label_studio_files(
        dict(x=40, y=20, width=20, height=40, rotation=90, rectanglelabels=['x'])
    ),
    label_studio_ellipse=make_label_studio_files(
        dict(x=30, y=40, radiusX=10, radiusY=20, rotation=45, ellipselabels=['x'])
    ),
    label_studio_polygon=make_label_studio_files(dict(points=[[20, 20], [40, 30], [30, 60]], polygonlabels=['x'])),
    label_studio_two_tags=make_label_studio_files(LABEL_STUDIO_RECTANGLE, dict(LABEL_STUDIO_RECTANGLE, labels=['x'])),
    voc_rotated=make_voc_files(
        f'<robndbox><cx>60</cx><cy>40</cy><w>40</w><h>20</h><angle>{math.pi / 2}</angle></robndbox>'
    ),
    coco_polygon=make_coco_files(bbox=[], segmentation=[[40, 20, 50, 30, 45, 25], [70, 50, 80, 60, 75, 51]]),
    darknet_rotated={'obj.names': 'x', 'a.txt': '0 .3 .2 .4 .4 .3 .6 .2 .4'},
    csv_center={'l.csv': 'image_name,label,x_center,y_center,w,h\na.jpg,x,.3,.4,.2,.4'},
    csv_corners_and_box_size={'l.csv': 'file,class,x1,y1,x2,y2,width,height\na.jpg,x,40,20,80,60,40,40'},
    csv_box_and_image_size={
        'l.tsv': 'file\tclass\tbbox_x\tbbox_y\tbbox_width\tbbox_height\twidth\na.jpg\tx\t40\t20\t40\t40\t200'
    },
)


@pytest.mark.parametrize('shape', FILES_BY_SHAPE)
def test_shape_is_converted_to_enclosing_box(shape, tmp_path):
    expected = (50, 20, 70, 60) if shape in ('cvat_rotated', 'voc_rotated') else BOX
    assert read_boxes(write_dataset(tmp_path, FILES_BY_SHAPE[shape])) == [('x', *expected)]


@pytest.mark.parametrize(
    'files',
    [
        make_cvat_files('<polyline label="x" points="1,1;9,9"/>'),
        make_labelme_files(('point', [[5, 5]])),
        make_label_studio_files(dict(x=5, y=5, width=1, keypointlabels=['x'])),
    ],
)
def test_points_and_lines_are_reported_as_skipped(files, tmp_path):
    (message,) = DatasetReader(write_dataset(tmp_path, files)).read_full_split('train').skipped
    assert 'a.jpg' in message
    assert 'gives no box' in message


def test_cvat_track_annotates_only_frames_where_it_is_visible(tmp_path):
    shapes = ''.join(
        f'<box frame="{frame}" outside="{int(frame == 2)}" xtl="{frame}" ytl="0" xbr="9" ybr="9"/>'
        for frame in range(3)
    )
    files = {'annotations.xml': f'<annotations><track label="x">{shapes}</track></annotations>'}
    write_dataset(tmp_path, files, [f'images/frame_{frame:06}.PNG' for frame in range(3)])
    assert read_boxes(tmp_path) == [('x', 0, 0, 9, 9), ('x', 1, 0, 9, 9)]


def test_label_studio_latest_annotation_replaces_predictions_and_unannotated_tasks_are_excluded(tmp_path):
    def make_value(class_name):
        return make_label_studio_region((200, 100), class_name, *BOX)['value']

    image_names = ('a.jpg', 'b.jpg', 'c.jpg')
    tasks = [make_label_studio_task(make_value('predicted'), image=name, key='predictions') for name in image_names]
    write_dataset(tmp_path, {'tasks.json': tasks}, image_names)
    assert len(read_boxes(tmp_path)) == 3
    assert 'predictions are used as annotations' in read_warnings(tmp_path)

    annotated_task = make_label_studio_task(make_value('late'), updated_at='2026-05-02')
    annotated_task['annotations'] += make_label_studio_task(make_value('early'), updated_at='2026-05-01')['annotations']
    canceled_task = make_label_studio_task(image='b.jpg', was_cancelled=True)
    write_file(tmp_path / 'project-1.json', json.dumps([annotated_task, canceled_task]))
    assert read_boxes(tmp_path) == [('late', *BOX)]
    assert count_train_images(tmp_path) == 1
    assert '2 tasks are not annotated, and are left out' in read_warnings(tmp_path)
    assert count_train_images(tmp_path, unlabelled='background') == 3


def test_label_studio_uploads_with_same_name_raise(tmp_path):
    tasks = [make_label_studio_task() | dict(data=dict(image=f'/data/upload/1/{digit * 8}-a.jpg')) for digit in 'ab']
    with pytest.raises(InputError, match='annotated twice'):
        read_boxes(write_dataset(tmp_path, {'tasks.json': tasks}))


def test_label_studio_yolo_class_ids_may_have_gaps(tmp_path):
    files = {
        'classes.txt': 'x\ny\n',
        'notes.json': dict(categories=[dict(id=1, name='x'), dict(id=5, name='y')]),
        'labels/a.txt': '1 .3 .4 .2 .4',
    }
    assert read_boxes(write_dataset(tmp_path, files, ['images/a.jpg'])) == [('x', *BOX)]


def test_labelimg_labels_are_found_in_any_directory(tmp_path):
    files = {'saved/classes.txt': 'x', 'saved/a.txt': YOLO_ROW}
    assert read_boxes(write_dataset(tmp_path, files, ['photos/a.jpg'])) == [('x', *BOX)]


@pytest.mark.parametrize(
    'files', [make_labelme_files(('polygon', [[1, 1], [9, 9]])), {'l.csv': 'file,x1,y1,x2,y2\na.jpg,1,1,9,9'}]
)
def test_unannotated_images_are_background_only_on_request(files, tmp_path):
    write_dataset(tmp_path, files, ['a.jpg', 'b.jpg'])
    assert [count_train_images(tmp_path, unlabelled) for unlabelled in (None, 'skip', 'background')] == [1, 1, 2]
    assert 'b.jpg' in read_warnings(tmp_path)


def test_background_images_exclude_images_of_other_splits(tmp_path):
    files = {f'{split}.csv': f'{CSV_HEADER}{split}.jpg,x,1,2,8,9' for split in ('train', 'val')}
    write_dataset(tmp_path, files, ['train.png', 'val.png', 'empty.jpg'])
    table = DatasetReader(tmp_path, unlabelled='background').read_full_split('val')
    assert sorted(list_image_names(table)) == ['empty.jpg', 'val.png']


@pytest.mark.parametrize(
    'files, message',
    [
        ({}, 'It contains 1 image. Annotate the images'),
        ({'labels.zip': 'PK'}, 'Extract labels.zip'),
        ({'a.txt': YOLO_ROW}, r'Add .*classes.txt, with the name of class 0'),
        ({'a.txt': 'Car 0 0 -1 5 5 9 9'}, "a.txt begins 'Car 0 0 .*CSV file with the header"),
        ({'via.json': {'a.jpg123': {'regions': []}}}, 'via.json begins .*regions.*not COCO'),
        ({'l.csv': 'a.jpg,1,2,3,4,cat'}, "l.csv begins 'a.jpg,1.*must name the columns"),
        ({'l.xlsx': 'PK'}, 'Save l.xlsx as a CSV'),
        ({'a.txt': YOLO_ROW, 'classes.txt': 'x\n\ny'}, 'line 2, is empty'),
        ({'a.txt': '3 .3 .4 .2 .4', 'classes.txt': 'x'}, 'class 3 is not in .*classes.txt'),
        ({'a.txt': YOLO_ROW, 'classes.txt': 'x', 'obj.names': 'y'}, 'could be defined by any of'),
        ({'a.txt': YOLO_ROW, 'classes.txt': 'x\ny', 'data.yaml': 'names: [y, x]'}, "'x' is class 0 in .* but 1 in"),
        ({'l.csv': CSV_HEADER + 'a.jpg,x,1,2,"1,234",9'}, "line 2: '1,234' may have a thousands"),
        ({'l.csv': CSV_HEADER + 'a.jpg,x,1,5,2,5,30,40'}, 'line 2: the row has 8 cells'),
        ({'l.csv': CSV_HEADER + 'a.jpg,x,1,2,,9'}, 'line 2: a coordinate is missing'),
        ({'l.csv': 'file,x1,y1,x2,y2,species\na.jpg,1,2,8,9,cod'}, "no column .class.*'species'"),
        ({'l.csv': CSV_HEADER + 'a.jpg,x,90,50,20,20\n' * 2}, 'name them w and h'),
        ({'l.csv': 'split,' + CSV_HEADER + 'dev,a.jpg,x,1,2,8,9'}, "the split 'dev' is not"),
        ({'l.csv': CSV_HEADER + 'a.jpg,,1,2,8,9'}, 'line 2: a class has no name'),
        ({'l.csv': (CSV_HEADER + 'a.jpg,x,1,2,8,9').encode('utf-16')}, 'UTF-16'),
        ({'l.csv': 'file,x,y,w,h\na.jpg,.3,.4,.2,.4'}, 'center or the corner'),
        ({'l.csv': 'file,width,height,x1,y1,x2,y2\na.jpg,400,200,1,2,8,9'}, 'annotated at 400x200'),
        ({'annotations.xml': '<annotations><image name="a.jpg"><box label="x"/>'}, 'annotations.xml: no element'),
        (make_cvat_files('<box label="x" xtl="1"/>'), "image 'a.jpg': 'ytl' is missing"),
        (make_labelme_files(('polygon', [])), 'a.json: a shape has no points'),
        (make_labelme_files() | {'b.json': ''}, 'b.json is not valid JSON: Expecting value'),
        ({'tasks.json': [dict(data=dict(text='hello'))]}, 'task 1: "data" contains no image'),
    ],
)
def test_unreadable_dataset_error_gives_cause_and_hint(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_boxes(write_dataset(tmp_path, files))


@pytest.mark.parametrize('subdirectory', ['images', 'labels'])
def test_dataset_subdirectory_error_suggests_parent(subdirectory, tmp_path):
    LAYOUTS['yolo'](tmp_path, EXAMPLE_DATASET)
    with pytest.raises(InputError, match='Give its parent directory'):
        DatasetReader(tmp_path / subdirectory)


def test_class_case_variant_warning_lists_images_of_rarer_name(tmp_path):
    rows = 'a.jpg,cat,1,2,8,9\n' * 2 + 'b.jpg,Cat,1,2,8,9'
    write_dataset(tmp_path, {'l.csv': CSV_HEADER + rows}, ['a.jpg', 'b.jpg'])
    (warning,) = DatasetReader(tmp_path).collect_warnings()
    assert warning.startswith("'Cat' and 'cat' are two classes")
    assert 'b.jpg' in warning
    assert 'a.jpg' not in warning


def test_datasets_of_different_formats_are_joined(scenes, tmp_path):
    roots = [tmp_path / 'first', tmp_path / 'second']
    shared_image = (scenes / 'train/00001.jpg').read_bytes()
    LAYOUTS['cvat_xml'](roots[0], EXAMPLE_DATASET)
    write_file(roots[0] / 'more.xml', '<annotations><image name="p.jpg"></image></annotations>')
    write_file(roots[0] / 'p.jpg', shared_image)
    yolo_files = {
        'data.yaml': 'train: images\nval: images\nnames: [ZÈBRE]',
        'images/copy.jpg': shared_image,
        'labels/copy.txt': YOLO_ROW,
        'labels/new.txt': YOLO_ROW,
    }
    write_dataset(roots[1], yolo_files, ['images/new.jpg'])

    added_samples = {'p.jpg': ((320, 240), []), 'new.jpg': ((200, 100), [('zèbre', *BOX)])}
    assert load_samples(roots, 'train') == EXAMPLE_DATASET['train'] | added_samples
    assert load_samples(roots, 'val') == EXAMPLE_DATASET['val']
    warnings = DatasetReader(roots).collect_warnings()
    (duplicate_warning,) = [warning for warning in warnings if 'copy' in warning or 'Not used' in warning]
    assert 'in an earlier dataset, whose annotations are used' in duplicate_warning


def test_coco_xyxy_boxes_raise_in_joined_dataset(tmp_path):
    roots = [tmp_path / 'first', tmp_path / 'second']
    LAYOUTS['cvat_xml'](roots[0], EXAMPLE_DATASET)
    write_dataset(roots[1], make_coco_files(bbox=[100, 50, 190, 95]))
    with pytest.raises(InputError, match='each bbox looks like x1, y1, x2, y2'):
        read_boxes(roots)
