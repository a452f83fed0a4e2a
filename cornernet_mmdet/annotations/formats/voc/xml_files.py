"""Parsing of one Pascal VOC XML file, with the extensions of CVAT, roLabelImg and Label Studio."""

import math
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring

from ...text_files import read_bytes_with_limit
from ..bounding_boxes import Box, convert_center_to_corners, enclose_rotated_box
from ..image_annotation import ImageAnnotation
from ..parsing import parse_image_size
from ..table_builder import read_upright_size

BOX_TAGS = ('xmin', 'ymin', 'xmax', 'ymax')


@dataclass
class VocAnnotation(ImageAnnotation):
    is_from_label_studio: bool = False


def parse_xml_file(file: Path) -> VocAnnotation:
    root = fromstring(read_bytes_with_limit(file).lstrip())
    if root.tag != 'annotation':
        raise ValueError(f'expected the Pascal VOC root element <annotation>, got <{root.tag}>')
    size = parse_image_size(root.findtext('size/width'), root.findtext('size/height'))
    annotation = VocAnnotation((root.findtext('filename') or '').strip(), size, file=file)
    annotation.is_from_label_studio = root.findtext('owner/name') == 'Label Studio'
    for object_element in root.findall('object'):
        for box in _parse_boxes(object_element):
            annotation.add_box(_get_required_text(object_element, 'name'), box)
    return annotation


def rescale_to_upright(annotation: ImageAnnotation) -> None:
    """Correct a Label Studio export, which scales upright percentages by a size that may ignore EXIF orientation."""
    width, height = annotation.size
    if read_upright_size(annotation.path) != (height, width):
        return
    scales = (height / width, width / height) * 2
    for index, shape in enumerate(annotation.shapes):
        x1, y1, x2, y2 = (value * scale for value, scale in zip(shape.box, scales, strict=True))
        annotation.shapes[index] = shape._replace(box=(x1, y1, x2, y2))
    annotation.size = height, width


def _get_required_text(element: Element, tag: str) -> str:
    text = (element.findtext(tag) or '').strip()
    if not text:
        raise ValueError(f'<{element.tag}> has no <{tag}>')
    return text


def _parse_boxes(object_element: Element) -> list[Box]:
    """Return an object's axis-aligned boxes. CVAT stores a rotation in an attribute, roLabelImg in ``<robndbox>``."""
    angle = float(object_element.findtext("attributes/attribute[name='rotation']/value") or 0)
    boxes = [
        enclose_rotated_box([float(_get_required_text(box_element, tag)) for tag in BOX_TAGS], angle)
        for box_element in object_element.iterfind('bndbox')
    ]
    if boxes:
        return boxes
    rotated_element = object_element.find('robndbox')
    if rotated_element is None:
        raise ValueError('<object> has no <bndbox>')
    center_x, center_y, width, height, radians = (
        float(_get_required_text(rotated_element, tag)) for tag in ('cx', 'cy', 'w', 'h', 'angle')
    )
    return [enclose_rotated_box(convert_center_to_corners(center_x, center_y, width, height), math.degrees(radians))]
