"""Parsing of the rows of YOLO label files.

After the class id, a row has a box (center x, center y, width, height), a box with keypoints, or polygon vertices, all
as fractions of the image. Ultralytics' ``save_txt`` may append a score and a track id, and CVAT a track id. Rows do
not declare their type, so :class:`RowSampler` infers it from all rows of a split. A pose is a box with keypoints, and a
row's suffix is its score and track id.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..bounding_boxes import Box, convert_center_to_corners, enclose_points

_MAX_COORDINATE = 2  # larger values are pixels or track ids
_IMAGE_TOLERANCE = 0.01  # as a fraction of the image
_KEYPOINT_TOLERANCE = 0.1  # as a fraction of the box
_MIN_KEYPOINT_SCORE = 0.5
_MAX_SAMPLE_ROWS = 100
_MAX_INTERSECTION_VERTICES = 256  # the self-intersection test takes quadratic time
# Rows may be poses if at least _MIN_POSE_RATIO of them have their keypoints inside the box, and at least
# _MIN_IRREGULAR_RATIO of them are implausible as polygons.
_MIN_POSE_RATIO = 0.8
_MIN_IRREGULAR_RATIO = 0.25
_POLYGON_HINT = 'For polygons, add "task: segment" to data.yaml'


@dataclass
class RowFormat:
    """The interpretation of rows with more than four values. Lengths exclude the class id."""

    pose_lengths: set[int] = field(default_factory=set)
    has_score_and_track: bool = False
    errors_by_length: dict[int, str] = field(default_factory=dict)


def parse_box(values: list[float], keypoint_value_count: int, row_format: RowFormat) -> Box:
    """Return the box of one row as x1, y1, x2, y2 in fractions of the image size.

    Args:
        values: The row without its class id.
        keypoint_value_count: The product of ``kpt_shape``, or 0 without one.
        row_format: The result of :meth:`RowSampler.infer_format`.

    Raises:
        ValueError: If the row is malformed or ambiguous.
    """
    if len(values) == 4 and max(values) <= _MAX_COORDINATE:  # fast path for a plain box
        return convert_center_to_corners(*values)
    if len(values) == 4 or len(values) in row_format.pose_lengths:
        coordinates = values[:4]
    elif keypoint_value_count:
        pose_length = 4 + keypoint_value_count
        if len(values) < pose_length or not _is_suffix(values[pose_length:]):
            raise ValueError(f'kpt_shape requires {1 + pose_length} numbers in each row, got {1 + len(values)}')
        coordinates = values[:4]
    elif _has_visibility_flags(values):
        raise ValueError('the row appears to have keypoints, but there is no kpt_shape in data.yaml')
    elif len(values) in row_format.errors_by_length:
        raise ValueError(row_format.errors_by_length[len(values)])
    else:
        coordinates = _strip_suffix(values, row_format.has_score_and_track)

    if len(coordinates) < 4 or len(coordinates) % 2:
        raise ValueError(
            'expected a class, then x, y, width and height or a polygon, then optionally a score from 0 to 1 and an '
            f'integer track id; got {1 + len(values)} numbers'
        )
    if max(coordinates) > _MAX_COORDINATE:
        raise ValueError(f'coordinates must be fractions of the image size, not pixels; got {max(coordinates):g}')
    if len(coordinates) > 4:
        return enclose_points(zip(coordinates[0::2], coordinates[1::2], strict=True))
    if len(values) == 5 and not values[4].is_integer() and not _has_leading_box(values):
        raise ValueError('the score may be first or last: x, y, width and height exceed the image. Remove the score')
    return convert_center_to_corners(*coordinates)


class RowSampler:
    """A bounded sample of a split's rows for each row length, from which the ``RowFormat`` is inferred."""

    def __init__(self) -> None:
        self._row_counts: Counter[int] = Counter()
        self._samples: dict[int, list[list[float]]] = defaultdict(list)
        self._has_score_and_track = False

    def add_row(self, values: list[float]) -> None:
        """Add a row, given without its class id."""
        if len(values) < 6 or not all(map(math.isfinite, values)):
            return
        self._row_counts[len(values)] += 1
        if self._row_counts[len(values)] <= _MAX_SAMPLE_ROWS:
            self._samples[len(values)].append(values)
        if len(values) - len(_strip_suffix(values, False)) == 2 and not _has_visibility_flags(values):
            self._has_score_and_track = True

    def infer_format(self, has_polygons: bool) -> RowFormat:
        """Infer the format. ``has_polygons`` is whether the dataset declares polygons, which resolves all ambiguity."""
        row_format = RowFormat(has_score_and_track=self._has_score_and_track)
        if has_polygons:
            return row_format
        all_rows = [row for rows in self._samples.values() for row in rows]
        may_have_tracks = not self._has_score_and_track and all(_is_suffix(row[-2:]) for row in all_rows)
        for length, rows in self._samples.items():
            are_possible_poses = sum(map(_is_possible_pose, rows)) >= _MIN_POSE_RATIO * len(rows)
            # Polygons vary in length, so a rare length that fits another interpretation is a coincidence.
            is_common = 2 * self._row_counts[length] >= self._row_counts.total()
            if are_possible_poses and any(map(_has_visibility_flags, rows)):
                row_format.pose_lengths.add(length)
            elif is_common and are_possible_poses and self._has_irregular_polygons(rows):
                row_format.errors_by_length[length] = (
                    f'the row could be a polygon, or a box with keypoints, as there is no kpt_shape. {_POLYGON_HINT}; '
                    'for keypoints, add kpt_shape'
                )
            elif (may_have_tracks and any(map(_is_ambiguous_with_track_one, rows))) or (
                is_common and length == 6 and not self._has_score_and_track and all(map(_is_possible_tracked_box, rows))
            ):
                row_format.errors_by_length[length] = (
                    f'the last two numbers could be a polygon vertex, or a score and a track id. {_POLYGON_HINT}; '
                    'otherwise remove them'
                )
            elif length % 2 and not self._has_odd_majority() and not all(row[-1].is_integer() for row in rows):
                row_format.errors_by_length[length] = (
                    'the last number could be a score, or a polygon vertex without its y. Remove or complete it'
                )
        return row_format

    def _has_odd_majority(self) -> bool:
        """Return whether most rows have an odd length."""
        return 2 * sum(count for length, count in self._row_counts.items() if length % 2) > self._row_counts.total()

    def _has_irregular_polygons(self, rows: list[list[float]]) -> bool:
        if len(rows[0]) == 7 and all(row[-1] in (0, 1, 2) for row in rows):  # one keypoint, or a tracked triangle
            return True
        polygons = (_strip_suffix(row, self._has_score_and_track) for row in rows)
        return sum(map(_is_irregular_polygon, polygons)) >= _MIN_IRREGULAR_RATIO * len(rows)


