"""Serialization of annotations as COCO JSON, in the layout of a CVAT export."""

import json
from collections.abc import Sequence
from typing import Any

from ..image_annotation import ImageAnnotation
from ..serialization import SerializedFiles

IMAGE_DIRECTORY = 'images'


def serialize_annotations(annotations: Sequence[ImageAnnotation], classes: Sequence[str]) -> SerializedFiles:
    """Yield one JSON file for all images. Ids start at 1, because CVAT treats category 0 as no category."""
    category_id_by_name = {name: category_id for category_id, name in enumerate(classes, 1)}
    image_records = []
    box_records: list[dict[str, Any]] = []
    for image_id, annotation in enumerate(annotations, 1):
        width, height = annotation.size
        image_records.append(dict(id=image_id, file_name=annotation.image, width=width, height=height))
        for name, (x1, y1, x2, y2), score in annotation.shapes:
            box_records.append(
                dict(
                    id=len(box_records) + 1,
                    image_id=image_id,
                    category_id=category_id_by_name[name],
                    bbox=[x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
                    area=round((x2 - x1) * (y2 - y1), 2),
                    iscrowd=0,
                    segmentation=[],
                    score=score,
                )
            )
    categories = [
        dict(id=category_id, name=name, supercategory='') for name, category_id in category_id_by_name.items()
    ]
    content = dict(info={}, licenses=[], categories=categories, images=image_records, annotations=box_records)
    yield 'annotations/instances_default.json', json.dumps(content)
