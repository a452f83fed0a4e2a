"""Image lists such as ``val.txt``: reading their entries, and matching those to files."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ....image_io.decoding import IMAGE_SUFFIXES
from ....utils.errors import InputError
from ....utils.paths import normalize_filename
from ...text_files import read_lines
from .markers import count_shared_parts
from .names import find_split_in_path, parse_split_name


def read_entries(list_file: Path) -> list[str]:
    """Return the non-empty lines of ``list_file``."""
    return [line for line in read_lines(list_file) if line]


def read_optional_entries(list_file: Path) -> list[str]:
    """Read a file that may or may not be an image list.

    An unreadable file is an error if it has an exact split name (``test.txt``), and is ignored otherwise
    (``test_log.txt``).
    """
    try:
        return read_entries(list_file)
    except InputError:
        split_name = parse_split_name(list_file.stem)
        if split_name and split_name.is_exact:
            raise
        return []


def get_list_split(list_file: Path) -> str:
    """Return the split that the file name denotes, or ``''``. Train requires an exact name, not ``training_notes``."""
    split_name = parse_split_name(list_file.stem)
    if split_name and (split_name.is_exact or split_name.split != 'train'):
        return split_name.split
    return ''


def get_reversed_components(path: Path | str) -> list[str]:
    """Return the normalized components of ``path``, file name first, without an image or XML suffix."""
    text = normalize_filename(str(path)).replace('\\', '/')
    if text.endswith((*IMAGE_SUFFIXES, '.xml')):
        text = os.path.splitext(text)[0]
    return text.split('/')[::-1]


class FileIndex:
    """Lookup of files by list entry. An entry may lack the suffix or have another machine's prefix."""

    def __init__(self, files: Iterable[Path], root: Path) -> None:
        self._root = root
        self._files_by_stem: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            self._files_by_stem[get_reversed_components(file.name)[0]].append(file)

    def find_files(self, entry: str, split: str) -> list[Path]:
        """Return the files that share the most trailing components with ``entry``, preferring those in ``split``."""
        entry_components = get_reversed_components(entry)
        candidates = self._files_by_stem.get(entry_components[0], [])
        if len(candidates) < 2:
            return candidates
        ranks = [
            (
                count_shared_parts([entry_components, get_reversed_components(file)]),
                find_split_in_path(os.path.relpath(file.parent, self._root)) == split,
            )
            for file in candidates
        ]
        best_rank = max(ranks)
        return [file for file, rank in zip(candidates, ranks, strict=True) if rank == best_rank]