def _is_suffix(values: list[float]) -> bool:
    """Return whether ``values`` is empty, a score, a track id, or a score and a track id."""
    match values:
        case []:
            return True
        case [value]:
            return 0 <= value <= 1 or value.is_integer()
        case [score, track_id]:
            return 0 <= score <= 1 and track_id.is_integer()
    return False


def _strip_suffix(values: list[float], has_score_and_track: bool) -> list[float]:
    """Remove a trailing score and track id from a box or polygon. Track ids below 2 are also valid coordinates."""
    if len(values) % 2:
        return values[:-1] if _is_suffix(values[-1:]) else values
    if len(values) > 4 and (has_score_and_track or values[-1] >= _MAX_COORDINATE) and _is_suffix(values[-2:]):
        return values[:-2]
    return values


def _is_ambiguous_with_track_one(values: list[float]) -> bool:
    """Return whether the row could end in a score and the track id 1, and would then have another box."""
    if len(values) % 2 or values[-1] != 1:
        return False
    if len(values) == 6:
        return _has_leading_box(values)
    return max(values[1:-2:2]) < 1 or not min(values[0:-2:2]) <= values[-2] <= max(values[0:-2:2])


def _is_possible_tracked_box(values: list[float]) -> bool:
    """Return whether six values can be a box followed by a score and a track id, in either order."""
    has_suffix = _is_suffix(values[4:]) or _is_suffix(values[:3:-1])
    return has_suffix and _has_leading_box(values)


def _has_leading_box(values: list[float]) -> bool:
    box = convert_center_to_corners(*values[:4])
    return min(values[2:4]) > 0 and min(box) >= -_IMAGE_TOLERANCE and max(box) <= 1 + _IMAGE_TOLERANCE


def _is_inside_box(values: list[float], x: float, y: float, tolerance: float) -> bool:
    center_x, center_y, width, height = values[:4]
    return abs(x - center_x) <= (0.5 + tolerance) * width and abs(y - center_y) <= (0.5 + tolerance) * height


def _iterate_keypoint_values(values: list[float], dimension_count: int) -> Iterator[list[float]]:
    """Yield the values between the box and each possible suffix, if they form complete keypoints."""
    for end in range(len(values), max(len(values) - 3, 4), -1):
        if (end - 4) % dimension_count == 0 and _is_suffix(values[end:]):
            yield values[4:end]


def _has_visibility_flags(values: list[float]) -> bool:
    """Return whether the row has several keypoints with COCO's visibility flags, which rules out a polygon."""
    if 2 not in values:
        return False
    flag_lists = (keypoints[2::3] for keypoints in _iterate_keypoint_values(values, 3))
    return any(len(flags) > 1 and 2 in flags and set(flags) <= {0, 1, 2} for flags in flag_lists)


def _is_possible_pose(values: list[float]) -> bool:
    """Return whether the row can be a box inside the image, followed by keypoints inside that box."""
    if not _has_leading_box(values):
        return False
    point_lists = [
        list(zip(keypoints[0::2], keypoints[1::2], strict=True)) for keypoints in _iterate_keypoint_values(values, 2)
    ]
    for keypoints in _iterate_keypoint_values(values, 3):
        triples = list(zip(keypoints[0::3], keypoints[1::3], keypoints[2::3], strict=True))
        visible_points = [(x, y) for x, y, visibility in triples if visibility >= _MIN_KEYPOINT_SCORE]
        if set(keypoints[2::3]) <= {0, 1, 2} or (len(triples) > 1 and len(visible_points) > 1):
            point_lists.append(visible_points)
    # 0, 0 marks a missing keypoint.
    return any(
        all(_is_inside_box(values, x, y, _KEYPOINT_TOLERANCE) for x, y in points if x or y) for points in point_lists
    )


def _is_irregular_polygon(values: list[float]) -> bool:
    """Return whether the vertices suggest a pose: the second (width, height) is an outlier, or edges intersect."""
    if len(values) < 6 or len(values) % 2:
        return False
    vertices = np.array(values).reshape(-1, 2)
    if len(vertices) == 4 and np.allclose(vertices[0] + vertices[2], vertices[1] + vertices[3], atol=0.002):
        return False  # an oriented box
    if not _is_inside_box(values, values[2], values[3], tolerance=0) or not vertices[2:].any(1).all():
        return True
    vertices = vertices[:_MAX_INTERSECTION_VERTICES]
    edges = np.roll(vertices, -1, 0) - vertices
    offsets = vertices[None] - vertices[:, None]  # [edge, vertex, 2]
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]
    straddles = sides * np.roll(sides, -1, 1) < 0  # [i, j]: the ends of edge j are on opposite sides of edge i
    return bool((straddles & straddles.T).any())
