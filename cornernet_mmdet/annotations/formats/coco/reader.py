"""Reading of COCO datasets: locating the images, assigning splits and building each split's table."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....utils.errors import InputError
from ...annotation_table import AnnotationTable
from ..dataset_layout import DatasetLayout
from ..empty_images import drop_boxless_images, filter_empty_images
from ..format_detection import get_dataset_root
from ..image_finder import LocatedImages, find_images, list_search_directories
from ..label_studio.upload_names import restore_upload_names
from ..shared_directory import find_in_train_directory
from ..splits.assignment import SplitEvidence, assign_splits
from ..splits.markers import count_shared_parts
from ..splits.names import find_split_in_path
from ..table_builder import describe_duplicate_annotation
from .file_selection import is_official_coco_file, is_official_train_file, select_files
from .label_studio_export import rescale_to_upright
from .records import CocoFile, parse_coco_file


class _LoadedFile(NamedTuple):
    table: AnnotationTable
    evidence: list[SplitEvidence]  # one for each image
    keypoint_paths: set[str]  # the images with skipped keypoints


def find_layout(path: Path, unlabelled: str | None = None) -> DatasetLayout:
    """Find the splits. Listed images without boxes are background, unless ``unlabelled`` is ``'skip'``."""
    root = get_dataset_root(path)
    path_overrides: dict[Path, dict[int | None, str]] = defaultdict(dict)

    @functools.cache
    def load_file(file: Path) -> _LoadedFile:
        return _load_file(file, root, path_overrides[file])

    # An entry is a file and an image index. The index None denotes an entire file that is parsed with its split.
    entries: list[tuple[Path, int | None]] = []
    evidence = []
    class_names = []
    for file in select_files(path):
        file_evidence = []
        if not is_official_train_file(file):  # too large to parse unless train is read
            with contextlib.suppress(InputError):  # raised again if its split is read, so other splits remain usable
                file_evidence = load_file(file).evidence
                class_names += load_file(file).table.classes
        entries += [(file, index) for index in range(len(file_evidence))] or [(file, None)]
        evidence += file_evidence or [SplitEvidence(file)]
    for entry_index, image_path in find_in_train_directory(evidence, root).items():
        file, image_index = entries[entry_index]
        path_overrides[file][image_index] = image_path
        evidence[entry_index] = evidence[entry_index]._replace(image_path=image_path)
        load_file.cache_clear()
    assignment = assign_splits(evidence, root, class_names)
    indices_by_split: dict[str, dict[Path, list[int]]] = defaultdict(dict)
    for (file, image_index), split in zip(entries, assignment.splits, strict=True):
        indices = indices_by_split[split].setdefault(file, [])
        if image_index is not None:
            indices.append(image_index)

    def read_split(split: str) -> AnnotationTable:
        tables = []
        for file, indices in indices_by_split[split].items():
            loaded_file = load_file(file)
            if not indices and loaded_file.evidence:
                image_splits = assign_splits(loaded_file.evidence, root).splits
                indices = [index for index, image_split in enumerate(image_splits) if image_split == split]
            table = _select_images(loaded_file.table, indices)
            tables.append(drop_boxless_images(table, loaded_file.keypoint_paths.intersection(table.paths), unlabelled))
        return filter_empty_images(_concatenate_tables(tables), unlabelled)

    return DatasetLayout(
        {split: functools.partial(read_split, split) for split in indices_by_split}, warnings=assignment.warnings
    )


def read_coco_file(file: Path, directories: Sequence[Path]) -> AnnotationTable:
    """Read all annotations in ``file``, ignoring splits. The images are in ``directories``, most likely first."""
    coco_file = parse_coco_file(file, with_split_fields=False)
    images = find_images([image.file_name for image in coco_file.images], directories, (), directories[0], None)
    return _build_table(file, coco_file, images)


def _load_file(file: Path, root: Path, path_overrides: dict[int | None, str]) -> _LoadedFile:
    """Parse ``file`` and locate its images. ``path_overrides`` replaces located paths, by image index."""
    coco_file = parse_coco_file(file)
    images = _locate_images(file, coco_file, root, path_overrides)
    names = [image.file_name for image in coco_file.images]
    if len(images.guessed_paths) == len(names) and find_split_in_path(file.relative_to(root)):
        # The images were moved into this split, so the directory that all names share is obsolete.
        name_parts = [name.replace('\\', '/').split('/') for name in names]
        prefix_length = count_shared_parts([parts[:-1] for parts in name_parts])
        names = ['/'.join(parts[prefix_length:]) for parts in name_parts]
    evidence = [
        SplitEvidence(file, name, path, *image.split_fields)
        for image, name, path in zip(coco_file.images, names, images.paths, strict=True)
    ]
    keypoint_paths = {images.paths[index] for index in coco_file.keypoint_counts}
    return _LoadedFile(_build_table(file, coco_file, images), evidence, keypoint_paths)


def _locate_images(file: Path, coco_file: CocoFile, root: Path, path_overrides: dict[int | None, str]) -> LocatedImages:
    """Locate the images of each declared split in that split's directories."""
    names = [image.file_name for image in coco_file.images]
    if coco_file.is_from_label_studio:
        names = restore_upload_names(names, root)
    indices_by_declared_split = defaultdict(list)
    for index, image in enumerate(coco_file.images):
        indices_by_declared_split[image.split_fields.declared_split].append(index)
    images = LocatedImages([''] * len(names), {})
    for declared_split, indices in indices_by_declared_split.items():
        split = find_split_in_path(declared_split) or find_split_in_path(file.relative_to(root))
        split_names = [names[index] for index in indices]
        paths, guessed_paths = find_images(split_names, *list_search_directories(file, root, split), root, split)
        images.guessed_paths.update(guessed_paths)
        for index, path in zip(indices, paths, strict=True):
            images.paths[index] = path_overrides.get(index, path)
    return images


