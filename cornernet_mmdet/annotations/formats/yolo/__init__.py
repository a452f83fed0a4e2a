"""YOLO: one text file of labels for each image, with the classes in ``data.yaml`` or, for Darknet, in a plain list."""

from .label_files import NON_LABEL_STEMS
from .reader import find_layout
from .writer import IMAGE_DIRECTORY, serialize_annotations

__all__ = ['IMAGE_DIRECTORY', 'NON_LABEL_STEMS', 'find_layout', 'serialize_annotations']
