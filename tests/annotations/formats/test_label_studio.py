"""Reading of Label Studio's region types, tasks with several images, and its COCO export."""

import base64
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.annotations.formats.bounding_boxes import find_bezier_extremes
from cornernet_mmdet.annotations.formats.label_studio.regions import compute_normalized_box, group_regions
from cornernet_mmdet.utils.errors import InputError

from ..text_datasets import BOX
from ..tool_exports import EXPORTS, make_coco, make_result, make_task, read_boxes_by_image, write_export

RECTANGLE = dict(x=20, y=20, width=20, height=40)
IMAGE_NAMES = ['a.jpg', 'b.jpg']


def encode_bitmask(box):
    mask = Image.new('RGBA', (200, 100))
    mask.paste((0, 0, 0, 255), box)
    mask.save(buffer := io.BytesIO(), 'PNG')
    return f'data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}'


def make_vertices(*points):
    return [
        dict(id=f'p{index}', prevPointId=f'p{index - 1}' if index else None, x=x, y=y)
        for index, (x, y) in enumerate(points)
    ]


def make_arch_vertices():
    """Return a path whose top edge is a curve that rises by 3/4 of its control points' offset, to y = 20."""
    vertices = make_vertices((20, 35), (40, 35), (40, 60), (20, 60))
    vertices[0] |= dict(isBezier=True, controlPoint1=dict(x=20, y=40), controlPoint2=dict(x=20, y=15))
    vertices[1] |= dict(isBezier=True, controlPoint1=dict(x=40, y=15), controlPoint2=dict(x=40, y=40))
    return vertices


REGION_VALUES = dict(
    vector=[dict(vertices=make_vertices((20, 20), (40, 30), (30, 60)), closed=True, vectorlabels=['x'])],
    curved_vector=[dict(vertices=make_arch_vertices(), closed=True, vectorlabels=['x'])],
    bitmask=[dict(imageDataURL=encode_bitmask(BOX[1:]), bitmasklabels=['x'])],
    choices=[RECTANGLE, RECTANGLE | dict(choices=['x'])],
    taxonomy=[RECTANGLE, RECTANGLE | dict(taxonomy=[['animal', 'x']])],
    labels_before_choices=[RECTANGLE | dict(choices=['blurred']), RECTANGLE | dict(labels=['x'])],
    labels_without_geometry=[dict(labels=['x']), RECTANGLE],
)


@pytest.mark.parametrize('case', REGION_VALUES)
def test_region_is_converted_to_bounding_box(case, tmp_path):
    results = [make_result(value, id='region') for value in REGION_VALUES[case]]
    write_export(tmp_path, {'tasks.json': [make_task(dict(image='a.jpg'), *results)]})
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [BOX]}


def test_regions_with_same_id_and_different_geometry_stay_separate(tmp_path):
    results = [make_result(RECTANGLE | dict(x=x, labels=['x']), id='region') for x in (20, 50)]
    write_export(tmp_path, {'tasks.json': [make_task(dict(image='a.jpg'), *results)]})
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [BOX, ('x', 100, 20, 140, 60)]}


def test_json_min_with_brush_and_separate_labels_skips_nothing(tmp_path):
    write_export(tmp_path, {'result.json': EXPORTS / 'label_studio_min.json'}, ['images/a.jpg'])
    assert read_boxes_by_image(tmp_path) == {'images/a.jpg': [('box', 100, 10, 150, 50), ('brush', 40, 20, 80, 60)]}
    assert not DatasetReader(tmp_path).read_full_split('train').skipped


@given(
    st.lists(st.lists(st.sampled_from([0, 0, 0, 9, 255]), min_size=4, max_size=4), min_size=3, max_size=3), st.data()
)
def test_brush_box_matches_alpha_channel_bounds(alpha, data):
    alpha = np.array(alpha, np.uint8)
    color = data.draw(st.sampled_from([alpha, np.zeros_like(alpha), np.full_like(alpha, 255)]))
    values = np.dstack([color, color, color, alpha]).ravel().tolist()
    bits = f'{len(values):032b}{7:05b}' + f'{7:04b}' * 4
    while values:
        count = data.draw(st.integers(1, len(values)))
        packet, values = values[:count], values[count:]
        is_repeat = len(set(packet)) == 1
        stored_values = packet[:1] if is_repeat else packet
        bits += f'{is_repeat:b}00{count - 1:08b}' + ''.join(f'{value:08b}' for value in stored_values)
    rle = [int(bits[start : start + 8].ljust(8, '0'), 2) for start in range(0, len(bits), 8)]
    (region,) = group_regions([make_result(dict(rle=rle), original_width=4, original_height=3)])
    bounds = Image.fromarray(alpha).getbbox()
    expected = tuple(np.divide(bounds, (4, 3, 4, 3))) if bounds else None
    assert compute_normalized_box(region, 4 / 3) == expected


