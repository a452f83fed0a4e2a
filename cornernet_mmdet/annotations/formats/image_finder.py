"""Resolution of image names to files. A name from another machine may differ in separators, prefix or case."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ...image_io.decoding import IMAGE_SUFFIXES
from ...utils.errors import InputError
from ...utils.paths import list_files_recursive, list_subdirectories, normalize_filename, resolve_case_insensitive
from .image_annotation import ImageAnnotation
from .splits.names import extract_words, find_split_in_path

# Directories with these words hold derived images that have the same file names as the dataset's images.
_AUXILIARY_WORDS = {'mask', 'masks', 'segmentationclass', 'segmentationobject', 'depth', 'thumbs', 'thumbnails'}
_MAX_COMPARED_COMPONENTS = 6

_Components = tuple[str, ...]


class LocatedImages(NamedTuple):
    paths: list[str]  # one for each name; for a missing image, the path at which it was expected
    guessed_paths: dict[str, str]  # path -> name, for the inexact matches

    def assign_paths(self, annotations: Sequence[ImageAnnotation]) -> None:
        """Store the result in ``annotations``, which are parallel to ``paths``."""
        for annotation, path in zip(annotations, self.paths, strict=True):
            annotation.path = path
            annotation.is_path_guessed = path in self.guessed_paths


class _Guess(NamedTuple):
    path: str
    match_length: int  # the number of trailing path components that match the name


def _normalize_components(path: str) -> _Components:
    """Return the last components of a POSIX ``path``, normalized and without an image suffix."""
    stem, suffix = os.path.splitext(path)
    if suffix.lower() in IMAGE_SUFFIXES:
        path = stem
    return tuple(normalize_filename(path).split('/')[-_MAX_COMPARED_COMPONENTS:])


class _SearchPath:
    """An ordered list of directories in which the images of one split are looked up."""

    def __init__(self, directories: Sequence[Path], root: Path, split: str | None) -> None:
        self.directories = [str(directory) for directory in dict.fromkeys(directories) if directory.is_dir()]
        self._root = root
        self._split = split

    def find_exact_path(self, name: str) -> str | None:
        return next(filter(os.path.isfile, (os.path.join(directory, name) for directory in self.directories)), None)

    def guess_path(self, name: str) -> _Guess | None:
        """Return the image that shares the most trailing components with ``name``. Raise if it is not unique."""
        images_by_tail, directory_tails = self._index
        for spelling in dict.fromkeys([name, unquote(name)]):
            components = _normalize_components(spelling)
            suffix = os.path.splitext(spelling)[1].lower()
            for start in range(len(components)):
                tail = components[start:]
                matches = [path for path in images_by_tail.get(tail, ()) if self._is_candidate(path, spelling)]
                matches = [path for path in matches if path.suffix.lower() == suffix] or matches
                if conflicts := [path for path in matches[1:] if path.resolve() != matches[0].resolve()]:
                    raise InputError(
                        f'The image name {name!r} is ambiguous: it matches {matches[0]} and {conflicts[0]}.'
                    )
                if matches:
                    return _Guess(str(matches[0]), len(tail))
                if tail[:-1] in directory_tails:  # the named directory exists, so a file elsewhere is another image
                    break
        return None

    @functools.cached_property
    def _index(self) -> tuple[dict[_Components, list[Path]], set[_Components]]:
        """The images by each tail (trailing components) of their paths, and the tails of their directories."""
        images_by_tail = defaultdict(list)
        listings = (list_readable_files(Path(directory), IMAGE_SUFFIXES) for directory in self.directories)
        for path in dict.fromkeys(path for listing in listings for path in listing):
            components = _normalize_components(path.absolute().as_posix())
            for start in range(len(components)):
                images_by_tail[components[start:]].append(path)
        return dict(images_by_tail), {tail[:-1] for tail in images_by_tail if len(tail) > 1}

    def _is_candidate(self, path: Path, name: str) -> bool:
        """Reject a ``path`` in an auxiliary directory or in another split's directory, unless ``name`` is too."""
        named_directory = os.path.dirname(name)
        extra_words = set(extract_words(path.parent.name)) - set(extract_words(named_directory))
        if not _AUXILIARY_WORDS.isdisjoint(extra_words):
            return False
        if self._split is None:
            return True
        directory_split = find_split_in_path(os.path.relpath(path.parent, self._root))
        return directory_split in (None, self._split, find_split_in_path(named_directory))


