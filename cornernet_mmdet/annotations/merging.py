"""Merging the same split of several datasets into one table."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ..utils.errors import format_items
from .annotation_table import AnnotationTable


def merge_tables(
    tables: Sequence[AnnotationTable], find_duplicates: Callable[[list[str], list[str]], dict[str, str]]
) -> AnnotationTable:
    """Concatenate ``tables``. Classes are matched by name, exactly or else case-insensitively.

    Args:
        tables: The tables to merge. An image that occurs in several keeps the annotations of the first.
        find_duplicates: Takes query paths and reference paths, and maps each query that has a duplicate to it.
    """
    name_by_folded_name: dict[str, str] = {}
    label_by_name: dict[str, int] = {}
    paths: list[str] = []
    sizes = []
    rows = []
    warnings = [warning for table in tables for warning in table.warnings]
    for table in tables:
        real_paths = set(map(os.path.realpath, paths))
        repeated_paths = {path for path in table.paths if os.path.realpath(path) in real_paths}
        repeated_paths.update(find_duplicates(table.paths, paths))
        if repeated_paths:
            warnings.append(
                f'{len(repeated_paths)} images of {table.source} are in an earlier dataset, whose annotations are '
                f'used: {format_items(sorted(repeated_paths))}.'
            )
        table = table.select_images([index for index, path in enumerate(table.paths) if path not in repeated_paths])
        names = [
            name if name in label_by_name else name_by_folded_name.get(name.casefold(), name) for name in table.classes
        ]
        name_by_folded_name = {name.casefold(): name for name in names} | name_by_folded_name
        new_labels = np.array([label_by_name.setdefault(name, len(label_by_name)) for name in names], np.intp)
        image_indices = table.image_indices + len(paths)
        rows.append(np.column_stack([image_indices, table.boxes, new_labels[table.labels], table.crowd, table.areas]))
        paths += table.paths
        sizes.append(table.sizes)
    return AnnotationTable.from_rows(
        tables[0].source,
        list(label_by_name),
        paths,
        np.concatenate(sizes),
        np.concatenate(rows),
        guessed_paths={path: name for table in tables for path, name in table.guessed_paths.items()},
        # The images are included so that a dropped duplicate is not also reported as an unused file.
        files=[Path(file) for table in tables for file in (*map(str, table.files), *table.paths)],
        warnings=warnings,
        skipped=sum((table.skipped for table in tables), Counter()),
        errors=[error for table in tables for error in table.errors],
    )
