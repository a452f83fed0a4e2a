"""Parsing of the JSON cells in a CSV export of the VGG Image Annotator (VIA)."""

import json
from typing import Any

import numpy as np

from ....utils.errors import format_items
from ..bounding_boxes import Box, enclose_ellipse, enclose_points

_CLASS_KEYS = ('class', 'label', 'category', 'name', 'type')


def parse_via_shape(shape: dict[str, Any]) -> Box | None:
    """Return the bounding box of ``region_shape_attributes``, or ``None`` for points and lines."""
    match shape['name']:
        case 'rect':
            x, y, width, height = (float(shape[key]) for key in ('x', 'y', 'width', 'height'))
            return x, y, x + width, y + height
        case 'circle':
            return enclose_ellipse(shape['cx'], shape['cy'], shape['r'], shape['r'])
        case 'ellipse':
            angle = float(np.degrees(shape.get('theta', 0)))
            return enclose_ellipse(shape['cx'], shape['cy'], shape['rx'], shape['ry'], angle)
        case 'polygon':
            return enclose_points(zip(shape['all_points_x'], shape['all_points_y'], strict=True))
    return None


def parse_via_class(cell: str) -> str | None:
    """Return the class name in a ``region_attributes`` cell, or ``None`` if it has no attributes."""
    attributes = {key.lower(): value for key, value in json.loads(cell or '{}').items()}
    keys = [key for key in _CLASS_KEYS if key in attributes] or list(attributes)
    if len(keys) > 1 and keys[0] not in _CLASS_KEYS:
        raise ValueError(f'the class could be any of the attributes {format_items(keys)}. Rename one to "class"')
    if not keys:
        return None
    value = attributes[keys[0]]
    if not isinstance(value, dict):
        return str(value)
    checked_options = [option for option, is_checked in value.items() if is_checked]
    if len(checked_options) != 1:
        raise ValueError(f'expected one checked option of the attribute {keys[0]!r}, got {checked_options}')
    return str(checked_options[0])
