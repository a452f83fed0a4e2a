"""Reading of CSV datasets: combining the box tables with the split lists next to them."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ....utils.errors import InputError
from ...annotation_table import AnnotationTable
from ...text_files import read_text
from ..dataset_layout import DatasetLayout, build_layout, locate_images
from ..empty_images import add_background_images, drop_boxless_images, list_paths_with_skipped_shapes, normalize_stem
from ..format_detection import find_nearby_files, get_dataset_root
from ..image_annotation import ImageAnnotation
from ..parsing import MAX_FILE_BYTES
from ..splits.image_lists import FileIndex, get_list_split, read_optional_entries
from ..splits.names import find_split_in_path, is_batch_name
from ..table_builder import build_annotation_table
from .box_table import BoxTable, check_background_classes
from .boxes import add_boxes
from .split_columns import SplitColumns
from .table import Header, find_header, read_rows

#: The header that error messages suggest.
EXAMPLE_HEADER = 'file,x1,y1,x2,y2,class'


class _ListEntry(NamedTuple):
    list_file: Path
    image_name: str
    split: str


def find_layout(path: Path, unlabelled: str | None = None) -> DatasetLayout:
    """Find the splits. Images without a row are excluded, unless ``unlabelled`` is ``'background'``."""
    box_tables = []
    split_tables = []
    for file in find_nearby_files(path, '.csv') + find_nearby_files(path, '.tsv'):
        text = read_text(file, MAX_FILE_BYTES)
        header = find_header(text)
        if header and header.box_form:
            box_tables.append(BoxTable(file, text, header))
        elif header:
            split_tables.append((file, text, header))
    if not box_tables:
        return DatasetLayout()
    root = get_dataset_root(path)
    annotations = [annotation for box_table in box_tables for annotation in box_table.annotations]
    locate_images(annotations, root)
    _convert_boxes(box_tables)
    check_background_classes(box_tables)

    list_entries = [entry for split_table in split_tables for entry in _read_split_table(*split_table)]
    for file in find_nearby_files(path, '.txt'):
        if split := get_list_split(file):
            list_entries += [_ListEntry(file, name, split) for name in read_optional_entries(file)]
    list_files = _apply_split_lists(list_entries, annotations, root)

    def build_table(split_annotations: list[ImageAnnotation]) -> AnnotationTable:
        if unlabelled == 'background':
            annotated_stems = {normalize_stem(annotation.image) for annotation in annotations}
            split_annotations = add_background_images(split_annotations, annotated_stems)
        table = build_annotation_table(split_annotations, split_annotations[0].file)
        return drop_boxless_images(table, list_paths_with_skipped_shapes(split_annotations), unlabelled)

    layout = build_layout(annotations, root, build_table)
    layout.files += list_files
    return layout


def _convert_boxes(tables: list[BoxTable]) -> None:
    """Add each table's raw boxes to its annotations.

    Tables with a ``bbox`` column and identical headers are converted together, because a small val file alone may not
    determine the form of that column.
    """
    groups = defaultdict(list)
    for table in tables:
        key = tuple(table.header.names) if table.box_form == ('bbox',) else (str(table.file),)
        groups[key].append(table)
    for group in groups.values():
        add_boxes(group[0].file, group[0].box_form, [box for table in group for box in table.raw_boxes])


def _read_split_table(file: Path, text: str, header: Header) -> list[_ListEntry]:
    """Read a table without box columns, such as ``splits.csv`` or ``test.csv``, as an image list."""
    rows = []
    with suppress(InputError):  # a malformed table without boxes has another purpose
        rows = list(read_rows(file, text, header))
    row_fields = SplitColumns(file, header, rows).parse_rows()
    return [
        _ListEntry(file, row.cells[header.columns['image']], _select_row_split(file, fields.declared_split))
        for row, fields in zip(rows, row_fields, strict=True)
    ]


def _select_row_split(file: Path, declared_split: str) -> str:
    """Prefer the row's ``declared_split`` to the split in the file name, unless it is a batch name."""
    if is_batch_name(declared_split):
        return get_list_split(file) or declared_split
    return declared_split or get_list_split(file)


def _apply_split_lists(entries: list[_ListEntry], annotations: list[ImageAnnotation], root: Path) -> list[Path]:
    """Set ``declared_split`` for the images that ``entries`` exclude from train. Return the lists with any match."""
    if not entries:
        return []
    annotations_by_path = defaultdict(list)
    for annotation in annotations:
        annotations_by_path[Path(annotation.path)].append(annotation)
    file_index = FileIndex(annotations_by_path, root)
    splits_with_directory = {find_split_in_path(path.name) for pattern in ('*/', '*/*/') for path in root.glob(pattern)}
    list_files = set()
    for list_file, image_name, split in entries:
        if not split:
            continue
        for path in file_index.find_files(image_name, split):
            # 1.jpg in test.csv denotes test/1.jpg if that directory exists, even if train/1.jpg is the only match.
            if split in splits_with_directory:
                directory_split = find_split_in_path(os.path.relpath(path.parent, root))
                if directory_split not in (None, split):
                    continue
            list_files.add(list_file)
            for annotation in annotations_by_path[path]:
                if split != 'train' and annotation.declared_split not in ('val', 'test'):
                    annotation.declared_split = split
    return sorted(list_files)
