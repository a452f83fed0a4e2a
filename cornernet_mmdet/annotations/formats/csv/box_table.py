"""Parsing of a CSV file with box columns into per-image annotations and raw boxes."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ....utils.errors import InputError, format_items
from ...annotation_table import normalize_class_name
from ..image_annotation import ImageAnnotation
from ..parsing import parse_image_size, wrap_parse_errors
from ..splits.names import tokenize_name
from .boxes import MAX_NORMALIZED_COORDINATE, RawBox, split_packed_boxes
from .number_format import infer_number_format
from .split_columns import SplitColumns
from .table import Header, Row, normalize_name, parse_flag, read_rows
from .via import parse_via_class, parse_via_shape

_DEFAULT_CLASS = 'object'
# Columns that cannot be the class, in the form that `normalize_name` returns.
_METADATA_COLUMNS = (
    *('', 'id', 'index', 'unnamed0', 'score', 'confidence', 'area', 'domain'),
    *('filesize', 'fileattributes', 'regioncount', 'regionid'),
)
_EMPTY_CELLS = frozenset({'', 'nan', 'na', 'n/a', 'null', 'none', '-', '[]', '{}', 'no_box'})
# Class names that mark an image as having no objects, if the row has no box or a placeholder box.
_BACKGROUND_CLASS = re.compile(
    r'(no|non|not|without)[ _-].*|no(finding|object|defect)s?|nothing|background|negative|empty|normal|healthy|good|ok',
    re.IGNORECASE,
)
_PLACEHOLDER_COORDINATES = frozenset({-1, 0, 1})
_SIZE_TOLERANCE = 2  # pixels


class BoxTable:
    """One parsed file.

    ``annotations`` have no boxes yet. ``add_boxes`` adds ``raw_boxes`` to them once the images are located, because
    the form of a ``bbox`` column is inferred from the image sizes.
    """

    def __init__(self, file: Path, text: str, header: Header) -> None:
        self.file = file
        self.header = header
        self.box_form = header.box_form
        self.raw_boxes: list[RawBox] = []
        #: The first line number of each class name that marks an image as background.
        self.background_classes: dict[str, int] = {}
        self._box_columns = [header.columns[role] for role in self.box_form]
        self._is_packed = len(self.box_form) == 1
        rows = list(read_rows(file, text, header))
        split_columns = SplitColumns(file, header, rows)
        self._check_unknown_columns(split_columns.indices)
        coordinate_cells = []
        if not self._is_packed:
            coordinate_cells = [row.cells[index] for row in rows for index in self._box_columns]
        self._number_format = infer_number_format(coordinate_cells)

        annotation_by_key: dict[tuple[str, str], ImageAnnotation] = {}
        box_rows = []
        for row, (declared_split, tags) in zip(rows, split_columns.parse_rows(), strict=True):
            with wrap_parse_errors(f'{file}, line {row.line_number}'):
                image = self._get_cell(row, 'image')
                if not image:
                    raise ValueError(f'the image column {self._get_column_name("image")!r} is empty')
                key = image, declared_split
                if key not in annotation_by_key:
                    annotation_by_key[key] = ImageAnnotation(image, file=file, declared_split=declared_split)
                annotation = annotation_by_key[key]
                annotation.split_tags += tuple(tag for tag in tags if tag not in annotation.split_tags)
                if not all(annotation.size):
                    annotation.size = self._parse_size(row, 'image_width', 'image_height')
                for raw_box in self._parse_boxes(row, annotation):
                    self.raw_boxes.append(raw_box)
                    box_rows.append(row)
        self.annotations = list(annotation_by_key.values())
        if 'w' in self.box_form:
            self._check_box_width_column()
        else:
            self._infer_image_sizes(box_rows)

    def _get_cell(self, row: Row, role: str) -> str:
        return row.cells[self.header.columns[role]] if role in self.header.columns else ''

    def _get_column_name(self, role: str) -> str:
        return self.header.names[self.header.columns[role]]

    def _parse_size(self, row: Row, width_role: str, height_role: str) -> tuple[int, int]:
        return parse_image_size(self._get_cell(row, width_role), self._get_cell(row, height_role))

    def _check_unknown_columns(self, split_column_indices: list[int]) -> None:
        """Reject unknown columns that may hold the class or the box size."""
        names = [self.header.names[index] for index in self.header.unknown_columns if index not in split_column_indices]
        names = [name for name in names if normalize_name(name) not in _METADATA_COLUMNS]
        if names and not {'class_name', 'via_attributes'} & self.header.columns.keys():
            # Otherwise all objects would silently have the default class.
            raise InputError(
                f'{self.file} has no column "class". Rename one of {format_items(names)} to "class", or remove them.'
            )
        width_names = [name for name in names if {'w', 'width'} & set(tokenize_name(name))]
        height_names = [name for name in names if {'h', 'height'} & set(tokenize_name(name))]
        if 'w' in self.box_form and width_names and height_names:
            width_name = self._get_column_name('w')
            if normalize_name(width_name) in ('w', 'width') and 'image_width' not in self.header.columns:
                raise InputError(
                    f'{self.file}: the box width could be the column {width_name!r} or {width_names[0]!r}. Name the '
                    'box size columns bbox_width and bbox_height.'
                )

    def _parse_boxes(self, row: Row, annotation: ImageAnnotation) -> Iterator[RawBox]:
        class_name = self._get_cell(row, 'class_name')
        cells = [row.cells[index] for index in self._box_columns]
        # Only the first two cells are tested, because some tables fill w and h of an empty row with the image size.
        if all(cell.lower() in _EMPTY_CELLS for cell in cells[:2]):
            if class_name.lower() in _EMPTY_CELLS:
                return
            if _BACKGROUND_CLASS.fullmatch(class_name):
                self.background_classes.setdefault(normalize_class_name(class_name), row.line_number)
                return
            if not cells[0]:
                raise ValueError(_describe_missing_box(class_name))
        if self.box_form == ('via_shape',):
            yield from self._parse_via_region(row, annotation)
            return

        class_name = normalize_class_name(class_name) if 'class_name' in self.header.columns else _DEFAULT_CLASS
        angle = self._get_cell(row, 'angle')
        if 'cx' in self.box_form and angle.strip('-0.,'):
            raise ValueError(
                f'the angle {angle!r} could be in degrees or radians, in either direction. Specify the corners as '
                'x1, y1 to x4, y4, or rename that column if the box is axis-aligned'
            )
        is_crowd = bool(parse_flag(self._get_cell(row, 'crowd')))
        cells_by_box = split_packed_boxes(cells[0]) if self._is_packed else [cells]
        for box_cells in cells_by_box:
            values = list(map(self._number_format.parse_number, box_cells))
            if not (_PLACEHOLDER_COORDINATES.issuperset(values) and _BACKGROUND_CLASS.fullmatch(class_name)):
                yield RawBox(annotation, row.line_number, class_name, values, is_crowd)

    def _parse_via_region(self, row: Row, annotation: ImageAnnotation) -> Iterator[RawBox]:
        shape = json.loads(self._get_cell(row, 'via_shape'))
        box = parse_via_shape(shape)
        if box is None:
            annotation.skip_shape(shape['name'])
            return
        via_class = parse_via_class(self._get_cell(row, 'via_attributes'))
        class_name = _DEFAULT_CLASS if via_class is None else normalize_class_name(via_class)
        yield RawBox(annotation, row.line_number, class_name, list(box))

    def _check_box_width_column(self) -> None:
        """Reject a table in which the columns of the box width and the image width appear to be swapped."""
        boxes = self.raw_boxes
        if boxes and all(all(box.annotation.size) and box.values[2] > box.annotation.size[0] for box in boxes):
            raise InputError(
                f'{self.file}: {self._get_column_name("w")!r} is read as the box width and '
                f'{self._get_column_name("image_width")!r} as the image width, but the box is larger in every row. '
                'Name the columns bbox_width and image_width.'
            )

    def _infer_image_sizes(self, box_rows: list[Row]) -> None:
        """Use the ``w`` and ``h`` columns, which the box form does not need, as image sizes unless they fit the boxes.

        ``box_rows`` is parallel to ``raw_boxes``.
        """
        if not all(self._get_cell(row, 'w').isdecimal() and self._get_cell(row, 'h').isdecimal() for row in box_rows):
            return
        if all(max(box.values) <= MAX_NORMALIZED_COORDINATE for box in self.raw_boxes):  # independent of the size
            return

        def has_box_width(box: RawBox, row: Row) -> bool:
            width = float(self._get_cell(row, 'w'))
            box_widths = [abs(box.values[2] - box.values[0])]
            if self._is_packed:
                box_widths.append(box.values[2])
            return any(abs(width - box_width) <= _SIZE_TOLERANCE for box_width in box_widths)

        if all(map(has_box_width, self.raw_boxes, box_rows)):
            return
        with wrap_parse_errors(self.file):
            for box, row in zip(self.raw_boxes, box_rows, strict=True):
                if not all(box.annotation.size):
                    box.annotation.size = self._parse_size(row, 'w', 'h')


def check_background_classes(tables: Sequence[BoxTable]) -> None:
    """Reject a row without a box whose class name, such as ``no helmet``, has a box in any other row."""
    object_classes = {box.class_name for table in tables for box in table.raw_boxes}
    for table in tables:
        for name, line_number in table.background_classes.items():
            if name in object_classes:
                raise InputError(f'{table.file}, line {line_number}: {_describe_missing_box(name)}')


def _describe_missing_box(class_name: str) -> str:
    return (
        f'a coordinate is missing. The row could be a {class_name!r} without its box, or an image without objects. '
        'Add the box, or clear the class cell.'
    )
