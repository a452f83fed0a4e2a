"""Parsing of YOLO rows with scores, track ids and keypoints, from Ultralytics, CVAT and Label Studio."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.annotations.formats.bounding_boxes import enclose_points
from cornernet_mmdet.annotations.formats.yolo.rows import RowSampler, parse_box
from cornernet_mmdet.utils.errors import InputError

from ..text_datasets import BOX, read_boxes, write_dataset


def read_rows(root, rows, yaml_settings=''):
    return read_boxes(write_dataset(root, {'data.yaml': f'names: [x]\n{yaml_settings}', 'a.txt': rows}))


@pytest.mark.parametrize(
    'rows, yaml_settings',
    [
        pytest.param('0 0.300000 0.400000 0.200000 0.400000 1', '', id='cvat_track'),
        pytest.param('0 0.200000 0.200000 0.400000 0.300000 0.300000 0.600000 1', '', id='cvat_polygon_track'),
        pytest.param('0 .2 .2 .4 .2 .4 .6 .2 .6 0', '', id='cvat_oriented_box_track'),
        pytest.param('0 0.30000000000000004 0.4 0.2 0.4 0.25 0.3 2 0.35 0.5 2', '', id='label_studio_keypoints'),
        pytest.param('0 0.2 0.2 0.4 0.2 0.4 0.6 0.2 0.6', '', id='label_studio_oriented_box'),
        pytest.param('0 .3 .4 .2 .4 .91', '', id='score'),
        pytest.param('0 .3 .4 .2 .4 .91 7', '', id='score_and_track'),
        pytest.param('0 .3 .4 .2 .4 .91 1\n0 .3 .4 .2 .4 .8 2', '', id='track_1_with_track_2'),
        pytest.param('0 .2 .2 .4 .2 .4 .6 .2 .6 .91', '', id='polygon_score'),
        pytest.param('0 .2 .2 .4 .2 .4 .6 .2 .6 .91 1\n0 .2 .2 .4 .3 .3 .6 .9 5', '', id='polygon_score_and_track'),
        pytest.param('0 .3 .4 .2 .4 .3 .3 .3 .5 .91 1', 'kpt_shape: [2, 2]', id='pose_score_and_track'),
    ],
)
def test_trailing_values_do_not_change_box(rows, yaml_settings, tmp_path):
    assert set(read_rows(tmp_path, rows, yaml_settings)) == {BOX}


@pytest.mark.parametrize(
    'row, message',
    [
        ('0 .5 .5 .2 .2 .91 1', 'a polygon vertex, or a score and a track id'),
        ('0 .5 .5 .2 .2 1 .91', 'a polygon vertex, or a score and a track id'),
        ('0 .2 .2 .4 .2 .4 .6 .2 .6 .91 1', 'a polygon vertex, or a score and a track id'),
        ('0 .5 .5 .2 .2 .45 .45 .55 .55', 'a polygon, or a box with keypoints'),
        ('0 .5 .5 .2 .2 .52 .47', 'a polygon, or a box with keypoints'),
        ('0 .5 .5 .2 .2 .5 .5 2', 'a polygon, or a box with keypoints'),
        ('0 .5 .5 .2 .2 .45 .45 1 .55 .55 1', 'a polygon, or a box with keypoints'),
        ('0 .5 .5 .2 .2 .45 .45 .98 .55 .55 .87 .9 .1 .02', 'a polygon, or a box with keypoints'),
        ('0 .5 .5 .8 .8 .2 .2 .8 .2 .2 .8 .7 .6', 'a polygon, or a box with keypoints'),
        ('0 .91 .5 .5 .2 .2', 'the score may be first or last'),
        ('0 .5 .5 .2 .2 37.5', 'expected a class'),
    ],
)
def test_ambiguous_row_is_rejected(row, message, tmp_path):
    with pytest.raises(InputError, match=f'a.txt, line 1: .*{message}'):
        read_rows(tmp_path, row)


@pytest.mark.parametrize(
    'rows, yaml_settings, expected',
    [
        ('0 .4 .4 .6 .4 .5 .6', '', (80, 40, 120, 60)),
        ('0 .2 .2 .8 .2 .5 1', '', (40, 20, 160, 100)),
        ('0 .2 .5 .8 .5 .8 1 .2 1', '', (40, 50, 160, 100)),
        ('0 .5 .5 .2 .2 .91 1', 'task: segment', (40, 20, 182, 100)),
        ('0 .5 .5 .2 .2 .91 1\n0 .1 .1 .3 .1 .3 .3 .1 .4\n0 .1 .1 .3 .1 .3 .3 .1 .5', '', (40, 20, 182, 100)),
    ],
)
def test_polygon_row_is_converted_to_bounding_box(rows, yaml_settings, expected, tmp_path):
    assert read_rows(tmp_path, rows, yaml_settings)[0] == ('x', *expected)


@given(st.tuples(*[st.floats(0.3, 0.7)] * 2), st.floats(0.02, 0.25), st.floats(0, 7), st.sampled_from([4, 6, 9, 40]))
def test_regular_polygon_is_never_rejected(center, radius, phase, vertex_count):
    angles = [phase + 2 * math.pi * index / vertex_count for index in range(vertex_count)]
    points = [(center[0] + radius * math.cos(angle), center[1] + radius * math.sin(angle)) for angle in angles]
    values = [value for point in points for value in point]
    sampler = RowSampler()
    sampler.add_row(values)
    assert parse_box(values, 0, sampler.infer_format(has_polygons=False)) == enclose_points(points)
