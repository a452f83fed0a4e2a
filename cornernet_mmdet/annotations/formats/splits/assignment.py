"""Assignment of images to splits, for every annotation format."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from ....utils.errors import InputError, format_count, format_items
from .markers import (
    Marker,
    MarkersByKey,
    collect_markers,
    drop_class_markers,
    drop_dev_markers,
    drop_overridden_markers,
    drop_wrapper_markers,
    find_holdout_marker,
    has_train_marker,
)
from .markers import SplitEvidence as SplitEvidence
from .names import is_batch_name, is_generic_name, parse_split_name

# If `train/` is the only split directory and has more unknown siblings than this, all of them are class directories.
_MAX_UNKNOWN_SPLITS = 2


class SplitAssignment(NamedTuple):
    splits: list[str]  # 'train', 'val' or 'test' for each image
    warnings: list[str]

    def group_by_split[Item](self, items: Iterable[Item]) -> dict[str, list[Item]]:
        """Group ``items``, which are parallel to ``splits``."""
        items_by_split = defaultdict(list)
        for item, split in zip(items, self.splits, strict=True):
            items_by_split[split].append(item)
        return dict(items_by_split)


def assign_splits(images: Sequence[SplitEvidence], root: Path, class_names: Iterable[str] = ()) -> SplitAssignment:
    """Assign each image to train, val or test. Pass all images of a dataset in one call.

    An image is train only if no evidence marks it as val or test. Between val and test, the order of precedence is
    ``declared_split``, ``tags``, ``annotation_path``, ``image_path``, ``image_name``.

    These are not evidence:

    - ``root`` and the directories above it.
    - A name that all images share, if it only wraps the dataset: ``my_test/images/``, or ``test/`` around
      ``train/`` and ``val/``. A dataset that is entirely in ``test/`` or ``test.csv`` is a test split.
    - ``valid/`` next to ``invalid/``.
    - ``dev``, if nothing denotes train.
    - A ``declared_split`` without a split word, if all images share it.
    - ``train/`` and ``val/`` (or ``test/``), if each has images that are declared to be in the other split.
    - An inexact name above an exact one, as in ``my_test/train/``.
    - Image file names, unless nothing else marks any image as val or test and the names denote several splits, as
      ``train_1.jpg`` and ``test_1.jpg`` do.

    Args:
        images: The evidence for each image. The same image may occur more than once.
        root: The dataset directory.
        class_names: The dataset's classes, which identify ``bus/`` next to ``train/`` as a class directory.

    Raises:
        InputError: If a ``declared_split`` is unknown, if the train directory or train annotation file has a sibling
            with an unknown name, or if conflicts leave no image to train on.
    """
    warnings = []
    declared_values = {image.declared_split for image in images}
    if len(declared_values) == 1 and is_batch_name(batch_name := declared_values.pop()):
        images = [image._replace(declared_split='') for image in images]
        warnings.append(f'All images have the split {batch_name!r}, so that value is ignored.')
    # Images in one directory have the same markers, so the markers are computed once for each distinct key.
    keys = [
        SplitEvidence(annotation_path, _get_directory(name), _get_directory(path), declared_split, tags)
        for annotation_path, name, path, declared_split, tags in images
    ]
    markers_by_key = collect_markers(list(dict.fromkeys(keys)), root)
    markers_by_key = drop_wrapper_markers(drop_dev_markers(drop_class_markers(markers_by_key)))
    _check_sibling_directories(markers_by_key, root, {name.casefold() for name in class_names})
    _check_sibling_annotation_files(markers_by_key)
    image_paths = [image.image_path or image.image_name for image in images]
    if (remaining_markers := drop_overridden_markers(markers_by_key, keys, image_paths)) != markers_by_key:
        markers_by_key = remaining_markers
        warnings.append(
            'The declared splits contradict the split directories in both directions, so the declared splits are used.'
        )

    splits, holdout_warnings = _assign_by_markers(images, keys, markers_by_key, root)
    return _refine_by_file_name(image_paths, SplitAssignment(splits, warnings + holdout_warnings))


def _get_directory(path: str) -> str:
    return path.replace('\\', '/').rpartition('/')[0]


def _check_sibling_directories(markers_by_key: MarkersByKey, root: Path, class_names: Set[str]) -> None:
    """Reject unmarked images in a sibling of ``train/`` such as ``external/``, which is an unknown split."""
    splits_by_parent = defaultdict(set)
    unmarked_directories = set()
    for key, markers in markers_by_key.items():
        directory = Path(os.path.relpath(key.image_path or root, root))
        marker_names = {marker.name for marker in markers if marker.is_exact}
        for path in (directory, *directory.parents)[:-1]:
            if not markers:
                unmarked_directories.add(path)
            elif path.name in marker_names and (split_name := parse_split_name(path.name)):
                splits_by_parent[path.parent].add(split_name.split)
    unknown_directories = sorted(path for path in unmarked_directories if not is_generic_name(path.name))
    unknown_counts = Counter(directory.parent for directory in unknown_directories)
    for directory in unknown_directories:
        splits = splits_by_parent[directory.parent]
        if 'train' not in splits:
            continue
        hint = f'Rename it to train_{directory.name} or test_{directory.name}.'
        if len(splits) == 1:
            is_class_directory = {'train', directory.name.casefold()} <= class_names
            if is_class_directory or unknown_counts[directory.parent] > _MAX_UNKNOWN_SPLITS:
                continue
            hint += ' If the directories are classes, rename train instead, for example to trains.'
        raise InputError(
            f'{root / directory} is next to the directories of {" and ".join(sorted(splits))}, so it could contain '
            f'training or evaluation images. {hint}'
        )


def _check_sibling_annotation_files(markers_by_key: MarkersByKey) -> None:
    """Reject unmarked images in a sibling of ``train.csv`` such as ``qa.csv``, which is an unknown split."""
    train_file_by_directory = {}
    unmarked_files = set()
    for key, markers in markers_by_key.items():
        file = key.annotation_path
        if file is None:
            continue
        if any(
            marker.origin == 'annotation file' and marker.split == 'train' and marker.is_exact for marker in markers
        ):
            train_file_by_directory[file.parent] = file
        elif not markers and not is_generic_name(file.stem):
            unmarked_files.add(file)
    for file in sorted(unmarked_files):
        if file.parent in train_file_by_directory and file.is_file():
            raise InputError(
                f'{file} is next to {train_file_by_directory[file.parent].name}, so it could list training or '
                f'evaluation images. Rename it to train_{file.name} or test_{file.name}.'
            )


def _assign_by_markers(
    images: Sequence[SplitEvidence], keys: Sequence[SplitEvidence], markers_by_key: MarkersByKey, root: Path
) -> SplitAssignment:
    """Assign each image by its first val or test marker, and warn if that marker is uncertain or in conflict."""
    is_train_marked = has_train_marker(markers_by_key)
    holdout_markers = {key: find_holdout_marker(markers) for key, markers in markers_by_key.items()}
    splits = []
    names_by_cause: dict[tuple[Marker, Marker | None], list[str]] = defaultdict(list)
    for image, key in zip(images, keys, strict=True):
        marker = holdout_markers[key]
        if marker is None:
            splits.append('train')
            continue
        splits.append(marker.split)
        train_marker = next((candidate for candidate in markers_by_key[key] if candidate.split == 'train'), None)
        # A train marker of lower precedence is no conflict: a val list commonly refers to images in `train/`.
        is_conflict = markers_by_key[key][0] is train_marker
        is_inexact = not marker.is_exact and marker.origin in ('image directory', 'listed directory', 'value')
        if is_conflict or is_inexact or (marker.origin == 'listed directory' and not is_train_marked):
            names_by_cause[marker, train_marker].append(image.image_name or image.image_path)
    warnings = [_describe_holdout(*cause, names) for cause, names in names_by_cause.items()]
    if 'train' not in splits and any(train_marker for _, train_marker in names_by_cause):
        raise InputError(f'{root} has no images left to train on. {warnings[0]}')
    return SplitAssignment(splits, warnings)


def _refine_by_file_name(paths: Sequence[str], assignment: SplitAssignment) -> SplitAssignment:
    """If all images are in train, reassign them by file name, provided that the names denote several splits.

    On its own, ``test1.jpg`` is an ordinary name, and the image remains in train.
    """
    train_paths = {path for path, split in zip(paths, assignment.splits, strict=True) if split == 'train'}
    if not train_paths.issuperset(paths):
        return assignment
    split_by_path = {}
    for path in train_paths:
        stem = path.replace('\\', '/').rpartition('/')[2].rpartition('.')[0]
        split_name = parse_split_name(stem.rstrip('0123456789'))  # numbered names share one cache entry
        if split_name and split_name.is_exact:
            split_by_path[path] = split_name.split
    if len(set(split_by_path.values())) < 2:
        return assignment
    splits = [
        split_by_path.get(path, split) if split == 'train' else split
        for path, split in zip(paths, assignment.splits, strict=True)
    ]
    holdout_count = sum(split != 'train' for split in split_by_path.values())
    warning = f'{format_count(holdout_count, "image is", "images are")} assigned to val or test by file name.'
    return SplitAssignment(splits, [*assignment.warnings, warning])


def _describe_holdout(marker: Marker, train_marker: Marker | None, image_names: list[str]) -> str:
    cause = f'the {marker.origin} {marker.name!r}'
    if train_marker:
        cause += f', although the {train_marker.origin} {train_marker.name!r} means train'
    if marker.origin in ('declared split', 'value', 'listed directory'):
        scope = 'in the annotations'
    else:
        scope = 'on disk, for both images and annotations, and in every file that refers to it'
    return (
        f'{format_count(len(image_names), "image is", "images are")} assigned to {marker.split} because of {cause}: '
        f'{format_items(image_names)}. To train on them, rename {marker.name!r} to a train name such as train_2, '
        f'{scope}.'
    )