@given(*[st.floats(0, 100)] * 4)
def test_bezier_extremes_match_dense_sampling(start, first, second, end):
    t = np.linspace(0, 1, 1001)
    samples = (1 - t) ** 3 * start + 3 * t * (1 - t) ** 2 * first + 3 * t**2 * (1 - t) * second + t**3 * end
    extremes = find_bezier_extremes(start, first, second, end)
    assert (min(extremes), max(extremes)) == pytest.approx((samples.min(), samples.max()), abs=0.001)


@pytest.mark.parametrize(
    'value, message',
    [
        (dict(rle=[0, 1, 56, 128, 57], brushlabels=['x']), 'rle is truncated'),
        (dict(rle=[255] * 9, brushlabels=['x']), 'rle has 4294967295 values; expected .* 80000'),
        (dict(imageDataURL='data:image/png;base64,AAAA', bitmasklabels=['x']), 'not a valid PNG'),
    ],
)
def test_corrupt_mask_error_names_task(value, message, tmp_path):
    write_export(tmp_path, {'tasks.json': [make_task(dict(image='a.jpg'), make_result(value))]})
    with pytest.raises(InputError, match=f'task 1: .*{message}'):
        read_boxes_by_image(tmp_path)


@pytest.mark.parametrize(
    'value',
    [
        dict(vertices=make_vertices((20, 20), (40, 60)), closed=False, vectorlabels=['x']),
        dict(x=5, y=5, width=1, keypointlabels=['x']),
        dict(spline=[1, 2], splinelabels=['x']),
        RECTANGLE,
    ],
)
def test_image_with_only_skipped_regions_is_not_background(value, tmp_path):
    tasks = [make_task(dict(image='a.jpg'), make_result()), make_task(dict(image='b.jpg'), make_result(value))]
    write_export(tmp_path, {'tasks.json': tasks}, IMAGE_NAMES)
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [BOX]}
    (cause,) = DatasetReader(tmp_path).read_full_split('train').skipped
    assert 'b.jpg' in cause
    assert read_boxes_by_image(tmp_path, unlabelled='background') == {'a.jpg': [BOX], 'b.jpg': []}


REPEATER_DATA = dict(pages=[dict(url=name) for name in IMAGE_NAMES])
# The task's data, the fields of the results on the first and the second image, and the tags of the labeling config.
MULTI_IMAGE_TASKS = dict(
    equal_names=(dict(image='a.jpg', other='b.jpg'), dict(to_name='image'), dict(to_name='other'), ''),
    numbers=(dict(image2='b.jpg', image1='a.jpg'), dict(to_name='img1'), dict(to_name='img2'), ''),
    words=(dict(left_url='a.jpg', right_url='b.jpg'), dict(to_name='img-left'), dict(to_name='imageRight'), ''),
    image_list=(dict(image=IMAGE_NAMES), dict(item_index=0), dict(item_index=1), ''),
    list_without_first_index=(dict(images=IMAGE_NAMES), {}, dict(item_index=1), ''),
    config=(
        dict(left='a.jpg', right='b.jpg'),
        dict(to_name='right'),
        dict(to_name='left'),
        '<Image name="right" value="$left"/><Image name="left" value="$right"/>',
    ),
    gallery=(
        dict(images=IMAGE_NAMES),
        dict(to_name='img1'),
        dict(to_name='img2'),
        '<Image name="img1" value="$images[0]"/><Image name="img2" value="$images[1]"/>',
    ),
    repeater=(
        REPEATER_DATA,
        dict(to_name='page_0'),
        dict(to_name='page_1'),
        '<Repeater on="$pages"><Image name="page_{{idx}}" value="$pages[{{idx}}].url"/></Repeater>',
    ),
)


@pytest.mark.parametrize('case', MULTI_IMAGE_TASKS)
def test_multi_image_task_assigns_regions_to_their_images(case, tmp_path):
    data, first_fields, second_fields, tags = MULTI_IMAGE_TASKS[case]
    second_result = make_result(RECTANGLE | dict(labels=['y']), **second_fields)
    files = {'tasks.json': [make_task(data, make_result(**first_fields), second_result)]}
    if tags:
        files['label_config.xml'] = f'<View>{tags}</View>'
    write_export(tmp_path, files, IMAGE_NAMES)
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [BOX], 'b.jpg': [('y', *BOX[1:])]}


