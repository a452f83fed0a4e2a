"""Collection and filtering of split markers. A marker is a name or value that denotes a split, such as ``val/``."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ....utils.errors import InputError
from .names import is_dev_name, parse_declared_split, parse_split_name

# Of the directory prefix that all names in an annotation file share, only the end can denote a split: `test/images/`.
_SIGNIFICANT_PREFIX_PARTS = 2
# The source of a marker, as messages name it. A listed directory is one that the annotations refer to.
_Origin = Literal[
    'declared split', 'value', 'annotation file', 'annotation directory', 'image directory', 'listed directory'
]


class SplitEvidence(NamedTuple):
    """The paths and fields from which one image's split is inferred. Every field is optional."""

    #: The annotation file if it covers many images, or its directory if it covers only this image.
    annotation_path: Path | None = None
    #: The image's path as written in the annotations, possibly on another machine.
    image_name: str = ''
    #: The image's path on this machine.
    image_path: str = ''
    #: The raw value of a field that holds only splits: a `split` column, CVAT's `subset`, a key of `data.yaml`.
    declared_split: str = ''
    #: The raw values of fields that may hold a split or something else, such as a `dataset` column.
    tags: tuple[str, ...] = ()


class Marker(NamedTuple):
    origin: _Origin
    name: str
    split: str
    is_exact: bool = True  # see `SplitName.is_exact`
    depth: int = 0  # the index in the path, which distinguishes the two components of `test/test/`


#: The markers of each key, in order of precedence. A key is the evidence of all images in one directory, so its
#: `image_name` and `image_path` are directories.
MarkersByKey = dict[SplitEvidence, list[Marker]]


def find_holdout_marker(markers: list[Marker]) -> Marker | None:
    """Return the first marker that denotes val or test."""
    return next((marker for marker in markers if marker.split != 'train'), None)


def count_shared_parts(paths: list[list[str]]) -> int:
    """Return the number of leading components that all ``paths`` have in common."""
    columns = zip(*paths, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns))


def collect_markers(keys: Sequence[SplitEvidence], root: Path) -> MarkersByKey:
    """Collect the markers of each key. Raise ``InputError`` for an unknown ``declared_split``."""

    @functools.cache
    def get_relative_parts(path: Path | str | None) -> list[str]:
        return os.path.relpath(path, root).split(os.sep) if path else []

    listed_directories = defaultdict(list)
    for key in keys:
        listed_directories[key.annotation_path].append(key.image_name.split('/'))
    prefix_lengths = {path: count_shared_parts(directories) for path, directories in listed_directories.items()}

    markers_by_key = {}
    for key in keys:
        annotation_parts = get_relative_parts(key.annotation_path)
        markers_by_key[key] = [
            *_parse_declared_markers(key, root),
            *_parse_markers('value', key.tags),
            *_parse_annotation_path_markers(key.annotation_path, annotation_parts),
            *_parse_image_path_markers(get_relative_parts(key.image_path), annotation_parts),
            *_parse_image_name_markers(key.image_name.split('/'), prefix_lengths[key.annotation_path]),
        ]
    return markers_by_key


def _parse_markers(origin: _Origin, names: Iterable[str], first_depth: int = 0) -> list[Marker]:
    return [
        Marker(origin, name, split_name.split, split_name.is_exact, depth)
        for depth, name in enumerate(names, first_depth)
        if (split_name := parse_split_name(name))
    ]


def _order_path_markers(markers: list[Marker]) -> list[Marker]:
    """Return a path's markers innermost first, without the inexact ones above an exact one."""
    ordered_markers: list[Marker] = []
    for marker in reversed(markers):
        if marker.is_exact or not any(inner_marker.is_exact for inner_marker in ordered_markers):
            ordered_markers.append(marker)
    return ordered_markers


def _parse_declared_markers(key: SplitEvidence, root: Path) -> list[Marker]:
    try:
        split = parse_declared_split(key.declared_split)
    except ValueError as error:
        raise InputError(f'{key.annotation_path or root}: {error}') from None
    return [Marker('declared split', key.declared_split, split)] if split else []


def _parse_annotation_path_markers(annotation_path: Path | None, parts: list[str]) -> list[Marker]:
    if annotation_path and annotation_path.is_file():
        markers = _parse_markers('annotation directory', parts[:-1])
        markers += _parse_markers('annotation file', [annotation_path.stem])
    else:
        markers = _parse_markers('annotation directory', parts)
    return _order_path_markers(markers)


def _parse_image_path_markers(image_parts: list[str], annotation_parts: list[str]) -> list[Marker]:
    """Parse the image directories that the annotation path does not share. Both paths are relative to the root."""
    shared_count = count_shared_parts([annotation_parts, image_parts])
    # Outside the root, the upper directories belong to the machine rather than to the dataset.
    outer_count = shared_count
    if image_parts[:1] == [os.pardir]:
        outer_count = max(shared_count, len(image_parts) - _SIGNIFICANT_PREFIX_PARTS)
    outer_markers = _parse_markers('listed directory', image_parts[shared_count:outer_count], shared_count)
    markers = [marker for marker in outer_markers if marker.is_exact]
    markers += _parse_markers('image directory', image_parts[outer_count:], outer_count)
    return _order_path_markers(markers)


