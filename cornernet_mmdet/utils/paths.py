"""List directories, and compare file names as case-insensitive file systems do."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from .errors import InputError
from .output_manifest import MANIFEST_FILE, OutputManifest

# The resource forks in macOS archives, and the thumbnails and recycle bin of Synology's file servers.
_SYSTEM_DIRECTORIES = ('__MACOSX', '@eaDir', '#recycle')


def normalize_filename(name: str) -> str:
    """Return a key that is equal for names that differ only in case or in Unicode normalization form."""
    return unicodedata.normalize('NFC', name).casefold()


def get_path_key(path: Path) -> str:
    """Return a key that is equal for paths that may name the same file, through links or by ignoring case."""
    return normalize_filename(os.path.realpath(path))


def _raise_input_error(message: str) -> None:
    raise InputError(message)


def list_files_recursive(
    directory: Path, suffixes: tuple[str, ...] = ('',), on_error: Callable[[str], object] = _raise_input_error
) -> Iterator[Path]:
    """Yield the files below ``directory`` in sorted order, following symbolic links.

    Hidden files, system directories and the outputs of ``cornernet predict`` are skipped.

    Args:
        directory: The root of the search. If it does not exist, no file is yielded.
        suffixes: The accepted suffixes in lower case. They are matched case-insensitively. By default, all are.
        on_error: Called with a message for each directory that cannot be listed. The default raises ``InputError``.
    """

    def handle_listing_error(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            on_error(f'{error.filename}: the directory cannot be read ({error.strerror})')

    visited_paths: set[str] = set()
    manifests_by_directory: dict[str, list[OutputManifest]] = {}  # those of each directory and of its ancestors
    for parent, subdirectories, file_names in os.walk(directory, onerror=handle_listing_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_paths:
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(filter(_is_user_directory, subdirectories))
        manifests = manifests_by_directory.get(os.path.dirname(parent), [])
        if MANIFEST_FILE in file_names:
            manifests = [*manifests, OutputManifest(Path(parent))]
        manifests_by_directory[parent] = manifests
        for name in sorted(file_names):
            if name.lower().endswith(suffixes) and not name.startswith('.'):
                file = Path(parent, name)
                if not any(manifest.is_unmodified_output(file) for manifest in manifests):
                    yield file


def _is_user_directory(name: str) -> bool:
    return not name.startswith('.') and name not in _SYSTEM_DIRECTORIES


def list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files of :func:`list_files_recursive` that are directly in ``directory``."""
    return [file for file in list_files_recursive(directory, suffixes) if file.parent == directory]


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories, except hidden and system ones. A directory that cannot be listed has none."""
    return [path for path in sorted(directory.glob('*')) if _is_user_directory(path.name) and os.path.isdir(path)]


def resolve_case_insensitive(path: Path) -> Path:
    """Return the only existing path that equals ``path`` ignoring case.

    ``path`` itself is returned if it exists, or if there is no unique match.
    """
    if os.path.exists(path) or path.parent == path:
        return path
    parent = resolve_case_insensitive(path.parent)
    if os.path.exists(parent / path.name):
        return parent / path.name
    if not os.path.isdir(parent) or not os.access(parent, os.R_OK):
        return path
    matches = [name for name in os.listdir(parent) if normalize_filename(name) == normalize_filename(path.name)]
    return parent / matches[0] if len(matches) == 1 else path
