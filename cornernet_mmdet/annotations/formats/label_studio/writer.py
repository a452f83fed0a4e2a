"""Serialization of predictions as tasks that Label Studio can import."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

from ..image_annotation import ImageAnnotation
from ..serialization import SerializedFiles, serialize_xml

IMAGE_DIRECTORY = 'images'
#: The labeling config, which is next to the task file.
CONFIG_FILE = 'label_config.xml'
_LOCAL_FILES_URL = '/data/local-files/?d='


def serialize_annotations(annotations: Sequence[ImageAnnotation], classes: Sequence[str]) -> SerializedFiles:
    """Yield the labeling config, and ``tasks.json`` with one task for each image."""
    view = Element('View')
    SubElement(view, 'Image', name='image', value='$image')
    control_tag = SubElement(view, 'RectangleLabels', name='label', toName='image')
    for name in classes:
        SubElement(control_tag, 'Label', value=name)
    yield CONFIG_FILE, serialize_xml(view)
    yield 'tasks.json', '[\n' + ',\n'.join(json.dumps(_build_task(annotation)) for annotation in annotations) + '\n]\n'


def _build_task(annotation: ImageAnnotation) -> dict[str, Any]:
    width, height = annotation.size
    tag_fields = dict(type='rectanglelabels', from_name='label', to_name='image')
    image_fields = dict(original_width=width, original_height=height, image_rotation=0)
    results = []
    for index, (name, (x1, y1, x2, y2), score) in enumerate(annotation.shapes):
        fractions = dict(x=x1 / width, y=y1 / height, width=(x2 - x1) / width, height=(y2 - y1) / height)
        percentages = {key: round(100 * fraction, 8) for key, fraction in fractions.items()}
        value = dict(percentages, rotation=0, rectanglelabels=[name])
        results.append(dict(id=f'box{index}', **tag_fields, **image_fields, value=value, score=score))
    # Label Studio can sort tasks by this score, so that the least confident images are reviewed first.
    min_score = min((shape.score or 0 for shape in annotation.shapes), default=0)
    prediction = dict(model_version='cornernet', score=min_score, result=results)
    url = f'{_LOCAL_FILES_URL}{IMAGE_DIRECTORY}/{quote(annotation.image)}'
    return dict(data=dict(image=url), predictions=[prediction])
