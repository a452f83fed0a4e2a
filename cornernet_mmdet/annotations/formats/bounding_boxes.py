"""Axis-aligned bounding boxes of other shapes. Boxes are x1, y1, x2, y2, and angles are in degrees, clockwise."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

Box = tuple[float, float, float, float]


def convert_center_to_corners(center_x: float, center_y: float, width: float, height: float) -> Box:
    half_width, half_height = 0.5 * width, 0.5 * height
    return center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height


def enclose_points(points: Iterable[Sequence[float | str]]) -> Box:
    """Return the bounding box of x, y pairs. It is all NaN if any coordinate is NaN."""
    pairs = [(float(x), float(y)) for x, y in points]
    if not pairs:
        raise ValueError('a shape has no points')
    xs, ys = zip(*pairs, strict=True)
    if any(map(math.isnan, xs + ys)):  # min and max do not propagate NaN
        return (math.nan,) * 4
    return min(xs), min(ys), max(xs), max(ys)


def _compute_cos_sin(angle: float) -> tuple[float, float]:
    return math.cos(math.radians(angle)), math.sin(math.radians(angle))


def enclose_rotated_box(box: Sequence[float], angle: float) -> Box:
    """Return the bounding box of ``box`` after a rotation about its center."""
    x1, y1, x2, y2 = box
    if not angle:
        return x1, y1, x2, y2
    cos, sin = _compute_cos_sin(angle)
    width = abs((x2 - x1) * cos) + abs((y2 - y1) * sin)
    height = abs((x2 - x1) * sin) + abs((y2 - y1) * cos)
    return convert_center_to_corners((x1 + x2) / 2, (y1 + y2) / 2, width, height)


def enclose_corner_rotated_box(x: float, y: float, width: float, height: float, angle: float) -> Box:
    """Return the bounding box of a rectangle after a rotation about its top-left corner ``x``, ``y``."""
    cos, sin = _compute_cos_sin(angle)
    offsets = [(dx, dy) for dx in (0, width) for dy in (0, height)]
    return enclose_points((x + dx * cos - dy * sin, y + dx * sin + dy * cos) for dx, dy in offsets)


def enclose_ellipse(center_x: float, center_y: float, radius_x: float, radius_y: float, angle: float = 0) -> Box:
    cos, sin = _compute_cos_sin(angle)
    width = 2 * math.hypot(radius_x * cos, radius_y * sin)
    height = 2 * math.hypot(radius_x * sin, radius_y * cos)
    return convert_center_to_corners(center_x, center_y, width, height)


def find_bezier_extremes(start: float, first_control: float, second_control: float, end: float) -> list[float]:
    """Return one coordinate of a cubic Bézier curve at its endpoints and at its stationary points."""
    curve = Polynomial(
        [
            start,
            3 * (first_control - start),
            3 * (start - 2 * first_control + second_control),
            end - start + 3 * (first_control - second_control),
        ]
    )
    # Without trimming, a leading coefficient that is only rounding error makes the other root inaccurate.
    roots = map(complex, curve.deriv().trim(1e-9).roots())
    return [start, end, *(float(curve(root.real)) for root in roots if 0 < root.real < 1)]


def enclose_mask_runs(runs: NDArray[np.int64], width: int) -> Box | None:
    """Return the bounding box of a run-length encoded mask, or ``None`` if the mask is empty.

    Args:
        runs: ``[N, 2]``, the start and stop index of each run of foreground pixels, in row-major order.
        width: The number of pixels in a row.
    """
    runs = runs[runs[:, 0] < runs[:, 1]]
    if not len(runs):
        return None
    first_rows, first_columns = np.divmod(runs[:, 0], width)
    last_rows, last_columns = np.divmod(runs[:, 1] - 1, width)
    top, bottom = int(first_rows.min()), int(last_rows.max()) + 1
    if (first_rows < last_rows).any():  # a run that wraps to the next row touches both edges
        return 0, top, width, bottom
    return int(first_columns.min()), top, int(last_columns.max()) + 1, bottom
