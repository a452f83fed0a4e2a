"""Reading of Pascal VOC XML files."""

import pytest

from cornernet_mmdet.annotations.dataset_reader import DatasetReader

from ..text_datasets import BOX, read_boxes
from ..tool_exports import write_export


def make_voc_xml(box=BOX[1:], header=''):
    coordinates = '<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>'.format(*box)
    return f'<annotation>{header}<object><name>x</name><bndbox>{coordinates}</bndbox></object></annotation>'


@pytest.mark.parametrize('size, box', [((100, 200), (20, 40, 40, 120)), ((200, 100), (40, 20, 80, 60))])
def test_label_studio_boxes_are_scaled_to_upright_image(size, box, tmp_path):
    header = '<owner><flickrid>NULL</flickrid><name>Label Studio</name></owner>'
    header += '<size><width>{}</width><height>{}</height></size>'.format(*size)
    write_export(tmp_path, {'a.xml': make_voc_xml(box, header)}, stored_size=(100, 200), orientation=6)
    assert read_boxes(tmp_path) == [BOX]


def test_xml_file_in_two_lists_is_not_a_duplicate_annotation(tmp_path):
    files = {'Annotations/a.xml': make_voc_xml(), 'Annotations/test/b.xml': make_voc_xml()}
    files |= {'ImageSets/Main/train.txt': 'a\ntest/b', 'ImageSets/Main/test.txt': 'test/b'}
    write_export(tmp_path, files, ['JPEGImages/a.jpg', 'JPEGImages/test/b.jpg'])
    table = DatasetReader(tmp_path).read_full_split('test')
    assert table.errors == []
    assert table.paths == [str(tmp_path / 'JPEGImages/test/b.jpg')]
    assert table.boxes.tolist() == [list(BOX[1:])]
