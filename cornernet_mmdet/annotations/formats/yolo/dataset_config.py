"""Parsing of YOLO's ``data.yaml``, which defines the classes and the image sources of each split."""

import os
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ....utils.errors import InputError
from ....utils.paths import list_subdirectories, resolve_case_insensitive
from ...annotation_table import MAX_CLASSES, normalize_class_name
from ...text_files import read_bytes_with_limit
from ..splits.names import STANDARD_SPLIT_NAMES, find_split_in_path

_YAML_SUFFIXES = ('.yaml', '.yml')
_CONVENTIONAL_STEMS = ('data', 'dataset')


@dataclass
class DatasetConfig:
    """The content of a ``data.yaml``, or of Darknet's equivalent files."""

    file: Path  # the file that defines the classes
    classes: dict[int, str]  # class name by class id
    keypoint_value_count: int = 0  # the product of `kpt_shape`: the values after the box in each row
    image_sources: dict[str, list[Path]] = field(default_factory=dict)  # each split's directories and image lists
    warnings: list[str] = field(default_factory=list)
    declares_splits: bool = True  # false if `image_sources` is inferred from directory names
    has_polygons: bool = False

    @property
    def all_image_sources(self) -> list[Path]:
        return [source for sources in self.image_sources.values() for source in sources]


def find_dataset_config(path: Path) -> DatasetConfig | None:
    """Parse the file ``path``, or the only dataset YAML file in the directory ``path`` or else in a subdirectory."""
    content_by_file = _load_dataset_yamls([path] if path.is_file() else _list_yaml_files([path]))
    content_by_file = content_by_file or _load_dataset_yamls(_list_yaml_files(list_subdirectories(path)))
    if not content_by_file:
        return None
    files = [file for file in content_by_file if file.stem == 'data'] or list(content_by_file)
    if len(files) > 1:
        names = [str(file.relative_to(path)) for file in files]
        raise InputError(f'{path} has several YOLO dataset files: {names}. Pass one of them as the dataset.')
    (file,) = files
    content = content_by_file[file]
    config = DatasetConfig(file, _parse_classes(file, content), _parse_keypoint_value_count(file, content))
    config.has_polygons = content.get('task') in ('segment', 'obb')
    base_path = _parse_base_path(content)
    if entries_by_split := _parse_split_entries(file, content, base_path):
        _resolve_image_sources(config, entries_by_split, base_path)
    else:
        config.image_sources = _find_default_image_sources(file.parent)
        config.declares_splits = False
    _check_nested_configs(config)
    return config


def _check_nested_configs(config: DatasetConfig) -> None:
    """Reject an image source whose own ``data.yaml`` gives a class id another name than ``config`` does."""
    directories = {parent for source in config.all_image_sources for parent in source.resolve().parents[:2]}
    for directory in directories - set(config.file.resolve().parents):
        file = directory / 'data.yaml'
        if not file.is_file():
            continue
        content = _load_dataset_yamls([file]).get(file, {})
        if 'names' not in content:
            continue
        for class_id, name in _parse_classes(file, content).items():
            if config.classes.get(class_id, name).casefold() != name.casefold():
                raise InputError(
                    f'Class {class_id} is {config.classes[class_id]!r} in {config.file}, but {name!r} in {file}. '
                    'Renumber the classes in the label files, or remove that file.'
                )


def _list_yaml_files(directories: list[Path]) -> list[Path]:
    return [file for directory in directories for file in sorted(directory.glob('[!.]*.[yY]*')) if file.is_file()]


def _load_dataset_yamls(files: list[Path]) -> dict[Path, dict[str, Any]]:
    """Return the content of those ``files`` that are YAML files and define a dataset."""
    content_by_file = {}
    for file in files:
        if file.suffix.lower() not in _YAML_SUFFIXES:
            continue
        try:
            # BaseLoader keeps every value as text, so that a class called "no" or "007" keeps its name.
            content = yaml.load(read_bytes_with_limit(file), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError, InputError) as error:
            if len(files) == 1 or file.stem in _CONVENTIONAL_STEMS:
                raise InputError(f'{file} is not valid YAML: {" ".join(str(error).split())}') from None
            continue
        # A model definition also has `nc`, and is recognized by `backbone`.
        if isinstance(content, dict) and {'names', 'nc'} & content.keys() and 'backbone' not in content:
            content_by_file[file] = content
    return content_by_file


def _parse_classes(file: Path, content: dict[str, Any]) -> dict[int, str]:
    declared_count = str(content.get('nc', ''))
    if 'names' not in content:
        if not declared_count.isdecimal() or not 1 <= float(declared_count) <= MAX_CLASSES:
            raise InputError(
                f'{file}: without names, nc must be an integer from 1 to {MAX_CLASSES}, got {declared_count!r:.80}.'
            )
        return {class_id: f'class_{class_id}' for class_id in range(int(declared_count))}
    names = content['names']
    name_by_id = dict(enumerate(names)) if isinstance(names, list) else names
    expectation = f'{file}: names must be a list of class names or a mapping from class ids to names'
    if not isinstance(name_by_id, dict) or not name_by_id:
        raise InputError(f'{expectation}, got {names!r:.80}.')
    for class_id, name in name_by_id.items():
        if not str(class_id).isdecimal() or not isinstance(name, str) or not name.strip():
            raise InputError(f'{expectation}, got the entry {class_id}: {reprlib.repr(name)}.')
    # In a list, a name that is missing or split at a comma would shift all later class ids.
    if isinstance(names, list) and declared_count.isdecimal() and float(declared_count) != len(names):
        raise InputError(f'{file}: nc is {declared_count}, but there are {len(names)} names.')
    return {int(class_id): normalize_class_name(name) for class_id, name in name_by_id.items()}


