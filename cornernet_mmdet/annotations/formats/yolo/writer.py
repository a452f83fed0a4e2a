"""Serialization of annotations as YOLO label files."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from ..image_annotation import ImageAnnotation
from ..serialization import SerializedFiles

IMAGE_DIRECTORY = 'images'


def serialize_annotations(annotations: Sequence[ImageAnnotation], classes: Sequence[str]) -> SerializedFiles:
    """Yield a label file for each image, ``data.yaml`` and the class lists."""
    class_id_by_name = {name: class_id for class_id, name in enumerate(classes)}
    for annotation in annotations:
        width, height = annotation.size
        lines = []
        for name, (x1, y1, x2, y2), _ in annotation.shapes:
            values = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
            lines.append('{} {:.8f} {:.8f} {:.8f} {:.8f}\n'.format(class_id_by_name[name], *values))
        yield f'labels/{Path(annotation.image).stem}.txt', ''.join(lines)
    # Ultralytics requires a val split. DatasetReader detects that it equals train, and uses a holdout instead.
    config = dict(train=IMAGE_DIRECTORY, val=IMAGE_DIRECTORY, names=dict(enumerate(classes)))
    yield 'data.yaml', yaml.safe_dump(config, sort_keys=False)
    for file in ('classes.txt', 'labels/classes.txt'):  # for Label Studio and labelImg, respectively
        yield file, ''.join(f'{name}\n' for name in classes)
