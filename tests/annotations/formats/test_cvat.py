"""Reading of CVAT's XML and COCO exports, and the conventions of COCO and LabelMe for the same shapes."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.annotations.formats.coco.segmentation import enclose_segmentation
from cornernet_mmdet.utils.errors import InputError

from ..text_datasets import BOX
from ..tool_exports import (
    EXPORTS,
    make_coco,
    make_cvat,
    make_cvat_image,
    make_cvat_track,
    make_labelme,
    read_boxes_by_image,
    write_export,
)

FRAME = 'images/frame_000000.PNG'
EXPORTED_OBJECTS = dict(
    box=(10, 10, 50, 30),
    rotated_box=(70, 10, 90, 50),
    ellipse=(30, 130, 90, 170),
    rotated_ellipse=(180, 70, 220, 230),
    mask=(300, 10, 330, 30),
    parts=(300, 100, 360, 150),
    box_parts=(300, 200, 350, 240),
    box_and_polygon=(10, 200, 60, 250),
)


@pytest.mark.parametrize('name', ['cvat_shapes_images.xml', 'cvat_shapes_video.xml', 'cvat_shapes_coco.json'])
def test_all_export_formats_yield_same_objects(name, tmp_path):
    table = DatasetReader(write_export(tmp_path, {name: EXPORTS / name}, [FRAME], (400, 300))).read_full_split('train')
    table.raise_errors()
    assert table.count_objects_by_class() == dict.fromkeys(EXPORTED_OBJECTS, 1)
    expected = np.array([EXPORTED_OBJECTS[table.classes[label]] for label in table.labels])
    tolerance = 1 if name.endswith('.json') else 0  # the COCO export rasterizes ellipses
    assert table.boxes == pytest.approx(expected, abs=tolerance)


def encode_rle(compressed):
    pixels = np.zeros((100, 200), np.uint8, order='F')
    pixels[20:60, 40:80] = 1
    counts = [40 * 100 + 20, *[40, 60] * 39, 40, 40 + 120 * 100]
    return dict(size=[100, 200], counts=mask.encode(pixels)['counts'].decode() if compressed else counts)


RLE = encode_rle(compressed=False)
POLYGON = [40, 20, 80, 20, 80, 60]


@pytest.mark.parametrize(
    'fields, is_crowd',
    [
        (dict(iscrowd=1, segmentation=RLE), True),
        (dict(iscrowd=1, segmentation=RLE, attributes=dict(color='red')), True),
        (dict(iscrowd=1, segmentation=[], attributes=dict(occluded=False)), True),
        (dict(iscrowd=0, attributes=dict(occluded=False, iscrowd=True)), True),
        (dict(iscrowd=1, segmentation=RLE, attributes=dict(occluded=True)), False),
        (dict(iscrowd=0, segmentation=RLE), False),
    ],
)
def test_iscrowd_is_ignored_only_for_cvat_masks(fields, is_crowd, tmp_path):
    content = make_coco([dict(file_name='a.jpg')], [dict(fields, bbox=[40, 20, 40, 40])])
    table = DatasetReader(write_export(tmp_path, {'result.json': content})).read_full_split('train')
    assert table.crowd.tolist() == [is_crowd]


@pytest.mark.parametrize(
    'fields',
    [
        dict(segmentation=RLE),
        dict(segmentation=encode_rle(compressed=True), bbox=[]),
        dict(segmentation=POLYGON),
        dict(segmentation=[POLYGON], bbox=[0, 0, 0, 0]),
        dict(segmentation=[POLYGON], bbox=[40, 20, 40, 40], attributes=dict(rotation=45)),
    ],
)
def test_coco_segmentation_is_converted_to_bounding_box(fields, tmp_path):
    write_export(tmp_path, {'result.json': make_coco([dict(file_name='a.jpg')], [fields])})
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [BOX]}


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40)))
def test_rle_box_matches_pycocotools(pixels):
    rle = mask.encode(np.asfortranarray(pixels, np.uint8))
    x, y, width, height = mask.toBbox(rle)
    assert enclose_segmentation(rle | dict(counts=rle['counts'].decode())) == (x, y, x + width, y + height)


@pytest.mark.parametrize('counts', ['', '01a', 'o' * 99, [5, 10], [-1, 20001], None])
def test_malformed_rle_without_bbox_is_rejected(counts, tmp_path):
    content = make_coco([dict(file_name='a.jpg')], [dict(segmentation=dict(size=[100, 200], counts=counts))])
    with pytest.raises(InputError, match="'bbox' is missing"):
        read_boxes_by_image(write_export(tmp_path, {'result.json': content}))


def test_cuboid_and_crowd_attribute_are_parsed(tmp_path):
    corners = ' '.join(
        f'x{row}{column}{face}="{x + shift}" y{row}{column}{face}="{y + shift}"'
        for face, shift in ((1, 0), (2, 10))
        for row, y in (('t', 20), ('b', 50))
        for column, x in (('l', 40), ('r', 70))
    )
    crowd = '<polygon label="x" points="1,1;9,9"><attribute name="is_crowd">true</attribute></polygon>'
    write_export(tmp_path, {'a.xml': make_cvat(make_cvat_image('a.jpg', f'<cuboid label="x" {corners}/>{crowd}'))})
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [BOX, ('x', 1, 1, 9, 9)]}
    assert DatasetReader(tmp_path).read_full_split('train').crowd.tolist() == [False, True]


SKELETON = '<skeleton label="x"><points label="nose" outside="0" points="5,5"/></skeleton>'


@pytest.mark.parametrize(
    'files',
    [
        {'annotations.xml': make_cvat(make_cvat_image('a.jpg'), make_cvat_image('b.jpg', SKELETON))},
        {
            'a.json': make_labelme('a.jpg'),
            'b.json': make_labelme('b.jpg', [dict(label='x', shape_type='line', points=[[1, 1], [9, 9]])]),
        },
        {
            'a.json': make_labelme('a.jpg'),
            'b.json': make_labelme('b.jpg', [dict(label='__ignore__', points=[[1, 1], [9, 1], [9, 9]])]),
        },
    ],
)
def test_image_with_only_skipped_shapes_is_not_background(files, tmp_path):
    write_export(tmp_path, files, ['a.jpg', 'b.jpg'])
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [BOX]}
    (warning,) = DatasetReader(tmp_path).collect_warnings()
    assert warning.startswith('1 image has only shapes that give no box')


@pytest.mark.parametrize('second_type, expected_count', [('polygon', 1), ('rectangle', 2)])
def test_labelme_group_merges_rectangle_with_polygon_only(second_type, expected_count, tmp_path):
    shapes = [
        dict(label='x', shape_type=name, group_id=1, points=[[40, 20], [80, 60]]) for name in ('rectangle', second_type)
    ]
    write_export(tmp_path, {'a.json': make_labelme('a.jpg', shapes)})
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [BOX] * expected_count}


def make_video_export(export_format, class_name):
    """Return the name and content of the annotation file, and the name of the only frame."""
    if export_format == 'coco':
        content = make_coco([dict(file_name='frame_000000.png')]) | dict(categories=[dict(id=1, name=class_name)])
        return 'annotations/instances_default.json', content, 'images/default/frame_000000.PNG'
    if export_format == 'images':
        return 'annotations.xml', make_cvat(make_cvat_image('frame_000000').replace('"x"', f'"{class_name}"')), FRAME
    return 'annotations.xml', make_cvat(make_cvat_track(label=class_name)), FRAME


@pytest.mark.parametrize(
    'export_format, directories',
    [
        *itertools.product(('video', 'images', 'coco'), (('one', 'two'), ('train1', 'train2'))),
        ('video', ('.', 'two')),
    ],
)
def test_video_exports_with_equal_frame_names_stay_separate(export_format, directories, tmp_path):
    expected = {}
    for directory, class_name in zip(directories, 'xy', strict=True):
        name, content, frame = make_video_export(export_format, class_name)
        write_export(tmp_path / directory, {name: content}, [frame])
        expected[f'{directory}/{frame}'.removeprefix('./')] = [(class_name, *BOX[1:])]
    assert read_boxes_by_image(tmp_path) == expected


def test_export_without_frames_does_not_match_other_video(tmp_path):
    frames = [FRAME, 'images/frame_000001.PNG']
    write_export(tmp_path / 'one', {'annotations.xml': make_cvat(make_cvat_track(0))}, frames)
    write_export(tmp_path / 'two', {'annotations.xml': make_cvat(make_cvat_track(1))}, [])
    with pytest.raises(InputError, match=r'two/images/frame_000001\.PNG: the image is missing'):
        read_boxes_by_image(tmp_path)


def test_project_subsets_with_equal_frame_names_stay_separate(tmp_path):
    subsets = ('Train', 'default', 'Test', 'Holdout')
    tracks = [make_cvat_track(frame, attributes=f'subset="{subset}"') for subset in subsets for frame in (5, 10)]
    frames = [f'images/{subset}/frame_{frame:06d}.PNG' for subset in subsets for frame in (5, 10)]
    write_export(tmp_path, {'annotations.xml': make_cvat(*tracks)}, frames)
    assert read_boxes_by_image(tmp_path) == {frame: [BOX] for frame in frames[:4]}
    assert read_boxes_by_image(tmp_path, 'test') == {frame: [BOX] for frame in frames[4:]}


def test_frame_size_mismatch_is_rejected(tmp_path):
    write_export(tmp_path, {'annotations.xml': EXPORTS / 'cvat_shapes_video.xml'}, ['frames/frame_000000.jpg'])
    with pytest.raises(InputError, match='is 200x100, but it was annotated at 400x300'):
        read_boxes_by_image(tmp_path)
