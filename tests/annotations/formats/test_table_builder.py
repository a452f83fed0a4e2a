"""``build_annotation_table``: conversion of per-image annotations to a table."""

from pathlib import Path

from cornernet_mmdet.annotations.formats.image_annotation import ImageAnnotation
from cornernet_mmdet.annotations.formats.table_builder import build_annotation_table


def test_crowd_flag_is_stored_in_table():
    annotation = ImageAnnotation('a.jpg', path='a.jpg')
    annotation.add_box('cat', (0, 0, 9, 9))
    annotation.add_box('cat', (5, 5, 30, 30), is_crowd=True)
    assert build_annotation_table([annotation], Path()).crowd.tolist() == [False, True]


def test_declared_classes_precede_classes_from_boxes():
    annotation = ImageAnnotation('a.jpg', path='a.jpg')
    annotation.add_box('bird', (0, 0, 9, 9))
    annotation.add_box('cat', (0, 0, 9, 9))
    table = build_annotation_table([annotation], Path(), classes=['dog', 'dog', 'cat'])
    assert table.classes == ['dog', 'cat', 'bird']
    assert table.labels.tolist() == [2, 1]
