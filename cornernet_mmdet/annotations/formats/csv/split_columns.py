"""Extraction of split evidence from the columns of a CSV file."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ....utils.errors import InputError
from ..parsing import wrap_parse_errors
from ..splits.names import (
    FLAG_PREFIXES,
    SPLIT_FIELD_WORDS,
    is_batch_name,
    is_dev_name,
    parse_declared_split,
    parse_split_name,
    tokenize_name,
)
from ..user_fields import SplitFields
from .table import Header, Row, parse_flag


class SplitColumns:
    """The columns of one table that mark splits.

    A declared column holds only splits (``split``), a tag column may hold splits or other values (``dataset``), and a
    flag column holds booleans for one split (``is_val``).
    """

    def __init__(self, file: Path, header: Header, rows: Sequence[Row]) -> None:
        self._file = file
        self._header = header
        self._rows = rows
        self._declared_columns = [header.columns['split']] if 'split' in header.columns else []
        self._tag_columns: list[int] = []
        self._flag_columns: dict[int, str] = {}
        for index in header.unknown_columns:
            self._classify_column(index)
        self.indices = [*self._declared_columns, *self._tag_columns, *self._flag_columns]
        # `assign_splits` accepts a constant unknown value if the other tables have it too.
        declared_values = {row.cells[index] for row in rows for index in self._declared_columns}
        self._batch_name = ''
        if len(declared_values) == 1 and is_batch_name(value := declared_values.pop()):
            self._batch_name = value
        self._cache: dict[tuple[str, ...], SplitFields] = {}

    def parse_rows(self) -> list[SplitFields]:
        """Return the evidence of each row.

        A blank split is filled from the image's other rows, as is needed below a merged spreadsheet cell.
        """
        if not self.indices:
            return [SplitFields()] * len(self._rows)
        row_fields = [self._get_row_fields(row) for row in self._rows]
        images = [row.cells[self._header.columns['image']] for row in self._rows]
        splits_by_image = defaultdict(set)
        for image, fields in zip(images, row_fields, strict=True):
            if fields.declared_split:
                splits_by_image[image].add(fields.declared_split)
        for index, image in enumerate(images):
            if not row_fields[index].declared_split and len(splits_by_image[image]) == 1:
                row_fields[index] = row_fields[index]._replace(declared_split=next(iter(splits_by_image[image])))
        return row_fields

    def _classify_column(self, index: int) -> None:
        words = tokenize_name(self._header.names[index])
        values = {row.cells[index] for row in self._rows}
        flag_name = parse_split_name(' '.join(word for word in words if word not in FLAG_PREFIXES))
        if flag_name and flag_name.is_exact and None not in map(parse_flag, values):
            # If `is_valid` is true in every row, it means that the annotations are valid.
            if 'valid' not in words or not all(map(parse_flag, values)):
                self._check_flag_column(index)
                self._flag_columns[index] = flag_name.split
            return
        split_names = [parse_split_name(value) for value in values if value[:1].isalpha()]
        splits = {split_name.split for split_name in split_names if split_name and split_name.is_exact}
        if SPLIT_FIELD_WORDS.isdisjoint(words):
            if 'train' in splits and len(splits) > 1:
                self._tag_columns.append(index)
        elif any(value.lower() in ('train', 'training') for value in values):
            self._declared_columns.append(index)
        else:
            self._tag_columns.append(index)

    def _check_flag_column(self, index: int) -> None:
        flag_by_image: dict[str, bool | None] = {}
        for line_number, cells in self._rows:
            image, flag = cells[self._header.columns['image']], parse_flag(cells[index])
            if flag_by_image.setdefault(image, flag) != flag:
                raise InputError(
                    f'{self._file}, line {line_number}: the column {self._header.names[index]!r} differs between the '
                    f'rows of {image!r}, so it could mark a split or individual boxes. Rename the column, or '
                    'use one value for each image.'
                )

    def _get_row_fields(self, row: Row) -> SplitFields:
        key = tuple(row.cells[index] for index in self.indices)
        if key not in self._cache:
            with wrap_parse_errors(f'{self._file}, line {row.line_number}'):
                self._cache[key] = self._parse_row(row.cells)
        return self._cache[key]

    def _parse_row(self, cells: list[str]) -> SplitFields:
        splits = []
        if not self._batch_name:
            splits += [parse_declared_split(cells[index]) for index in self._declared_columns]
        splits += [split for index, split in self._flag_columns.items() if parse_flag(cells[index])]
        tags = []
        for index in self._tag_columns:
            value = cells[index]
            split_name = parse_split_name(os.path.basename(value))
            if split_name and split_name.is_exact and not is_dev_name(value):
                splits.append(split_name.split)
            elif split_name:
                tags.append(value)
        if any(split == 'train' and not parse_flag(cells[index]) for index, split in self._flag_columns.items()):
            splits.append('test')
        held_out_split = next((split for split in splits if split in ('val', 'test')), None)
        default_split = 'train' if 'train' in splits else ''
        return SplitFields(held_out_split or self._batch_name or default_split, tuple(tags))