def _parse_keypoint_value_count(file: Path, content: dict[str, Any]) -> int:
    shape = content.get('kpt_shape') or ['0', '0']
    if not (isinstance(shape, list) and len(shape) == 2 and all(str(size).isdecimal() for size in shape)):
        raise InputError(f'{file}: kpt_shape must be two integers, such as [17, 3], got {reprlib.repr(shape)}.')
    return int(shape[0]) * int(shape[1])


def _is_empty(value: object) -> bool:
    return value in ('', 'null', '~', [])


def _is_image_source(path: Path) -> bool:
    return os.path.isdir(path) or (path.suffix.lower() == '.txt' and os.path.isfile(path))


def _parse_base_path(content: dict[str, Any]) -> str:
    """Return the value of ``path``, which the split entries are relative to."""
    base_path = content.get('path', '')
    return '' if _is_empty(base_path) else os.path.expanduser(str(base_path).replace('\\', '/'))


def _parse_split_entries(file: Path, content: dict[str, Any], base_path: str) -> dict[str, list[str]]:
    """Return the unresolved paths of each split. A non-standard key, such as ``holdout``, needs an existing path."""
    entries_by_split: dict[str, list[str]] = {}
    for key, value in content.items():
        split = find_split_in_path(key)
        if not split or _is_empty(value):
            continue
        items = value if isinstance(value, list) else [value]
        entries = [item.replace('\\', '/') for item in items if isinstance(item, str)]
        if key.lower() in STANDARD_SPLIT_NAMES:
            if len(entries) < len(items):
                raise InputError(f'{file}: {key} must be a path or a list of paths, got {reprlib.repr(value)}.')
            entries_by_split.setdefault(split, []).extend(entries)
        elif split != 'train':
            for entry in entries:
                if any(_is_image_source(directory / entry) for directory in (file.parent / base_path, file.parent)):
                    entries_by_split.setdefault(split, []).append(entry)
    return entries_by_split


def _resolve_image_sources(config: DatasetConfig, entries_by_split: dict[str, list[str]], base_path: str) -> None:
    """Set ``config.image_sources``, replacing each missing path with a local equivalent if there is one."""
    file = config.file
    path_by_entry = {
        entry: file.parent / base_path / os.path.expanduser(entry)
        for entries in entries_by_split.values()
        for entry in entries
    }
    guesses = {
        entry: _guess_image_source(file, base_path, entry)
        for entry, path in path_by_entry.items()
        if not os.path.exists(path)
    }
    real_paths = [os.path.realpath(path) for path in (path_by_entry | guesses).values() if path]
    for entry, guess in guesses.items():
        if guess and real_paths.count(os.path.realpath(guess)) == 1:  # two entries must not resolve to one directory
            path_by_entry[entry] = guess
            if guess != file.parent / entry.removeprefix('../'):  # Ultralytics also drops Roboflow's ../
                config.warnings.append(f'{file} refers to {entry}, which does not exist. {guess} is read instead.')
    for split, entries in entries_by_split.items():
        sources = list(dict.fromkeys(path_by_entry[entry] for entry in entries))
        # Roboflow writes a test entry even if it exports no test split.
        if split != 'test' or any(map(os.path.exists, sources)):
            config.image_sources[split] = sources


def _guess_image_source(file: Path, base_path: str, entry: str) -> Path | None:
    """Return the directory or list next to ``file`` that matches the end of ``entry``, a path on another machine."""
    path = file.parent / base_path / entry.removeprefix('../')
    if os.path.exists(path):
        return path
    if not os.path.isabs(entry) and '..' not in entry:
        path = resolve_case_insensitive(file.parent / entry)
        if os.path.exists(path):
            return path
    parts = Path(base_path, entry).parts
    tails = [Path(*parts[start:]) for start in range(len(parts)) if not {'..', '/'} & {*parts[start:]}]
    # The result must include the directory that names the split, or it could contain other splits too.
    if split := find_split_in_path('/'.join(Path(entry).parts[-2:])):
        tails = [tail for tail in tails if find_split_in_path(tail) == split]
    paths = list(filter(os.path.exists, (resolve_case_insensitive(file.parent / tail) for tail in tails)))
    # If both images/train and train exist, the former has the images.
    paths = [path for path in paths if 'images' in path.relative_to(file.parent).as_posix().lower()] or paths
    if len(paths) > 1:
        raise InputError(f'{file} refers to {entry}, which does not exist, and could be {paths[0]} or {paths[1]}.')
    return paths[0] if paths else None


def _find_default_image_sources(root: Path) -> dict[str, list[Path]]:
    """Find ``images/SPLIT``, ``SPLIT/images`` or ``SPLIT`` for a file without split keys. Otherwise all is train."""
    image_root = resolve_case_insensitive(root / 'images')
    sources: dict[str, list[Path]] = {}
    for directory in [*list_subdirectories(image_root), *list_subdirectories(root)]:
        if split := find_split_in_path(directory.name):
            image_directory = resolve_case_insensitive(directory / 'images')
            sources.setdefault(split, []).append(image_directory if image_directory.is_dir() else directory)
    if image_root.is_dir():
        sources.setdefault('train', [image_root])
    return sources or dict(train=[root])
