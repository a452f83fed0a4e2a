"""Reporting the images and annotation files in a dataset directory that no split uses."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ..image_io.decoding import IMAGE_SUFFIXES
from ..utils.errors import format_count, format_items
from ..utils.paths import list_files_recursive

ANNOTATION_SUFFIXES = ('.json', '.xml', '.txt', '.yaml', '.yml', '.csv', '.tsv', '.names')
_DOCUMENTATION_PREFIXES = ('readme', 'license', 'licence', 'requirements')
_MAX_WARNINGS = 20


def is_documentation_file(file: Path) -> bool:
    """Return whether ``file`` is a README or similar, which may have the suffix of an annotation file."""
    return file.name.lower().startswith(_DOCUMENTATION_PREFIXES)


def describe_unused_files(root: Path, used_files: Iterable[Path | str]) -> list[str]:
    """Return a warning for each directory below ``root`` that is unreadable, or has files outside ``used_files``."""
    resolve_directory = functools.cache(os.path.realpath)

    def get_file_key(path: Path | str) -> tuple[str, str]:
        directory, name = os.path.split(path)
        return resolve_directory(directory), name

    used_keys = set(map(get_file_key, used_files))
    warnings: list[str] = []
    names_by_group: dict[tuple[bool, Path], list[str]] = defaultdict(list)  # the key is (is_image, directory)
    for file in list_files_recursive(root, IMAGE_SUFFIXES + ANNOTATION_SUFFIXES, warnings.append):
        if get_file_key(file) not in used_keys and not is_documentation_file(file):
            names_by_group[file.name.lower().endswith(IMAGE_SUFFIXES), file.parent].append(file.name)
    # Annotation files come first, because an unused one means that annotation work is lost.
    groups = sorted(names_by_group, key=lambda group: group[0])
    for is_image, directory in groups[:_MAX_WARNINGS]:
        names = names_by_group[is_image, directory]
        subject = format_count(len(names), 'image' if is_image else 'annotation file')
        warnings.append(f'Not used: {subject} in {directory}: {format_items(names, 5)}.')
    if omitted_groups := groups[_MAX_WARNINGS:]:
        file_count = sum(len(names_by_group[group]) for group in omitted_groups)
        warnings.append(f'Not used: {file_count} more files in {len(omitted_groups)} other directories.')
    return warnings