def _build_table(file: Path, coco_file: CocoFile, images: LocatedImages) -> AnnotationTable:
    """Build the table from the parsed array, with the file's ids and areas, which ``ImageAnnotation`` does not hold."""
    skipped_counts = {
        f'{images.paths[index]}: keypoints give no box': count for index, count in coco_file.keypoint_counts.items()
    }
    table = AnnotationTable.from_rows(
        file,
        list(coco_file.class_ids),
        images.paths,
        [image.size for image in coco_file.images],
        coco_file.rows,
        ids=[image.id for image in coco_file.images],
        class_ids=coco_file.class_ids,
        is_official=is_official_coco_file(file, len(coco_file.class_ids)),
        guessed_paths=images.guessed_paths,
        files=[file],
        warnings=coco_file.warnings,
        skipped=Counter(skipped_counts),
    )
    if not coco_file.is_from_label_studio:
        return table
    # Label Studio's converter for brush masks scales every shape by the image size that it writes.
    return rescale_to_upright(table, coco_file.is_polygon | (coco_file.contributor != 'Label Studio'))


def _select_images(table: AnnotationTable, indices: list[int]) -> AnnotationTable:
    """Return a copy of ``table`` with only these images, including in ``guessed_paths`` and ``skipped``."""
    if len(indices) == len(table.paths):
        return replace(table, warnings=list(table.warnings))
    table = table.select_images(indices)
    paths = set(table.paths)
    return replace(
        table,
        guessed_paths={path: name for path, name in table.guessed_paths.items() if path in paths},
        skipped=Counter({key: count for key, count in table.skipped.items() if key.rpartition(': ')[0] in paths}),
        warnings=list(table.warnings),
    )


def _concatenate_tables(tables: list[AnnotationTable]) -> AnnotationTable:
    """Join the tables of one split's files. Their ids may collide, so images and classes are renumbered."""
    if len(tables) == 1:
        return tables[0]
    label_by_name: dict[str, int] = {}
    paths: list[str] = []
    file_by_path: dict[str, Path] = {}
    rows = []
    errors = []
    for table in tables:
        label_map = np.array([label_by_name.setdefault(name, len(label_by_name)) for name in table.classes], int)
        image_indices = table.image_indices + len(paths)
        rows.append(np.column_stack([image_indices, table.boxes, label_map[table.labels], table.crowd, table.areas]))
        paths += table.paths
        for path in table.paths:
            if (first_file := file_by_path.setdefault(path, table.source)) != table.source:
                errors.append(describe_duplicate_annotation(path, first_file, table.source))
    return AnnotationTable.from_rows(
        tables[0].source,
        list(label_by_name),
        paths,
        np.concatenate([table.sizes for table in tables]),
        np.concatenate(rows),
        class_ids={name: label + 1 for name, label in label_by_name.items()},
        guessed_paths={path: name for table in tables for path, name in table.guessed_paths.items()},
        files=[file for table in tables for file in table.files],
        warnings=[warning for table in tables for warning in table.warnings],
        skipped=sum((table.skipped for table in tables), Counter()),
        errors=errors,
    )
