"""Boxes on images with an EXIF orientation, as each tool writes them."""

import json

import pytest
from PIL import Image, ImageOps

from cornernet_mmdet.utils.errors import InputError

from .tool_exports import EXPORTS, make_coco, make_result, make_task, read_boxes_by_image, write_export, write_image

POLYGON = ('polygon', 10, 30, 40, 45)


def write_oriented_images(directory):
    """Write one image for each orientation and a square one. Return the upright width by file name."""
    for orientation in range(1, 9):
        write_image(directory / f'{orientation}.jpg', (50, 100), orientation)
    write_image(directory / 'square.jpg', (50, 50), 6)
    return {f'{orientation}.jpg': 100 if orientation >= 5 else 50 for orientation in range(1, 9)} | {'square.jpg': 50}


def test_label_studio_coco_boxes_and_polygons_are_read_as_drawn(tmp_path):
    widths = write_oriented_images(tmp_path / 'images')
    write_export(tmp_path, {'result.json': EXPORTS / 'label_studio_exif_coco.json'}, [])
    expected = {f'images/{name}': [('box', width - 20, 5, width - 5, 25), POLYGON] for name, width in widths.items()}
    assert read_boxes_by_image(tmp_path) == expected


def test_label_studio_coco_of_regions_with_stored_size_is_rescaled(tmp_path):
    write_oriented_images(tmp_path / 'images')
    write_export(tmp_path, {'result.json': EXPORTS / 'label_studio_stored_size_coco.json'}, [])
    box = ('box', 80, 5, 95, 25)
    expected = {'images/6.jpg': [box, ('box', 5, 30, 15, 48), POLYGON], 'images/8.jpg': [box, POLYGON]}
    assert read_boxes_by_image(tmp_path) == expected


@pytest.mark.parametrize('is_json_min', [False, True])
@pytest.mark.parametrize('original_size', [(200, 100), (100, 200), (1, 1)])
@pytest.mark.parametrize('orientation', [5, 6, 7, 8])
def test_label_studio_percentages_refer_to_upright_image(orientation, original_size, is_json_min, tmp_path):
    size = dict(original_width=original_size[0], original_height=original_size[1])
    value = dict(x=40, y=20, width=20, height=40, rotation=90, rectanglelabels=['x'])
    task = make_task(dict(image='a.jpg'), make_result(value, **size))
    if is_json_min:
        task = dict(image='a.jpg', label=[value | size])
    write_export(tmp_path, {'tasks.json': [task]}, stored_size=(100, 200), orientation=orientation)
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [('x', 40, 20, 80, 60)]}


def test_label_studio_size_that_exif_does_not_explain_is_rejected(tmp_path):
    write_export(tmp_path, {'tasks.json': [make_task(dict(image='a.jpg'), make_result())]}, stored_size=(100, 200))
    with pytest.raises(InputError, match='is 100x200, but it was annotated at 200x100'):
        read_boxes_by_image(tmp_path)


@pytest.mark.parametrize('ignores_exif', [True, False])
def test_annotation_frame_is_inferred_from_transposed_images_in_directory(ignores_exif, tmp_path):
    images = []
    annotations = []
    expected = {}
    for index, name in enumerate(write_oriented_images(tmp_path)):
        with Image.open(tmp_path / name) as stored:
            stored.paste(255, (8, 4, 24, 16))
            upright = ImageOps.exif_transpose(stored)
            displayed = stored if ignores_exif else upright
            x1, y1, x2, y2 = displayed.getbbox()
        images.append(dict(file_name=name, width=displayed.width, height=displayed.height))
        annotations.append(dict(image_id=index, bbox=[x1, y1, x2 - x1, y2 - y1]))
        expected[name] = [('x', *upright.getbbox())]
    write_export(tmp_path, {'result.json': make_coco(images, annotations)}, [])
    assert read_boxes_by_image(tmp_path) == expected


def test_boxes_that_fit_only_upright_image_are_not_rotated(tmp_path):
    images = [dict(file_name=name, width=100, height=200) for name in ('a.jpg', 'b.jpg')]
    annotations = [dict(image_id=0, bbox=[150, 20, 40, 40]), dict(image_id=1, bbox=[40, 20, 40, 40])]
    write_export(tmp_path, {'result.json': make_coco(images, annotations)}, ['a.jpg', 'b.jpg'], (100, 200), 6)
    assert read_boxes_by_image(tmp_path) == {'a.jpg': [('x', 150, 20, 190, 60)], 'b.jpg': [('x', 40, 20, 80, 60)]}


def test_boxes_that_fit_different_frames_are_rejected(tmp_path):
    write_oriented_images(tmp_path / 'images')
    content = json.loads((EXPORTS / 'label_studio_exif_coco.json').read_text())
    content['annotations'] = [annotation for annotation in content['annotations'] if annotation['image_id'] in (4, 5)]
    del content['annotations'][1:3], content['info']  # one rectangle and one polygon, from an unknown tool
    write_export(tmp_path, {'result.json': content}, [])
    with pytest.raises(InputError, match=r'6\.jpg fit only the stored image, and those of .*5\.jpg only the upright'):
        read_boxes_by_image(tmp_path)
