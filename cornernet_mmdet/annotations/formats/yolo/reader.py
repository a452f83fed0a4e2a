"""Reading of YOLO datasets that have a ``data.yaml``, following Ultralytics' conventions."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from ....image_io.decoding import IMAGE_SUFFIXES
from ....utils.errors import InputError
from ....utils.paths import list_files_recursive
from ...annotation_table import AnnotationTable
from ...text_files import read_lines
from ..dataset_layout import DatasetLayout
from ..image_finder import LocatedImages, find_images
from ..splits.assignment import SplitEvidence, assign_splits
from ..splits.image_lists import read_entries
from .dataset_config import DatasetConfig, find_dataset_config
from .label_files import LabelFinder, get_label_directory, iterate_label_files, read_split_table


def find_layout(path: Path, unlabelled: str | None = None) -> DatasetLayout:
    """Find the splits. ``unlabelled`` applies to images without a label file: ``'skip'`` or ``'background'``."""
    config = find_dataset_config(path)
    if config is None:
        return DatasetLayout()
    sources = config.all_image_sources
    finder = LabelFinder()
    if not any(_has_label_files(source, finder) for source in sources):
        if missing_source := next((source for source in sources if not source.exists()), None):
            raise InputError(f'{config.file} refers to {missing_source}, which does not exist.')
        label_directory = get_label_directory(sources[0]) or sources[0]
        raise InputError(f'The dataset of {config.file} has no .txt label files; expected them in {label_directory}.')
    list_images = functools.partial(_list_images, config)
    layout = build_layout_from_config(config, list_images, finder, config.file.parent, unlabelled)
    class_lists = [(get_label_directory(source) or source) / 'classes.txt' for source in sources]
    for class_list in filter(Path.is_file, class_lists):
        _check_class_order(class_list, config)
    layout.files += [*class_lists, config.file.with_name('classes.txt')]
    return layout


def build_layout_from_config(
    config: DatasetConfig,
    list_images: Callable[[str], LocatedImages],
    finder: LabelFinder,
    root: Path,
    unlabelled: str | None,
) -> DatasetLayout:
    """Build the splits of a ``data.yaml`` or ``obj.data``.

    Args:
        config: The parsed file.
        list_images: Returns the images for a key of ``config.image_sources``.
        finder: The lookup of each image's label file.
        root: The dataset directory.
        unlabelled: How to treat images without a label file: ``'skip'``, ``'background'`` or ``None``.
    """
    listed_images: dict[str, LocatedImages] = {}
    error_by_split: dict[str, InputError] = {}
    evidence = []
    for split in config.image_sources:
        try:
            listed_images[split] = list_images(split)
        except InputError as error:  # raised when the split is read, so that the other splits remain usable
            error_by_split[split] = error
            continue
        declared_split = split if config.declares_splits else ''
        evidence += [
            SplitEvidence(image_path=path, declared_split=declared_split) for path in listed_images[split].paths
        ]
    assignment = assign_splits(evidence, root, config.classes.values())
    paths_by_split: dict[str, list[str]] = {}
    if config.declares_splits:
        paths_by_split = {split: [] for split in config.image_sources}
    paths_by_split |= assignment.group_by_split(image.image_path for image in evidence)
    all_guessed_paths = {path: name for images in listed_images.values() for path, name in images.guessed_paths.items()}

    def read_split(split: str) -> AnnotationTable:
        if split in error_by_split:
            raise error_by_split[split]
        paths = list({os.path.abspath(path): path for path in paths_by_split[split]}.values())
        guessed_paths = listed_images[split].guessed_paths if split in listed_images else all_guessed_paths
        images = LocatedImages(paths, {path: guessed_paths[path] for path in paths if path in guessed_paths})
        sources = config.image_sources.get(split, [])
        table_source = sources[0] if sources else config.file
        table = read_split_table(table_source, images, finder, lambda label_file: config, split, unlabelled)
        if directories := [source for source in sources if source.is_dir()]:
            reassigned_paths = set(listed_images[split].paths) - set(paths)
            used_files = {*table.files, *(finder.find_label_file(Path(path)) for path in reassigned_paths)}
            label_files = [file for directory in directories for file in iterate_label_files(directory)]
            table.errors += [f'{file}: the image is missing' for file in label_files if file not in used_files]
        return table

    return DatasetLayout(
        {split: functools.partial(read_split, split) for split in [*paths_by_split, *error_by_split]},
        [config.file, *filter(Path.is_file, config.all_image_sources)],
        config.warnings + assignment.warnings,
    )


def _check_class_order(class_list: Path, config: DatasetConfig) -> None:
    """Reject a ``classes.txt``, from which labelImg takes class ids, whose order differs from ``data.yaml``."""
    class_id_by_name = {name: class_id for class_id, name in config.classes.items()}
    for class_id, name in enumerate(filter(None, read_lines(class_list))):
        if config.classes.get(class_id) != name and name in class_id_by_name:
            raise InputError(
                f'{name!r} is class {class_id} in {class_list}, but {class_id_by_name[name]} in {config.file}. '
                'Remove the file that does not match the label files.'
            )


def _has_label_files(image_source: Path, finder: LabelFinder) -> bool:
    """Return whether an image directory has any label file. An image list is assumed to have some."""
    if image_source.is_file() or any(iterate_label_files(image_source)):
        return True
    return any(map(finder.find_label_file, list_files_recursive(image_source, IMAGE_SUFFIXES)))


def _list_images(config: DatasetConfig, split: str) -> LocatedImages:
    paths: list[str] = []
    guessed_paths: dict[str, str] = {}
    root = config.file.parent
    for source in config.image_sources[split]:
        if source.is_dir():
            paths += map(str, list_files_recursive(source, IMAGE_SUFFIXES))
        elif source.is_file():
            images = find_images(read_entries(source), [], [source.parent, root], root, split)
            paths += map(os.path.normpath, images.paths)
            guessed_paths |= images.guessed_paths
        else:
            raise InputError(f'{config.file} refers to {source}, which does not exist.')
    return LocatedImages(paths, guessed_paths)
