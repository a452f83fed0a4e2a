"""Grouping of Label Studio results into regions, and computation of their classes and bounding boxes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..bounding_boxes import Box, enclose_corner_rotated_box, enclose_ellipse, enclose_points, find_bezier_extremes
from ..parsing import parse_image_size
from .masks import compute_bitmask_box, compute_brush_box

_GEOMETRY_KEYS = ('x', 'points', 'rle', 'vertices', 'imageDataURL')
_IDENTITY_KEYS = (*_GEOMETRY_KEYS, 'y', 'width', 'height', 'radiusX', 'radiusY', 'rotation')
# If a segment has only one control point, the editor places the other at this fraction of the segment from its end.
_IMPLICIT_CONTROL_RATIO = 0.3


class RegionTarget(NamedTuple):
    """The fields of a result that identify its image. JSON-MIN keeps only ``from_name``."""

    to_name: str | None
    from_name: str | None
    item_index: int | None


@dataclass
class Region:
    """One shape on an image, with the values that all control tags assign to it."""

    target: RegionTarget
    type: str
    original_size: tuple[int, int]
    geometry: dict[str, Any]
    values: list[dict[str, Any]]  # the `value` of each result

    @property
    def class_names(self) -> list[str]:
        """The labels or, without any, the per-region choices or the leaves of the per-region taxonomy."""
        names = [name for value in self.values for key in value if key.endswith('labels') for name in value[key]]
        names = names or [name for value in self.values for name in value.get('choices', ())]
        names = names or [path[-1] for value in self.values for path in value.get('taxonomy', ())]
        return list(dict.fromkeys(names))


def is_spatial(value: object) -> bool:
    """Return whether a result's ``value`` has a geometry."""
    return isinstance(value, dict) and not value.keys().isdisjoint(_GEOMETRY_KEYS)


def group_regions(results: Iterable[dict[str, Any]]) -> list[Region]:
    """Merge the results that describe the same region.

    Each control tag writes its own result for a region, repeating the geometry and, except in JSON-MIN, the id.
    """
    regions_by_id: dict[object, list[Region]] = {}
    for result in sorted(results, key=lambda result: not is_spatial(result['value'])):
        value = result['value']
        target = RegionTarget(result.get('to_name'), result.get('from_name'), result.get('item_index'))
        geometry = {key: value[key] for key in _IDENTITY_KEYS if key in value}
        region_id = result.get('id') or str(geometry)
        candidates = regions_by_id.setdefault((target.to_name, target.item_index, region_id), [])
        region = next((candidate for candidate in candidates if not geometry or candidate.geometry == geometry), None)
        if region:
            region.values.append(value)
        # Labels without known geometry belong to an unknown region type, which is reported as skipped.
        elif is_spatial(value) or ('original_width' in result and any(key.endswith('labels') for key in value)):
            size = parse_image_size(result.get('original_width'), result.get('original_height'))
            candidates.append(Region(target, result.get('type', 'point or line'), size, geometry, [value]))
    return [region for regions in regions_by_id.values() for region in regions]


def compute_normalized_box(region: Region, aspect_ratio: float) -> Box | None:
    """Return a region's box in fractions of the upright image, or ``None`` for points, open paths and empty masks.

    Args:
        region: A shape in percentages of the image size, or a mask that covers the image.
        aspect_ratio: The upright image's width divided by its height.
    """
    value = region.values[0]
    if 'rle' in value:
        return compute_brush_box(value['rle'], region.original_size)
    if 'imageDataURL' in value:
        return compute_bitmask_box(value['imageDataURL'])

    def read_lengths(horizontal_key: str, vertical_key: str) -> tuple[float, float]:
        # Rotation requires the same unit on both axes.
        return float(value[horizontal_key]) * aspect_ratio, float(value[vertical_key])

    angle = float(value.get('rotation') or 0)
    if 'points' in value or ('vertices' in value and value.get('closed')):
        points = value['points'] if 'points' in value else _find_vector_extremes(value['vertices'])
        box = enclose_points((float(x) * aspect_ratio, y) for x, y in points)
    elif 'radiusX' in value:
        box = enclose_ellipse(*read_lengths('x', 'y'), *read_lengths('radiusX', 'radiusY'), angle)
    elif 'height' in value:
        box = enclose_corner_rotated_box(*read_lengths('x', 'y'), *read_lengths('width', 'height'), angle)
    else:
        return None
    return box[0] / aspect_ratio / 100, box[1] / 100, box[2] / aspect_ratio / 100, box[3] / 100


def _find_vector_extremes(vertices: list[dict[str, Any]]) -> Iterator[tuple[float, float]]:
    """Yield points with the same bounding box as a closed path of lines and cubic Bézier curves."""
    vertex_by_id = {vertex['id']: vertex for vertex in vertices if 'id' in vertex}
    for index, end in enumerate(vertices):
        yield end['x'], end['y']
        start = vertex_by_id.get(end.get('prevPointId'), vertices[index - 1])
        first_control = start.get('isBezier') and start.get('controlPoint2')
        second_control = end.get('isBezier') and end.get('controlPoint1')
        if not (first_control or second_control):
            continue
        extremes = {}
        for axis in 'xy':
            offset = _IMPLICIT_CONTROL_RATIO * (end[axis] - start[axis])
            first_value = first_control[axis] if first_control else start[axis] + offset
            second_value = second_control[axis] if second_control else end[axis] - offset
            extremes[axis] = find_bezier_extremes(start[axis], first_value, second_value, end[axis])
        yield min(extremes['x']), min(extremes['y'])
        yield max(extremes['x']), max(extremes['y'])
