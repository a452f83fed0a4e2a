"""COCO JSON, in the layouts of the COCO dataset, Roboflow, CVAT and Label Studio."""

from .file_selection import is_official_coco_file
from .reader import find_layout, read_coco_file
from .records import MAX_COCO_FILE_BYTES
from .writer import IMAGE_DIRECTORY, serialize_annotations

__all__ = [
    'IMAGE_DIRECTORY',
    'MAX_COCO_FILE_BYTES',
    'find_layout',
    'is_official_coco_file',
    'read_coco_file',
    'serialize_annotations',
]
