"""Selection of the COCO files to read among the JSON files of a dataset, without parsing them."""

import re
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

from ....utils.errors import InputError
from ....utils.paths import resolve_case_insensitive
from ...text_files import read_bytes_with_limit
from ..format_detection import (
    find_nearby_files,
    get_dataset_root,
    is_label_studio,
    is_labelme,
    is_nested_export_file,
    read_json_prefix,
)
from ..splits.names import extract_words, find_split_in_path
from .records import MAX_COCO_FILE_BYTES

_OTHER_TASK_PREFIXES = ('captions_', 'person_keypoints_', 'stuff_', 'panoptic_', 'image_info_')
# Files with these prefixes may contain boxes, but are read only if their split has no other file.
_FALLBACK_PREFIXES = ('labels_', 'lvis_')
_OFFICIAL_CLASS_COUNT = 80
# The official train files are over 300 MB. A smaller file with such a name is a custom dataset in COCO's layout.
_MIN_OFFICIAL_TRAIN_BYTES = 2**28


def is_official_coco_file(file: Path | str, class_count: int) -> bool:
    """Return whether ``file`` is a val file of the COCO dataset, as opposed to a custom dataset in its layout."""
    has_official_name = re.fullmatch(r'instances_(mini)?val20\d\d\.json', Path(file).name) is not None
    return has_official_name and class_count == _OFFICIAL_CLASS_COUNT


def is_official_train_file(file: Path) -> bool:
    """Return whether ``file`` has the name and size of a train file of the COCO dataset."""
    has_official_name = re.fullmatch(r'instances_train20\d\d\.json', file.name) is not None
    return has_official_name and file.stat().st_size > _MIN_OFFICIAL_TRAIN_BYTES


def select_files(path: Path) -> list[Path]:
    """Return the annotation files to read. Of alternatives for one split, such as several years, one is selected."""
    files = [
        file for file in find_nearby_files(path, '.json') if not is_label_studio(file) and not _is_only_labelme(file)
    ]
    if path.is_file():
        return files
    files = [file for file in files if not file.name.startswith(_OTHER_TASK_PREFIXES)]
    coco_files = {file for file in files if _has_list(file, 'bbox' if _is_fallback(file) else 'images|annotations')}

    files_by_split: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        split = find_split_in_path(file.relative_to(path))
        # A split's corrupt file must be reported, whereas an unrelated file such as `eval.json` is ignored.
        is_expected = file.parent.name.lower() == 'annotations' or (coco_files and 'eval' not in file.stem.lower())
        if file in coco_files or (split and is_expected and _has_conventional_name(file)):
            files_by_split[split].append(file)
    files_without_split = files_by_split.pop(None, [])
    if 'train' not in files_by_split:
        files_by_split['train'] = [file for file in files_without_split if _has_list(file, 'annotations')]
    return [
        file for split, candidates in files_by_split.items() for file in _select_split_files(candidates, split, path)
    ]


def _is_only_labelme(file: Path) -> bool:
    return is_labelme(file) and not _has_list(file, 'images')


def _is_fallback(file: Path) -> bool:
    return file.name.startswith(_FALLBACK_PREFIXES)


def _has_conventional_name(file: Path) -> bool:
    words = extract_words(file.stem)
    return all(word in ('instances', 'annotations', 'coco') or find_split_in_path(word) for word in words)


def _has_list(file: Path, key_pattern: str) -> bool:
    """Return whether ``file`` is a JSON object that contains a list under a key that matches ``key_pattern``."""
    pattern = re.compile(rf'"({key_pattern})"\s*:\s*\['.encode())
    prefix = read_json_prefix(file)
    if not prefix.startswith(b'{'):
        return False
    return bool(
        pattern.search(prefix) or pattern.search(read_bytes_with_limit(file, MAX_COCO_FILE_BYTES).replace(b'\0', b''))
    )


def _select_split_files(files: list[Path], split: str | None, root: Path) -> list[Path]:
    """Return the files that together form ``split``. Raise if two of them are versions of the same file."""
    if len(files) < 2:
        return files
    files = [file for file in files if _has_list(file, 'annotations')] or files
    files = [file for file in files if not _is_fallback(file)] or files
    if all(re.fullmatch(r'instances_[a-z]+20\d\d\.json', file.name) for file in files):
        files = [file for file in files if file.name == f'instances_{split}2017.json'] or files

    def describe_conflict(first_file: Path, second_file: Path) -> str:
        return f'Both {first_file} and {second_file} could be the {split} split. Move one out of the dataset.'

    file_by_subset: dict[Hashable, Path] = {}
    for file in files:
        first_file = file_by_subset.setdefault(_get_subset_key(file, split, root), file)
        if first_file != file:
            raise InputError(describe_conflict(first_file, file))
    if len(files) > 1 and None in file_by_subset:
        second_file = next(file for file in files if file != file_by_subset[None])
        raise InputError(describe_conflict(file_by_subset[None], second_file))
    return files


def _get_subset_key(file: Path, split: str | None, root: Path) -> Hashable:
    """Return a key for the subset of ``split`` that ``file`` covers, or ``None`` if it may cover the entire split.

    Files cover different subsets if they have separate image directories (two exports, or the subsets of a project),
    or if they are evaluation sets with different names, such as ``test`` and ``holdout``.
    """
    export_root = get_dataset_root(file)
    export_image_directory = resolve_case_insensitive(export_root / 'images')
    subset_image_directory = resolve_case_insensitive(export_image_directory / file.stem.removeprefix('instances_'))
    if subset_image_directory.is_dir():
        return subset_image_directory
    if export_root != root and export_image_directory.is_dir():
        return export_image_directory
    if is_nested_export_file(file, root):
        return file.parent
    if split != 'train':
        return frozenset(filter(find_split_in_path, extract_words(file.relative_to(root))))
    return None
