"""Reading of the image lists in a Pascal VOC dataset's ``ImageSets`` directory."""

import functools
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ....utils.errors import InputError
from ....utils.paths import resolve_case_insensitive
from ..parsing import wrap_parse_errors
from ..splits.image_lists import FileIndex, get_list_split, get_reversed_components, read_entries, read_optional_entries
from ..splits.names import STANDARD_SPLIT_NAMES, find_split_in_path, parse_declared_split, tokenize_name

# A row of a per-class list such as cat_train.txt: an image name, and a flag for whether it shows the class.
_CLASS_LIST_ROW = re.compile(r'.*\s(-1|0|1)')


@dataclass
class ImageSets:
    #: The XML files by declared split, with `''` for those in no list. A listed file may not exist.
    files_by_split: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    #: The lists that were recognized.
    list_files: list[Path] = field(default_factory=list)


def read_image_sets(xml_files: list[Path], root: Path) -> ImageSets:
    """Group ``xml_files`` by the lists that name them. If a list defines train, unlisted files are excluded."""

    @functools.cache
    def find_base_directory(directory: Path) -> Path:
        ancestors = [directory.parent, *(path for path in (directory, *directory.parents) if path.is_relative_to(root))]
        return next((path for path in ancestors if resolve_case_insensitive(path / 'ImageSets').is_dir()), root)

    files_by_base_directory = defaultdict(list)
    for file in xml_files:
        files_by_base_directory[find_base_directory(file.parent)].append(file)
    image_sets = ImageSets()
    for base_directory, files in sorted(files_by_base_directory.items()):
        _add_lists(image_sets, base_directory, files)

    xml_directories = {file.parent for file in xml_files}
    directory_splits = {find_split_in_path(os.path.relpath(directory, root)) for directory in xml_directories}
    if 'train' not in image_sets.files_by_split or len(directory_splits) > 1:
        listed_files = {file for files in image_sets.files_by_split.values() for file in files}
        image_sets.files_by_split[''] = [file for file in xml_files if file not in listed_files]
    return image_sets


def _list_text_files(directory: Path) -> list[Path]:
    return sorted(resolve_case_insensitive(directory).glob('[!.]*.[tT][xX][tT]'))


def _add_lists(image_sets: ImageSets, base_directory: Path, xml_files: list[Path]) -> None:
    """Add the lists of one ``base_directory``, such as ``VOC2007``, to ``image_sets``."""
    main_lists = {}
    for list_file in _list_text_files(base_directory / 'ImageSets' / 'Main'):
        entries = read_entries(list_file)
        if '_' in list_file.stem and all(map(_CLASS_LIST_ROW.fullmatch, entries)):
            image_sets.list_files.append(list_file)
        else:
            main_lists[list_file] = entries
    # Lists outside ImageSets/Main may have other purposes, so they can only define val and test.
    fallback_lists = {}
    if not main_lists:
        for list_file in _list_text_files(base_directory / 'ImageSets') + _list_text_files(base_directory):
            if get_list_split(list_file) in ('val', 'test'):
                fallback_lists[list_file] = read_optional_entries(list_file)
    if not main_lists and not fallback_lists:
        return
    file_index = FileIndex(xml_files, base_directory)

    def add_entries(split: str, entries: list[str], must_exist: bool) -> None:
        for entry in entries:
            if files := file_index.find_files(entry, split):
                image_sets.files_by_split[split] += files
            elif must_exist:
                image_sets.files_by_split[split].append(xml_files[0].parent / f'{entry}.xml')

    val_entries = []
    for list_file, entries in (main_lists | fallback_lists).items():
        if (split := get_list_split(list_file)) in ('val', 'test'):
            add_entries(split, entries, must_exist=bool(main_lists) and list_file.stem.lower() in STANDARD_SPLIT_NAMES)
            image_sets.list_files.append(list_file)
            if split == 'val':
                val_entries += entries

    train_lists = [file for file in main_lists if get_list_split(file) == 'train']
    train_lists = [file for file in train_lists if file.stem == 'train'] or train_lists
    trainval_lists = [file for file in main_lists if ''.join(tokenize_name(file.stem)) == 'trainval']
    if not train_lists and not trainval_lists:
        train_lists = [file for file in main_lists if find_split_in_path(file.stem) == 'train']
    image_sets.list_files += train_lists + trainval_lists
    train_entries = [entry for file in train_lists for entry in main_lists[file]]
    if not train_entries:
        val_paths = {tuple(get_reversed_components(entry)) for entry in val_entries}
        trainval_entries = [entry for file in trainval_lists for entry in main_lists[file]]
        train_entries = [entry for entry in trainval_entries if tuple(get_reversed_components(entry)) not in val_paths]
    if train_entries:
        add_entries('train', train_entries, must_exist=True)
    elif train_lists or trainval_lists:
        raise InputError(f'{(train_lists + trainval_lists)[0]} lists no images to train on.')
    else:
        _check_list_names(main_lists, len(xml_files))


def _check_list_names(entries_by_list: dict[Path, list[str]], image_count: int) -> None:
    """Reject a partial list whose name is no known split. Without a train list, its images would default to train."""
    for list_file, entries in entries_by_list.items():
        if 0 < len(entries) < image_count and not get_list_split(list_file):
            with wrap_parse_errors(list_file):
                parse_declared_split(list_file.stem)
