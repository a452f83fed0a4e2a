"""Parsing of a CSV file into a header and rows. Each recognized column has a role, such as ``image`` or ``x1``."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ....image_io.decoding import IMAGE_SUFFIXES
from ....utils.errors import InputError

_DELIMITERS = ',;\t'
_MAX_TITLE_ROWS = 20
_MIN_ROW_DELIMITERS = 4
_BOX_QUALIFIERS = ('bbox', 'box', 'bb', 'bndbox', 'boundingbox', 'rect', 'roi', 'region', 'object', 'obj')
_IMAGE_QUALIFIERS = ('image', 'img', 'im', 'frame', 'original', 'orig', 'photo', 'picture')
# The column names of each role in order of preference, in the form that `normalize_name` returns.
_COORDINATE_NAMES = dict(
    x0='x0',
    y0='y0',
    x1='x1 xmin minx xtl tlx left xleft xstart startx',
    y1='y1 ymin miny ytl tly top ytop ystart starty',
    x2='x2 xmax maxx xbr brx right xright xend endx',
    y2='y2 ymax maxy ybr bry bottom ybottom yend endy',
    x3='x3',
    y3='y3',
    x4='x4',
    y4='y4',
    cx='cx xc xcenter centerx xcentre centrex',
    cy='cy yc ycenter centery ycentre centrey',
    x='x',
    y='y',
    w='w width',
    h='h height',
    angle='rotation angle theta',
)
_NON_COORDINATE_NAMES = dict(
    image='filename imagename imagepath filepath imagefile imgname imgpath file image img path imageid',
    class_name='classname labelname categoryname class category label name classid categoryid labelid',
    split='split subset set',
    crowd='iscrowd isgroupof crowd ignore',
    xywh='bboxxywh boxxywh xywh',
    xyxy='bboxxyxy boxxyxy xyxy',
    cxcywh='bboxcxcywh boxcxcywh cxcywh',
    bbox='bbox box boundingbox bboxes boxes boxesstring',
    via_shape='regionshapeattributes',
    via_attributes='regionattributes',
)
#: The combinations of roles that define a box, in order of preference.
BOX_FORMS = (
    ('x1', 'y1', 'x2', 'y2', 'x3', 'y3', 'x4', 'y4'),
    ('x0', 'y0', 'x1', 'y1', 'x2', 'y2', 'x3', 'y3'),
    ('x1', 'y1', 'x2', 'y2'),
    ('x0', 'y0', 'x1', 'y1'),
    ('x1', 'y1', 'w', 'h'),
    ('cx', 'cy', 'w', 'h'),
    ('x', 'y', 'w', 'h'),
    ('x0', 'y0', 'w', 'h'),
    ('xywh',),
    ('xyxy',),
    ('cxcywh',),
    ('bbox',),
    ('via_shape',),
)


def _add_qualifiers(qualifiers: tuple[str, ...], names: str) -> list[str]:
    """Return each of the space-separated ``names`` with each qualifier as a prefix and as a suffix."""
    pairs = itertools.product(qualifiers, names.split())
    return [spelling for qualifier, name in pairs for spelling in (qualifier + name, name + qualifier)]


_NAMES_BY_ROLE = {
    **{role: [*_add_qualifiers(_BOX_QUALIFIERS, names), *names.split()] for role, names in _COORDINATE_NAMES.items()},
    **{role: names.split() for role, names in _NON_COORDINATE_NAMES.items()},
    # A plain `width` is the image's if another column is the box's.
    'image_width': [*_add_qualifiers(_IMAGE_QUALIFIERS, 'width w'), 'width'],
    'image_height': [*_add_qualifiers(_IMAGE_QUALIFIERS, 'height h'), 'height'],
}


@dataclass
class Header:
    delimiter: str
    title_row_count: int  # the number of rows above the header
    names: list[str]
    columns: dict[str, int]  # role -> column index

    @property
    def box_form(self) -> tuple[str, ...]:
        """The first item of ``BOX_FORMS`` whose roles all have columns; empty if the table has no boxes."""
        return next((form for form in BOX_FORMS if set(form) <= self.columns.keys()), ())

    @property
    def unknown_columns(self) -> list[int]:
        """The indices of the named columns that match no role."""
        return [index for index, name in enumerate(self.names) if name.strip() and not match_columns([name])]


class Row(NamedTuple):
    line_number: int
    cells: list[str]  # stripped; as many as the header has


def normalize_name(name: str) -> str:
    """Return a column name in lower case, without separators or a pixel unit."""
    return re.sub(r'[^a-z0-9]|(?<![a-z])(px|pixels?)\b', '', name.lower())


def match_columns(names: list[str]) -> dict[str, int]:
    """Return the column index of each role that occurs in ``names``. A column has at most one role."""
    index_by_name = {normalize_name(name): index for index, name in reversed(list(enumerate(names)))}
    columns = {}
    for role, spellings in _NAMES_BY_ROLE.items():
        if spelling := next((name for name in spellings if name in index_by_name), None):
            columns[role] = index_by_name.pop(spelling)
    return columns


def find_header(text: str) -> Header | None:
    """Return the first of the top rows that has image and box columns, or else the first with an image column."""
    boxless_header = None
    for header in parse_top_rows(text):
        if 'image' in header.columns:
            if header.box_form:
                return header
            boxless_header = boxless_header or header
    return boxless_header


def parse_top_rows(text: str) -> Iterator[Header]:
    """Yield each of the top rows as a candidate header, once for each delimiter."""
    top_text = ''.join(itertools.islice(io.StringIO(text, newline=None), _MAX_TITLE_ROWS))[: csv.field_size_limit()]
    for delimiter in _DELIMITERS:
        for index, names in enumerate(csv.reader(io.StringIO(top_text), delimiter=delimiter, skipinitialspace=True)):
            yield Header(delimiter, index, names, match_columns(names))


def read_rows(file: Path, text: str, header: Header) -> Iterator[Row]:
    """Yield the rows below the header, without empty rows and repetitions of the header."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=header.delimiter, skipinitialspace=True)
    column_count = len(header.names)
    image_column = header.columns['image']
    image_column_name = header.names[image_column].strip().lower()
    line_number = 1
    try:
        for row_index, raw_cells in enumerate(reader):
            cells = [cell.strip() for cell in raw_cells]
            if reader.line_num > line_number and row_index > header.title_row_count:
                _check_multiline_cells(f'{file}, line {line_number}', cells, header)
            if row_index > header.title_row_count and any(cells):
                if any(cells[column_count:]):
                    raise InputError(
                        f'{file}, line {line_number}: the row has {len(cells)} cells, but the header has '
                        f'{column_count}.'
                    )
                cells += [''] * (column_count - len(cells))
                if cells[image_column].lstrip('\ufeff').lower() != image_column_name or any(map(str.isdecimal, cells)):
                    yield Row(line_number, cells)
                elif match_columns(cells) != header.columns:
                    raise InputError(f'{file}, line {line_number}: this header has different columns than the first.')
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f'{file}, line {line_number}: {error}. Check that each quote is closed.') from None


def _check_multiline_cells(location: str, cells: list[str], header: Header) -> None:
    """Reject a multiline cell whose lines look like rows, which means that its closing quote is missing."""
    box_columns = {header.columns[role] for role in header.box_form}
    for index, cell in enumerate(cells):
        for line in cell.split('\n')[1:]:
            fields = line.lower().split(header.delimiter)
            has_row_length = len(fields) >= min(len(header.names), _MIN_ROW_DELIMITERS + 1) and index not in box_columns
            has_image_name = any(field.strip(' "').endswith(IMAGE_SUFFIXES) and ' ' not in field for field in fields)
            if has_row_length or has_image_name:
                raise InputError(
                    f'{location}: the quote in column {index + 1} is not closed on this line, so its value would '
                    f'include the row {line[:80]!r}. Close the quote.'
                )


def parse_flag(text: str) -> bool | None:
    """Parse a boolean cell, in which blank means false. Return ``None`` if ``text`` is not a boolean."""
    if text.lower() in ('1', '1.0', 'true', 'yes', 'y', 't', 'x', 'wahr', 'vrai'):
        return True
    if text.lower() in ('', '0', '0.0', 'false', 'no', 'n', 'f', 'falsch', 'faux'):
        return False
    return None
