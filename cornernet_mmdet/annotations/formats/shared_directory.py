"""Lookup of val and test images that are stored in the train split's directory, as in Kaggle datasets."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...utils.paths import normalize_filename
from .image_finder import list_search_directories
from .splits.markers import SplitEvidence
from .splits.names import find_split_in_path


def find_in_train_directory(images: Sequence[SplitEvidence], root: Path) -> dict[int, str]:
    """Return new paths, by index in ``images``, for a val or test split whose images and directory are all missing.

    Names must match exactly, in only one directory. If the train annotations use any of the names, the splits may be
    numbered independently, so no image of that annotation file and split is relocated.
    """
    indices_by_group = defaultdict(list)
    for index, image in enumerate(images):
        if image.annotation_path and image.image_name:
            indices_by_group[image.annotation_path, image.declared_split].append(index)
    train_images = []
    missing_groups = []
    for (file, declared_split), indices in indices_by_group.items():
        split = find_split_in_path(declared_split) or find_split_in_path(file.relative_to(root))
        if split in (None, 'train'):
            train_images += [images[index] for index in indices]
        # An empty path denotes an ambiguous name, which is reported when its split is read.
        elif all(images[index].image_path and not os.path.isfile(images[index].image_path) for index in indices):
            split_directories, _ = list_search_directories(file, root, split)
            if not any(map(Path.is_dir, split_directories)):
                missing_groups.append(indices)
    if not missing_groups:
        return {}

    extensions_by_directory = _find_base_directories(train_images)
    train_names = {normalize_filename(_normalize_path(image.image_name)) for image in train_images}
    train_paths = {os.path.realpath(image.image_path) for image in train_images}
    path_by_index: dict[int, str] = {}
    for indices in missing_groups:
        names = [_normalize_path(images[index].image_name) for index in indices]
        candidates = [
            [os.path.join(directory, name + extension) for name in names]
            for directory, extensions in extensions_by_directory.items()
            for extension in extensions
        ]
        candidates = [paths for paths in candidates if any(map(os.path.isfile, paths))]
        if len(candidates) != 1 or not train_names.isdisjoint(map(normalize_filename, names)):
            continue
        if train_paths.isdisjoint(map(os.path.realpath, candidates[0])):
            path_by_index.update(zip(indices, candidates[0], strict=True))
    return path_by_index


def _find_base_directories(images: Sequence[SplitEvidence]) -> dict[str, set[str]]:
    """Return each directory that the image names are relative to, with the extensions that the names omit, or ''."""
    extensions_by_directory = defaultdict(set)
    for image in images:
        name, path = _normalize_path(image.image_name), os.path.normpath(image.image_path)
        for located_name in (path, os.path.splitext(path)[0]):  # an `image_id` column omits the extension
            if located_name.endswith(os.sep + name):
                extensions_by_directory[located_name.removesuffix(os.sep + name)].add(path.removeprefix(located_name))
    return extensions_by_directory


def _normalize_path(name: str) -> str:
    return os.path.normpath(name.strip().replace('\\', '/'))