@pytest.mark.parametrize(
    'data, to_name',
    [
        (dict(thumbnail='b.jpg', photo='a.jpg'), 'view'),
        (dict(source='b.jpg', image='a.jpg', note='see http://[x'), 'img'),
        (dict(source='b.jpg', image='a.jpg'), 'view'),
    ],
)
def test_unreferenced_image_field_is_not_background(data, to_name, tmp_path):
    write_export(tmp_path, {'tasks.json': [make_task(data, make_result(to_name=to_name))]}, IMAGE_NAMES)
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [BOX]}


@pytest.mark.parametrize(
    'task, message',
    [
        (make_task(dict(rgb='a.jpg', ir='b.jpg'), make_result(to_name='first')), "'rgb', 'ir'.*label_config.xml"),
        (make_task(REPEATER_DATA, make_result(to_name='page_1')), 'label_config.xml'),
        (make_task(dict(image=IMAGE_NAMES), make_result(item_index=2)), 'item_index=2'),
        (dict(image=IMAGE_NAMES, label=[RECTANGLE | dict(original_width=200)]), 'JSON-MIN omits'),
        (dict(image='a.jpg', image2='b.jpg', label=[RECTANGLE | dict(original_width=200)]), 'JSON-MIN omits'),
    ],
)
def test_region_with_ambiguous_image_is_rejected(task, message, tmp_path):
    write_export(tmp_path, {'tasks.json': [task]}, IMAGE_NAMES)
    with pytest.raises(InputError, match=f'task 1: .*{message}'):
        read_boxes_by_image(tmp_path)


def test_ground_truth_annotation_takes_precedence_over_latest(tmp_path):
    annotations = [dict(result=[make_result()], ground_truth=True, updated_at='2026-05-01')]
    annotations.append(dict(result=None, updated_at='2026-05-02'))
    write_export(tmp_path, {'tasks.json': [make_task(dict(image='a.jpg'), annotations=annotations)]})
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [BOX]}


def test_unannotated_split_does_not_use_predictions(tmp_path):
    predicted_task = dict(data=dict(image='val/b.jpg'), predictions=[dict(result=[make_result()])])
    tasks = [make_task(dict(image='train/a.jpg'), make_result()), predicted_task]
    reader = DatasetReader(write_export(tmp_path, {'tasks.json': tasks}, ['train/a.jpg', 'val/b.jpg']))
    assert reader.splits == ['train']
    assert read_boxes_by_image(tmp_path) == {'train/a.jpg': [BOX]}


def test_dated_file_names_keep_their_directories(tmp_path):
    names = ['north/20260501-a.jpg', 'south/20260501-a.jpg']
    write_export(tmp_path, {'tasks.json': [make_task(dict(image=name), make_result()) for name in names]}, names)
    assert read_boxes_by_image(tmp_path) == {name: [BOX] for name in names}


def test_coco_export_uses_latest_annotation_and_skips_keypoints(tmp_path):
    files = {'result.json': EXPORTS / 'label_studio_revised_coco.json'}
    write_export(tmp_path, files, ['images/a.jpg', 'images/b.jpg'])
    assert read_boxes_by_image(tmp_path) == {'images/a.jpg': [('box', *BOX[1:])]}
    skipped = DatasetReader(tmp_path).read_full_split('train').skipped
    assert list(skipped) == [f'{tmp_path}/images/b.jpg: keypoints give no box']


def test_coco_export_warns_about_images_without_boxes(tmp_path):
    content = make_coco([dict(file_name=name) for name in IMAGE_NAMES], [dict(bbox=[40, 20, 40, 40])])
    write_export(tmp_path, {'result.json': content | dict(info=dict(contributor='Label Studio'))}, IMAGE_NAMES)
    (warning,) = DatasetReader(tmp_path).collect_warnings()
    assert "'b.jpg'. Label Studio's COCO export omits ellipses" in warning


def test_coco_export_upload_names_match_original_files(tmp_path):
    content = make_coco([dict(file_name='../../media/upload/3/0f3a9c1e-a_1.jpg')])
    content['info'] = json.loads((EXPORTS / 'label_studio_exif_coco.json').read_text())['info']
    write_export(tmp_path, {'result.json': content}, ['photos/a 1.jpg'])
    assert read_boxes_by_image(tmp_path) == {'photos/a 1.jpg': [BOX]}
