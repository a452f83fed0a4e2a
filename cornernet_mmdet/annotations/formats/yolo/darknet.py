"""Reading of YOLO datasets with a plain class list: Darknet, labelImg, and the exports of CVAT and Label Studio."""

import functools
import json
import os
from collections import defaultdict
from pathlib import Path

from ....image_io.decoding import IMAGE_SUFFIXES
from ....utils.errors import InputError, format_items
from ...annotation_table import AnnotationTable, normalize_class_name
from ...text_files import read_bytes_with_limit, read_lines
from ..dataset_layout import DatasetLayout
from ..image_finder import LocatedImages, find_images, list_readable_files
from ..parsing import wrap_parse_errors
from ..splits.assignment import SplitEvidence, assign_splits
from ..splits.image_lists import FileIndex, get_list_split, read_entries, read_optional_entries
from ..splits.names import STANDARD_SPLIT_NAMES, find_split_in_path, parse_declared_split
from .dataset_config import DatasetConfig, find_dataset_config
from .label_files import LabelFinder, read_split_table
from .reader import build_layout_from_config

_CLASS_LIST_ENDINGS = ('classes.txt', '_darknet.labels', '.names')
_LABEL_STUDIO_CLASS_FILE = 'notes.json'
# Keys of `obj.data` that refer to other text files than image lists.
_NON_SPLIT_KEYS = ('names', 'labels', 'map', 'tree')


def find_layout(path: Path, unlabelled: str | None = None) -> DatasetLayout:
    """Find the splits. ``unlabelled`` applies to images without a label file: ``'skip'`` or ``'background'``."""
    root = path.parent if path.name.lower().endswith((*_CLASS_LIST_ENDINGS, '.data')) and path.is_file() else path
    class_lists = list(filter(_is_class_list, list_readable_files(root, _CLASS_LIST_ENDINGS)))
    # If a data.yaml exists, the YOLO reader has failed on it. That error must be reported, not bypassed.
    if not class_lists or find_dataset_config(root):
        return DatasetLayout()
    data_files = [path] if path.suffix.lower() == '.data' else list_readable_files(root, ('.data',))
    if len(data_files) == 1:
        layout = _build_layout_from_data_file(data_files[0], root, class_lists, unlabelled)
        if layout.readers:
            return layout
    return _build_layout_from_directories(root, class_lists, unlabelled)


def _is_class_list(file: Path) -> bool:
    return file.name.lower() in _CLASS_LIST_ENDINGS or file.suffix.lower() == '.names'


def _read_class_list(file: Path) -> DatasetConfig:
    """Read a file with one class name on each line.

    Label Studio's class ids may have gaps that ``classes.txt`` does not show, so its ``notes.json`` takes precedence.
    """
    lines = read_lines(file)
    while lines and not lines[-1]:
        lines.pop()
    if not lines or not all(lines):  # tools differ on whether an empty line has a class id
        location = f'{file}, line {lines.index("") + 1},' if lines else file
        raise InputError(f'{location} is empty. Expected one class name on each line.')
    classes = dict(enumerate(map(normalize_class_name, lines)))
    if (id_file := file.with_name(_LABEL_STUDIO_CLASS_FILE)).is_file():
        with wrap_parse_errors(id_file):
            categories = json.loads(read_bytes_with_limit(id_file))['categories']
            name_by_id = {int(category['id']): normalize_class_name(category['name']) for category in categories}
        if set(name_by_id.values()) == set(classes.values()):
            classes = name_by_id
    return DatasetConfig(file, classes)


def _resolve_data_file_path(entry: str, data_file: Path, root: Path) -> Path:
    """Resolve a path in ``obj.data``. It is relative to Darknet's directory, so leading components may be dropped."""
    parts = Path(entry.replace('\\', '/')).parts
    for start in range(len(parts)):
        for directory in (data_file.parent, root):
            if os.path.isfile(path := directory.joinpath(*parts[start:])):
                return path
    raise InputError(f'{data_file} refers to {entry}, which does not exist.')


def _build_layout_from_data_file(
    data_file: Path, root: Path, class_lists: list[Path], unlabelled: str | None
) -> DatasetLayout:
    """Build the splits that an ``obj.data`` lists. The layout is empty if it has no train list."""
    settings = {key.strip(): value.strip() for key, _, value in (line.partition('=') for line in read_lines(data_file))}
    entries_by_split = _select_image_lists(data_file, settings)
    if 'train' not in entries_by_split:
        return DatasetLayout()
    class_list = class_lists[0]
    if len(class_lists) > 1 and 'names' in settings:
        class_list = _resolve_data_file_path(settings['names'], data_file, root)
    config = _read_class_list(class_list)
    declared_count = settings.get('classes', '')
    if declared_count.isdecimal() and float(declared_count) != len(config.classes):
        raise InputError(f'{data_file}: classes is {declared_count}, but {class_list} has {len(config.classes)} names.')
    for split, entries in entries_by_split.items():
        config.image_sources[split] = [_resolve_data_file_path(entry, data_file, root) for entry in entries]

    def list_images(split: str) -> LocatedImages:
        split_images = LocatedImages([], {})
        for list_file in config.image_sources[split]:
            names = read_entries(list_file)
            if not (root / 'data').is_dir():  # CVAT prefixes every path with a directory that it does not export
                names = [name.removeprefix('data/') for name in names]
            images = find_images(names, [], [list_file.parent, root], root, None)
            split_images.paths.extend(images.paths)
            split_images.guessed_paths.update(images.guessed_paths)
        return split_images

    layout = build_layout_from_config(config, list_images, LabelFinder(), root, unlabelled)
    layout.files.append(data_file)
    return layout


