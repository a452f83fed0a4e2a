"""Serialization of annotations as Pascal VOC XML."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from ..image_annotation import ImageAnnotation
from ..serialization import SerializedFiles, add_text_elements, format_coordinate, serialize_xml
from .xml_files import BOX_TAGS

IMAGE_DIRECTORY = 'JPEGImages'
# CVAT's importer requires both files. The list's name denotes no split, so the user can add and delete images.
CLASS_FILE = 'labelmap.txt'
LIST_FILE = 'ImageSets/Main/default.txt'


def serialize_annotations(annotations: Sequence[ImageAnnotation], classes: Sequence[str]) -> SerializedFiles:
    """Yield an XML file for each image, the image list and the class list."""
    for annotation in annotations:
        width, height = annotation.size
        root = Element('annotation')
        add_text_elements(root, folder=IMAGE_DIRECTORY, filename=annotation.image)
        add_text_elements(SubElement(root, 'size'), width=width, height=height, depth=3)
        for name, box, _ in annotation.shapes:
            object_element = SubElement(root, 'object')
            add_text_elements(object_element, name=name, pose='Unspecified', truncated=0, difficult=0)
            coordinates = dict(zip(BOX_TAGS, map(format_coordinate, box), strict=True))
            add_text_elements(SubElement(object_element, 'bndbox'), **coordinates)
        yield f'Annotations/{Path(annotation.image).stem}.xml', serialize_xml(root)
    yield LIST_FILE, ''.join(f'{Path(annotation.image).stem}\n' for annotation in annotations)
    yield CLASS_FILE, ''.join(f'{name}:::\n' for name in classes)
