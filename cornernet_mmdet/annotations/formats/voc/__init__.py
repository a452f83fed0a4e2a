"""Pascal VOC: one XML file for each image, with splits defined by ``ImageSets/Main`` or by directories."""

from .reader import find_layout
from .writer import IMAGE_DIRECTORY, serialize_annotations

__all__ = ['IMAGE_DIRECTORY', 'find_layout', 'serialize_annotations']
