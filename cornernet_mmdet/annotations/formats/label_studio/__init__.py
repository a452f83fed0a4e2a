"""Label Studio tasks. The JSON and JSON-MIN exports are read, and tasks with predictions are written."""

from .reader import find_layout
from .writer import IMAGE_DIRECTORY, serialize_annotations

__all__ = ['IMAGE_DIRECTORY', 'find_layout', 'serialize_annotations']