def _select_image_lists(data_file: Path, settings: dict[str, str]) -> dict[str, list[str]]:
    """Return the paths of each split's image lists in an ``obj.data``. CVAT writes a key for every subset."""
    paths_by_split = defaultdict(list)
    unknown_keys = []
    for key, path in settings.items():
        is_list = path.lower().endswith('.txt') and key not in _NON_SPLIT_KEYS and not key.startswith('#')
        if not is_list and not (path and key.lower() in STANDARD_SPLIT_NAMES):
            continue
        if split := find_split_in_path(key):
            paths_by_split[split].append(path)
        else:
            unknown_keys.append(key)
    # Without a train list, the directories are read instead, and the images of an unknown list would default to train.
    if 'train' not in paths_by_split:
        with wrap_parse_errors(data_file):
            for key in unknown_keys:
                parse_declared_split(key)
    return paths_by_split


def _build_layout_from_directories(root: Path, class_lists: list[Path], unlabelled: str | None) -> DatasetLayout:
    """Build the splits from every image directory that has label files. Each uses the nearest class list."""
    config_by_class_list = {file: _read_class_list(file) for file in class_lists}
    images = list_readable_files(root, IMAGE_SUFFIXES)
    # labelImg can save label files to any directory, and writes classes.txt there.
    extra_directories = []
    if len(class_lists) == 1 and class_lists[0].parent not in {root, *(image.parent for image in images)}:
        extra_directories.append(class_lists[0].parent)
    finder = LabelFinder(extra_directories)
    labeled_directories = {image.parent for image in images if finder.find_label_file(image)}
    splits_by_image, list_files = _read_split_lists(root, images)
    evidence = [
        SplitEvidence(image.parent, image_path=str(image), declared_split=declared_split)
        for image in images
        if image.parent in labeled_directories
        for declared_split in splits_by_image.get(image, [''])
    ]
    assignment = assign_splits(evidence, root)
    paths_by_split = assignment.group_by_split(image.image_path for image in evidence)

    @functools.cache
    def find_config(directory: Path) -> DatasetConfig:
        nearest_lists = _find_nearest_class_lists(directory, class_lists)
        config = config_by_class_list[nearest_lists[0]]
        if any(config_by_class_list[file].classes != config.classes for file in nearest_lists):
            names = format_items(list(map(str, nearest_lists)))
            raise InputError(f'The classes of {directory} could be defined by any of {names}. Keep only one.')
        return config

    def read_split(split: str) -> AnnotationTable:
        split_images = LocatedImages(paths_by_split[split], {})
        source = Path(os.path.commonpath([os.path.dirname(path) or '.' for path in split_images.paths]) or '.')
        return read_split_table(source, split_images, finder, lambda file: find_config(file.parent), split, unlabelled)

    return DatasetLayout(
        {split: functools.partial(read_split, split) for split in paths_by_split},
        [*class_lists, *(file.with_name(_LABEL_STUDIO_CLASS_FILE) for file in class_lists), *list_files],
        assignment.warnings,
    )


def _find_nearest_class_lists(directory: Path, class_lists: list[Path]) -> list[Path]:
    """Return the class lists in ``directory`` or in its nearest ancestor that has any; failing that, all of them."""
    for ancestor in map(os.path.abspath, (directory, *directory.parents)):
        if files := [file for file in class_lists if os.path.abspath(file.parent) == ancestor]:
            return files
    return class_lists


def _read_split_lists(root: Path, images: list[Path]) -> tuple[dict[Path, list[str]], list[Path]]:
    """Return the splits whose lists, such as ``val.txt``, name each image, and the lists that name any image."""
    image_stems = {image.stem for image in images}
    split_by_list = {
        file: split
        for file in list_readable_files(root, ('.txt',))
        if file.stem not in image_stems and (split := get_list_split(file))
    }
    if not split_by_list:
        return {}, []
    file_index = FileIndex(images, root)
    splits_by_image = defaultdict(list)
    used_lists = set()
    for list_file, split in split_by_list.items():
        for entry in read_optional_entries(list_file):
            for image in file_index.find_files(entry, split):
                splits_by_image[image].append(split)
                used_lists.add(list_file)
    return splits_by_image, sorted(used_lists)