def list_readable_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """List files recursively, ignoring unreadable directories. The check for unused files reports those."""
    return list(list_files_recursive(directory, suffixes, lambda message: None))


def list_search_directories(file: Path, root: Path, split: str | None) -> tuple[list[Path], list[Path]]:
    """Return ``split_directories`` and ``shared_directories`` of :func:`find_images` for a multi-image ``file``."""
    subset_name = file.stem.removeprefix('instances_')
    export_root = file.parent.parent if file.parent.name.lower() == 'annotations' else file.parent
    root_directories = [root, resolve_case_insensitive(root / 'images')]
    export_directories = [export_root, resolve_case_insensitive(export_root / 'images')]
    # An export in a subdirectory has its own images, whose names other exports may use too.
    is_separate_export = export_root != root and export_directories[1].is_dir()
    parents = export_directories if is_separate_export else root_directories
    split_directories = []
    if subset_name.lower() not in ('annotations', 'images'):
        split_directories += [resolve_case_insensitive(parent / subset_name) for parent in parents]
    if split:
        subdirectories = (child for parent in parents for child in list_subdirectories(parent))
        split_directories += [child for child in subdirectories if find_split_in_path(child.name) == split]
    if export_root != root and find_split_in_path(export_root.name):
        split_directories = [*export_directories, *split_directories]
    elif is_separate_export and not any(directory.is_dir() for directory in split_directories):
        split_directories += export_directories[::-1]
    return split_directories, [*export_directories[::-1], *root_directories[::-1]]


def find_images(
    names: Sequence[str],
    split_directories: Sequence[Path],
    shared_directories: Sequence[Path],
    root: Path,
    split: str | None,
) -> LocatedImages:
    """Resolve each name to a file. An existing path takes precedence, and an inexact match must be unique.

    Args:
        names: The image names as written in the annotations.
        split_directories: Directories that belong to this split, most likely first.
        shared_directories: Directories that may hold any split. They are searched for bare file names and inexact
            matches only if ``split_directories`` hold none of the images.
        root: The dataset directory. Only directory names below it denote splits.
        split: The images' split, or ``None`` if it is unknown. Other splits' directories give no inexact matches.

    Raises:
        InputError: If a name matches several files equally well.
    """
    names = [name.strip().replace('\\', '/') for name in names]
    split_search = _SearchPath(split_directories, root, split)
    shared_search = _SearchPath(shared_directories, root, split)
    path_by_name = {
        name: split_search.find_exact_path(name) or (shared_search.find_exact_path(name) if '/' in name else None)
        for name in names
    }
    guesses = {name: split_search.guess_path(name) for name, path in path_by_name.items() if not path}
    if not any(guesses.values()) and not any(map(split_search.find_exact_path, names)):
        path_by_name |= {name: shared_search.find_exact_path(name) for name in guesses}
        guesses = {name: shared_search.guess_path(name) for name in guesses if not path_by_name[name]}

    guessed_paths = _select_guesses(guesses, [path for path in path_by_name.values() if path])
    path_by_name |= {name: path for path, name in guessed_paths.items()}
    expected_directory = [*split_search.directories, *shared_search.directories, str(root)][0]
    paths = [path_by_name[name] or os.path.join(expected_directory, name) for name in names]
    return LocatedImages(paths, guessed_paths)


def _select_guesses(guesses: dict[str, _Guess | None], exact_paths: list[str]) -> dict[str, str]:
    """Return path -> name for the reliable ``guesses``, which has an entry for each name without an exact path."""
    if not any(guesses.values()):
        return {}
    exact_paths = list(map(os.path.normpath, exact_paths))
    exact_directories = set(map(os.path.dirname, exact_paths))
    is_mostly_exact = len(exact_paths) > len(guesses)
    matches_by_path = defaultdict(list)
    for name, guess in guesses.items():
        if guess is None:
            continue
        # If most names are exact, a file that matches only by its name and is in another directory is another image.
        is_in_exact_directory = os.path.dirname(os.path.normpath(guess.path)) in exact_directories
        if not is_mostly_exact or guess.match_length > 1 or is_in_exact_directory:
            matches_by_path[guess.path].append((guess.match_length, name))

    # A file is assigned to the name with the longest match, unless there is a tie or another name matches exactly.
    used_paths = set(exact_paths)
    guessed_paths = {}
    for path, matches in matches_by_path.items():
        best_length, name = max(matches)
        is_unique = sum(length == best_length for length, _ in matches) == 1
        if is_unique and os.path.normpath(path) not in used_paths:
            guessed_paths[path] = name
    return guessed_paths
