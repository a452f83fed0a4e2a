"""The entry point for reading datasets: it detects the format, joins datasets and defines the splits."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..spec import SPLIT_VERSION
from ..utils.errors import InputError, format_items
from . import dataset_warnings
from .annotation_table import AnnotationTable
from .diagnostics import describe_unrecognized_dataset
from .duplicates import find_duplicates, find_exact_duplicates
from .fingerprints import get_fingerprints
from .formats import READERS
from .formats.coco import is_official_coco_file
from .formats.dataset_layout import DatasetLayout
from .formats.splits.names import find_split_in_path, parse_split_name
from .holdout import Holdout, hold_out_groups, hold_out_images
from .leakage import SplitLeakage
from .merging import merge_tables
from .unused_files import describe_unused_files
from .validation import validate_images

#: The path of one dataset, or the paths of several that are joined.
DataPaths = Path | str | Sequence[Path | str]
_SPLITS = ('train', 'val', 'test')
# The split_version that finds only byte-for-byte duplicates, holds out single images rather than groups, and derives
# no split from the directory name of a joined dataset.
_PER_IMAGE_SPLIT_VERSION = 1


def _find_layout(path: Path, unlabelled: str | None) -> DatasetLayout:
    """Return the layout of the first format that has splits in ``path``.

    The errors of the formats before it become warnings, so that a stray file does not make the dataset unreadable.
    """
    errors = []
    for format_reader in READERS:
        try:
            layout = format_reader.find_layout(path, unlabelled)
        except InputError as error:
            errors.append(error)
            continue
        if layout.readers:
            return replace(layout, warnings=layout.warnings + [f'Ignored: {error}' for error in errors])
    if errors:
        raise errors[0]
    raise InputError(describe_unrecognized_dataset(path))


class DatasetReader:
    """Reads a dataset in any supported format. Each split is read on first use and cached.

    A split passes through three stages: *raw*, as parsed from the annotation files; *full*, validated against the
    images (:meth:`read_full_split`); and final, with duplicates removed and the holdout applied (:meth:`read_split`).

    Args:
        path: A dataset directory or a file that annotates many images, or a list of them whose splits are joined.
        decode: Whether to decode every image to detect corrupt files. Otherwise validation reads only the headers.
        unlabelled: How to treat images without annotations: ``'background'``, ``'skip'``, or ``None`` for the format's
            default.
        split_version: The rules for duplicates and for the holdout; see ``SPLIT_VERSION``.

    Attributes:
        parts: The reader of each joined dataset, or ``[self]`` for a single dataset.
    """

    def __init__(
        self, path: DataPaths, decode: bool = False, unlabelled: str | None = None, split_version: int = SPLIT_VERSION
    ) -> None:
        paths = [path] if isinstance(path, os.PathLike | str) else list(path)
        if not paths:
            raise InputError('Expected at least one dataset path, got an empty list.')
        self.path = Path(paths[0]).expanduser()
        if not self.path.exists():
            raise InputError(f'The dataset {self.path} does not exist.')
        if unlabelled not in (None, 'skip', 'background'):
            raise InputError(f"unlabelled must be 'skip' or 'background', got {unlabelled!r}.")
        if split_version not in (_PER_IMAGE_SPLIT_VERSION, SPLIT_VERSION):
            raise InputError(
                f'split_version must be {_PER_IMAGE_SPLIT_VERSION} or {SPLIT_VERSION}, got {split_version!r}.'
            )
        self.decode = decode
        self.unlabelled = unlabelled
        self.split_version = split_version
        self._raw_tables: dict[str, AnnotationTable] = {}
        self._full_tables: dict[str, AnnotationTable] = {}
        self.members: list[DatasetReader]
        if len(paths) == 1:
            self.members = [self]
            self.layout = _find_layout(self.path, unlabelled)
        else:
            self.members = [DatasetReader(member_path, False, unlabelled, split_version) for member_path in paths]
            self.layout = self._join_layouts()

    @property
    def name(self) -> str:
        """The last component of each dataset's path, for use in a title."""
        return ' + '.join(Path(os.path.abspath(member.path)).name for member in self.members)

    @property
    def data_root(self) -> str | list[str]:
        """The value of ``data_root`` in a config: one absolute path, or a list for joined datasets."""
        paths = [str(member.path.absolute()) for member in self.members]
        return paths if len(paths) > 1 else paths[0]

    @functools.cached_property
    def splits(self) -> list[str]:
        """The splits that the files define. A val split without images is omitted if there is a train split."""
        splits: list[str] = [split for split in _SPLITS if split in self.layout.readers]
        if 'train' in splits and 'val' in splits:
            val_table = self._read_raw_split('val')
            if not val_table.paths and not val_table.errors:
                splits.remove('val')
        return splits

    @functools.cached_property
    def uses_holdout(self) -> bool:
        """Whether val is held out from train, because the dataset has no val split or it is a copy of train."""
        if 'train' not in self.splits:
            return False
        if 'val' not in self.splits:
            return True
        if self._read_raw_split('val').is_official:  # avoids reading COCO's large train file
            return False
        return self._leakage.is_copy_of_train('val') and self._leakage.train_image_count > 1

    def read_full_split(self, split: str) -> AnnotationTable:
        """Return ``split`` as the files define it, validated. Errors are collected in the table and not raised."""
        name = find_split_in_path(split) or split
        if name not in self.splits:
            raise InputError(f'{self.path} has no {split} split; it has {", ".join(self.splits)}.')
        if name not in self._full_tables:
            self._full_tables[name] = self._validate_split(name)
        return self._full_tables[name]

    def read_split(self, split: str) -> AnnotationTable:
        """Return ``split`` as training and evaluation use it: train shares no image with val or test."""
        name = find_split_in_path(split)
        if name == 'test' and 'train' in self.splits and self._leakage.is_copy_of_train('test'):
            raise InputError(
                f'The test split of {self.path} repeats the training images, so its AP would be too high. '
                'To score those images, use the split train.'
            )
        if name in ('train', 'val') and self.uses_holdout:
            indices = self._holdout.train if name == 'train' else self._holdout.val
            return self._leak_free_train_table.select_images(indices)
        if name == 'train':
            return self._leak_free_train_table
        return self.read_full_split(split)

    def get_classes(self) -> list[str]:
        """Return the classes that have training objects, sorted, so that their order does not depend on the format."""
        table = self.read_full_split(self.splits[0])
        table.raise_errors()
        classes = sorted(table.count_objects_by_class())
        if not classes:
            raise InputError(f'{table.source} has no usable boxes.')
        if 'val' in self.splits and (error := self.find_val_class_error(classes)):
            raise InputError(error)
        return classes

    def find_val_class_error(self, train_classes: Sequence[str]) -> str | None:
        """Return an error message if val has objects but none of ``train_classes``, so that AP is undefined."""
        val_table = self.read_full_split('val')
        val_only_classes = val_table.find_classes_outside(train_classes)
        if not val_only_classes or len(val_only_classes) < len(val_table.count_objects_by_class()):
            return None
        return (
            f'The val split of {self.path} has only the classes {format_items(val_only_classes, 10)}; '
            f'expected at least one of the train classes {format_items(train_classes, 10)}.'
        )

    def find_unmatched_names(self, names: Sequence[str]) -> list[str]:
        """Return the ``names`` that match no class of any split."""
        unmatched_names = list(names)
        for split in self.splits:
            if unmatched_names and self._get_image_paths(split):
                unmatched_names = self._read_raw_split(split).find_unmatched_names(unmatched_names)
        return unmatched_names

    def collect_warnings(self) -> list[str]:
        """Return a warning for everything that was guessed, excluded or not used. This reads every split."""
        warnings = list(self.layout.warnings)
        used_files: list[Path | str] = [*self.layout.files]
        for split in self.layout.readers:
            try:
                table = self._full_tables.get(split) or self._read_raw_split(split)
            except InputError as error:
                warnings.append(f'The {split} split cannot be read: {error}')
                continue
            used_files += [*table.files, *table.paths]
            warnings += table.warnings
            warnings += dataset_warnings.describe_case_variants(table)
            warnings += dataset_warnings.describe_guessed_paths(table, split)
        tables_by_split = {split: table for split, table in self._raw_tables.items() if table.paths}
        warnings += dataset_warnings.describe_untrained_classes(tables_by_split)
        warnings += dataset_warnings.describe_leakage(self._leakage, self.uses_holdout)
        warnings += dataset_warnings.describe_holdout_exclusions(self._find_holdout_exclusions())
        for member in self.members:
            # The directory of any other annotation file is not searched, since it may hold unrelated datasets.
            if member.path.is_dir():
                warnings += describe_unused_files(member.path, used_files)
            elif member.path.suffix.lower() in ('.yaml', '.yml'):
                warnings += describe_unused_files(member.path.parent, used_files)
        return warnings

    def _infer_split_from_directory(self) -> str | None:
        """Return ``'val'`` or ``'test'`` if this dataset has no splits and its directory is named like one."""
        if self.split_version == _PER_IMAGE_SPLIT_VERSION or self.splits != ['train']:
            return None
        directory = self.path if self.path.is_dir() else self.path.parent
        split_name = parse_split_name(Path(os.path.abspath(directory)).name)
        if split_name and split_name.is_exact and split_name.split != 'train':
            return split_name.split
        return None

    def _join_layouts(self) -> DatasetLayout:
        """Return a layout in which each split merges that split of all datasets."""
        directory_splits = [member._infer_split_from_directory() for member in self.members]
        if all(directory_splits):  # no training data would remain, so the directory names are ignored
            directory_splits = [None] * len(self.members)
        readers_by_split: dict[str, list[Callable[[], AnnotationTable]]] = {}
        for member, directory_split in zip(self.members, directory_splits, strict=True):
            for split in member.splits:
                if split == 'train' or not member._leakage.is_copy_of_train(split):
                    read_table = functools.partial(member._read_raw_split, split)
                    readers_by_split.setdefault(directory_split or split, []).append(read_table)

        def read_joined_split(split: str) -> AnnotationTable:
            return merge_tables([read_table() for read_table in readers_by_split[split]], self._find_duplicates)

        return DatasetLayout(
            readers={split: functools.partial(read_joined_split, split) for split in readers_by_split},
            files=[file for member in self.members for file in member.layout.files],
            warnings=[warning for member in self.members for warning in member.layout.warnings],
        )

    def _read_raw_split(self, split: str) -> AnnotationTable:
        if split not in self._raw_tables:
            self._raw_tables[split] = self.layout.readers[split]()
        return self._raw_tables[split]

    def _get_image_paths(self, split: str) -> list[str]:
        """Return the image paths of ``split``, or none if it is absent or unreadable.

        The error of an unreadable split is raised when that split itself is requested.
        """
        if split not in self.layout.readers:
            return []
        try:
            return self._read_raw_split(split).paths
        except InputError:
            return []

    def _validate_split(self, split: str) -> AnnotationTable:
        table = self._read_raw_split(split)
        should_decode = self.decode
        if self.decode and self._uses_fingerprints:  # fingerprinting decodes each image, and fails for a corrupt one
            should_decode = not all(get_fingerprints(table.paths))
        table = validate_images(table, should_decode).drop_invalid_boxes()
        errors = table.errors + self._find_cross_split_guesses(split)
        # Some errors, such as COCO boxes given as corners, are detectable only in each dataset separately.
        for member in self.members:
            if member is not self and split in member.splits:
                errors = list(dict.fromkeys(errors + member.read_full_split(split).errors))
        return replace(table, errors=errors)

    def _find_cross_split_guesses(self, split: str) -> list[str]:
        """Return an error for each missing image of ``split`` whose guessed path is an image of another split."""
        guessed_paths = self._read_raw_split(split).guessed_paths
        if not guessed_paths:
            return []
        errors = []
        for other_split in self.splits:
            if other_split == split:
                continue
            for path in guessed_paths.keys() & self._get_image_paths(other_split):
                if self._read_raw_split(other_split).guessed_paths.get(path) != guessed_paths[path]:
                    errors.append(f'{guessed_paths[path]}: the image is missing; {path} is in the {other_split} split')
        return sorted(errors)

    def _is_official_coco(self) -> bool:
        for split in ('val', 'train'):  # val first, which avoids reading COCO's large train file
            if self._get_image_paths(split):
                table = self._read_raw_split(split)
                return is_official_coco_file(table.source.name.replace('train', 'val'), len(table.classes))
        return False

    @functools.cached_property
    def _uses_fingerprints(self) -> bool:
        """Whether images are compared by content. COCO is exempt: its splits are fixed, and decoding takes minutes."""
        if self.split_version == _PER_IMAGE_SPLIT_VERSION:
            return False
        return not any(member._is_official_coco() for member in self.members)

    def _find_duplicates(self, query_paths: list[str], reference_paths: list[str]) -> dict[str, str]:
        if self._uses_fingerprints:
            return find_duplicates(query_paths, reference_paths)
        return find_exact_duplicates(query_paths, reference_paths)

    @functools.cached_property
    def _leakage(self) -> SplitLeakage:
        train_paths = self._get_image_paths('train')
        duplicates_by_split: dict[str, dict[str, str]] = {
            split: self._find_duplicates(train_paths, self._get_image_paths(split)) for split in ('val', 'test')
        }
        return SplitLeakage(len(train_paths), duplicates_by_split)

    @functools.cached_property
    def _leak_free_train_table(self) -> AnnotationTable:
        table = self.read_full_split('train')
        indices = [index for index, path in enumerate(table.paths) if not self._leakage.is_leaked(path)]
        return table.select_images(indices)

    @functools.cached_property
    def _holdout(self) -> Holdout:
        table = self._leak_free_train_table
        return hold_out_groups(table) if self._uses_fingerprints else hold_out_images(table)

    def _find_holdout_exclusions(self) -> list[str]:
        """Return the training images that the holdout assigns to neither train nor val."""
        if not self.uses_holdout or self.read_full_split('train').errors:
            return []
        assigned_paths = {*self.read_split('train').paths, *self.read_split('val').paths}
        train_paths = self._get_image_paths('train')
        return [path for path in train_paths if path not in assigned_paths and not self._leakage.is_leaked(path)]
