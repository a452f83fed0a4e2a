"""Conversion of the box columns of a CSV file to x1, y1, x2, y2, including inference of their unit and order."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ....utils.errors import InputError
from ..image_annotation import ImageAnnotation
from ..table_builder import read_upright_size

#: Coordinates up to this value are normalized. Rounding and imprecise boxes can make them slightly larger than 1.
MAX_NORMALIZED_COORDINATE = 1.5
# A form of a `bbox` column is possible if it makes this fraction of the boxes well formed and inside the image.
_MIN_VALID_BOX_RATIO = 0.95
_IMAGE_TOLERANCE = 0.01  # as a fraction of the image size
# A packed column holds all four values of a box in one cell.
_PACKED_FORMS = dict(xywh='x, y, width, height', xyxy='x1, y1, x2, y2', cxcywh='center x, center y, width, height')


@dataclass(slots=True)
class RawBox:
    """The values of one box, before their unit and order are known."""

    annotation: ImageAnnotation
    line_number: int
    class_name: str
    values: list[float]
    is_crowd: bool = False


def split_packed_boxes(cell: str) -> list[list[str]]:
    """Split a cell into four values per box: ``[1, 2, 3, 4]``, ``[[1, 2, 3, 4], ...]`` or ``1 2 3 4;...``."""
    groups = [re.findall(r'[^\s,\[(]+', group) for group in re.split(r'[;\])]', cell)]
    groups = [group for group in groups if group]
    if len(groups) > 1 and sum(map(len, groups)) == 4:  # 1;2;3;4 or (1, 2), (3, 4)
        return [[value for group in groups for value in group]]
    if any(len(group) != 4 for group in groups):
        raise ValueError(f'expected four numbers for each box, got {cell[:80]!r}')
    return groups


def add_boxes(file: Path, box_form: tuple[str, ...], raw_boxes: Sequence[RawBox]) -> None:
    """Convert the boxes of tables with the same columns, and add them to their annotations, which need a ``path``."""
    if not raw_boxes:
        return
    values = np.array([box.values for box in raw_boxes], np.float64)
    is_normalized = bool(values[np.isfinite(values)].max(initial=0) <= MAX_NORMALIZED_COORDINATE)
    if box_form == ('bbox',):
        box_form = (_infer_packed_form(file, raw_boxes, values, is_normalized),)
    if is_normalized and box_form[0] == 'x':
        raise InputError(
            f'{file}: the normalized columns x and y could be the center or the corner. Name them cx and cy, '
            'or x1 and y1.'
        )
    if 'w' in box_form and not is_normalized:
        _check_size_columns(file, raw_boxes)
    convert_to_corners = _select_conversion(box_form)
    is_reversed = (values[:, 2:4] < values[:, :2]).any(1)
    if convert_to_corners is _keep_corners and is_reversed.sum() > max(len(values) / 2, 1):
        raise InputError(
            f'{file}: {is_reversed.sum()} of {len(values)} boxes have x2 < x1 or y2 < y1. If those columns are the '
            'width and height, name them w and h.'
        )
    for raw_box, corners in zip(raw_boxes, convert_to_corners(values).tolist(), strict=True):
        raw_box.annotation.is_normalized = is_normalized
        raw_box.annotation.add_box(raw_box.class_name, tuple(corners), is_crowd=raw_box.is_crowd)


def _check_size_columns(file: Path, raw_boxes: Sequence[RawBox]) -> None:
    """Reject width and height columns that hold the image size, which means that the box size is in other columns."""
    for box in raw_boxes:
        if sorted(box.values[2:]) != sorted(read_upright_size(box.annotation.path) or ()):
            return
    for box in raw_boxes:
        x, y, width, height = box.values
        if (x, y) not in ((0, 0), (1, 1), (width / 2, height / 2)):  # such a box does cover its image
            raise InputError(
                f"{file}, line {box.line_number}: the box's size {width:g}x{height:g} is the image's size, as in every "
                "row. Name the columns with the box's size bbox_width and bbox_height."
            )


def _keep_corners(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return values


def _convert_xywh(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.hstack([values[:, :2], values[:, :2] + values[:, 2:]])


def _convert_cxcywh(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.hstack([values[:, :2] - values[:, 2:] / 2, values[:, :2] + values[:, 2:] / 2])


def _enclose_vertices(values: NDArray[np.float64]) -> NDArray[np.float64]:
    vertices = values.reshape(len(values), -1, 2)
    return np.hstack([vertices.min(1), vertices.max(1)])


def _select_conversion(box_form: tuple[str, ...]) -> Callable[[NDArray[np.float64]], NDArray[np.float64]]:
    """Return the function that converts ``[N, 4]`` or ``[N, 8]`` column values to ``[N, 4]`` boxes x1, y1, x2, y2."""
    if len(box_form) == 8:
        return _enclose_vertices
    if box_form[0] in ('cx', 'cxcywh'):
        return _convert_cxcywh
    if 'w' in box_form or box_form[0] == 'xywh':
        return _convert_xywh
    return _keep_corners


def _infer_packed_form(
    file: Path, raw_boxes: Sequence[RawBox], values: NDArray[np.float64], is_normalized: bool
) -> str:
    """Return the only key of ``_PACKED_FORMS`` under which the boxes of a ``bbox`` column fit their images."""

    def is_form_possible(form: str, image_sizes: NDArray[np.float64]) -> bool:
        boxes = _select_conversion((form,))(values)
        margins = _IMAGE_TOLERANCE * image_sizes
        is_inside = (boxes[:, :2] >= -margins) & (boxes[:, 2:] <= image_sizes + margins)
        return bool((is_inside & (boxes[:, 2:] > boxes[:, :2])).all(1).mean() >= _MIN_VALID_BOX_RATIO)

    if is_normalized:
        forms = [form for form in _PACKED_FORMS if is_form_possible(form, np.ones(2))]
    elif not is_form_possible('xyxy', np.full(2, np.inf)):
        forms = ['xywh']  # in pixels, x and y are the top-left corner, as in `x,y,w,h` columns
    else:
        size_by_path = {path: read_upright_size(path) for path in {box.annotation.path for box in raw_boxes}}
        image_sizes = np.array([size_by_path[box.annotation.path] or (np.inf, np.inf) for box in raw_boxes], np.float64)
        forms = [form for form in ('xywh', 'xyxy') if is_form_possible(form, image_sizes)] or ['xywh', 'xyxy']
    if len(forms) == 1:
        return forms[0]
    forms = forms or list(_PACKED_FORMS)
    interpretations = ' or '.join(f'[{_PACKED_FORMS[form]}]' for form in forms)
    column_names = ' or '.join(f'bbox_{form}' for form in forms)
    raise InputError(
        f'{file}, line {raw_boxes[0].line_number}: the box {raw_boxes[0].values} could be {interpretations}, and the '
        f'other rows do not resolve the ambiguity. Rename the column to {column_names}.'
    )