def _parse_image_name_markers(parts: list[str], prefix_length: int) -> list[Marker]:
    """Parse the directories of an image name, whose first ``prefix_length`` parts all names in its file share."""
    prefix_end = parts[:prefix_length][-_SIGNIFICANT_PREFIX_PARTS:]
    markers = [marker for marker in _parse_markers('listed directory', prefix_end) if marker.is_exact]
    markers += _parse_markers('listed directory', parts[prefix_length:], prefix_length)
    return _order_path_markers(markers)


def _remove_markers(markers_by_key: MarkersByKey, excluded_markers: set[Marker]) -> MarkersByKey:
    return {
        key: [marker for marker in markers if marker not in excluded_markers] for key, markers in markers_by_key.items()
    }


def drop_class_markers(markers_by_key: MarkersByKey) -> MarkersByKey:
    """Remove the directory marker ``valid`` if a directory ``invalid`` exists, because both are then class names."""
    if not any('invalid' in key.image_path.lower().split('/')[-_SIGNIFICANT_PREFIX_PARTS:] for key in markers_by_key):
        return markers_by_key
    directory_markers = {
        marker for markers in markers_by_key.values() for marker in markers if 'directory' in marker.origin
    }
    # At the same depth as train/, valid/ is still the val split.
    train_depths = {marker.depth for marker in directory_markers if marker.split == 'train'}
    class_markers = {
        marker for marker in directory_markers if marker.name.lower() == 'valid' and marker.depth not in train_depths
    }
    return _remove_markers(markers_by_key, class_markers)


def drop_wrapper_markers(markers_by_key: MarkersByKey) -> MarkersByKey:
    """Remove the markers that all images share and that name the dataset, not a split of it."""
    if not markers_by_key:
        return {}
    shared_markers = {
        marker
        for marker in set.intersection(*map(set, markers_by_key.values()))
        if marker.split != 'train' and marker.origin != 'declared split'
    }
    remaining_markers = _remove_markers(markers_by_key, shared_markers).values()
    remaining_splits = {marker.split if marker else 'train' for marker in map(find_holdout_marker, remaining_markers)}

    def is_wrapper(marker: Marker) -> bool:
        if marker.origin == 'listed directory':
            return True
        if marker.origin in ('annotation file', 'value') and marker.is_exact:
            return False
        if len(remaining_splits) > 1:
            return True
        if marker.is_exact or marker.origin == 'annotation file':
            return False
        return marker.origin != 'annotation directory' or any(remaining_markers)

    return _remove_markers(markers_by_key, set(filter(is_wrapper, shared_markers)))


def has_train_marker(markers_by_key: MarkersByKey) -> bool:
    return any(marker.split == 'train' for markers in markers_by_key.values() for marker in markers)


def drop_dev_markers(markers_by_key: MarkersByKey) -> MarkersByKey:
    """Remove ``dev`` unless some marker denotes train, because next to ``prod`` it names an environment."""
    if has_train_marker(markers_by_key):
        return markers_by_key
    return {
        key: [marker for marker in markers if marker.origin == 'declared split' or not is_dev_name(marker.name)]
        for key, markers in markers_by_key.items()
    }


def drop_overridden_markers(
    markers_by_key: MarkersByKey, keys: Sequence[SplitEvidence], image_paths: Sequence[str]
) -> MarkersByKey:
    """Remove the directory markers that the declared splits contradict in both directions, as k-fold lists do.

    ``val/`` is overridden if one of its images is declared train, and an image of the sibling ``train/`` is declared
    val. An image that is declared in several splits counts for neither. ``keys`` and ``image_paths`` are parallel.
    """
    declared_splits = {key: _get_declared_split(markers) for key, markers in markers_by_key.items()}
    # A conflict is the parent directory, the split of the directory, and the declared split.
    conflicts_by_key = {
        key: {
            (_get_parent_directory(key, marker), marker.split, declared_splits[key])
            for marker in markers
            if 'directory' in marker.origin and marker.is_exact and declared_splits[key] not in (None, marker.split)
        }
        for key, markers in markers_by_key.items()
    }
    if not any(conflicts_by_key.values()):
        return markers_by_key
    splits_by_path = defaultdict(set)
    for key, path in zip(keys, image_paths, strict=True):
        splits_by_path[os.path.normpath(path)].add(declared_splits[key])
    conflicts = {
        conflict
        for key, path in zip(keys, image_paths, strict=True)
        if len(splits_by_path[os.path.normpath(path)]) == 1
        for conflict in conflicts_by_key[key]
    }

    def is_overridden(key: SplitEvidence, marker: Marker) -> bool:
        if 'directory' not in marker.origin or not marker.is_exact or declared_splits[key] != 'train':
            return False
        parent = _get_parent_directory(key, marker)
        return {(parent, marker.split, 'train'), (parent, 'train', marker.split)} <= conflicts

    return {
        key: [marker for marker in markers if not is_overridden(key, marker)] for key, markers in markers_by_key.items()
    }


def _get_declared_split(markers: list[Marker]) -> str | None:
    """Return the split that an image list, a field or the annotation file's name declares."""
    declarations = [marker for marker in markers if marker.origin in ('declared split', 'annotation file')]
    if not declarations:
        return None
    return (find_holdout_marker(declarations) or declarations[0]).split


def _get_parent_directory(key: SplitEvidence, marker: Marker) -> str:
    """Return the parent of the directory that ``marker`` names."""
    path_by_origin = {'annotation directory': key.annotation_path, 'image directory': key.image_path}
    path = path_by_origin.get(marker.origin) or key.image_name or key.image_path
    return f'/{path}/'.replace('\\', '/').rpartition(f'/{marker.name}/')[0]
