"""Matching of YOLO label files to images, and reading of them into a split's table."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ....image_io.decoding import read_header
from ....utils.errors import InputError, format_items
from ....utils.paths import list_files_recursive, normalize_filename, resolve_case_insensitive
from ...annotation_table import MAX_BOXES_PER_IMAGE, AnnotationTable
from ...text_files import read_lines
from ..bounding_boxes import Box
from ..empty_images import has_many_empty_images
from ..image_annotation import BoxAnnotation, ImageAnnotation
from ..image_finder import LocatedImages
from ..label_studio.upload_names import normalize_upload_name, strip_upload_prefix
from ..table_builder import build_annotation_table
from .dataset_config import DatasetConfig
from .rows import RowFormat, RowSampler, parse_box

#: Text files with these stems describe the dataset, not an image.
NON_LABEL_STEMS = ('classes', 'readme', 'license', 'labels')

# The class name and the normalized box of each row.
_NamedBoxes = list[tuple[str, Box]]


def get_label_directory(image_directory: Path) -> Path | None:
    """Return ``image_directory`` with its last ``images`` component replaced by ``labels``, if it has one."""
    parts = image_directory.parts
    if 'images' not in map(str.lower, parts):
        parts = image_directory.absolute().parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() == 'images':
            return resolve_case_insensitive(Path(*parts[:index], 'labels', *parts[index + 1 :]))
    return None


def iterate_label_files(image_directory: Path) -> Iterator[Path]:
    """Yield the label files in the ``labels`` directory that corresponds to ``image_directory``."""
    label_directory = get_label_directory(image_directory)
    if label_directory is None:
        return
    for file in list_files_recursive(label_directory, ('.txt',)):
        if file.name.lower().partition('.')[0] not in NON_LABEL_STEMS:
            yield file


class LabelFinder:
    """Cached lookup of label files: in an image's ``labels`` directory, next to it, then in ``extra_directories``."""

    def __init__(self, extra_directories: Sequence[Path] = ()) -> None:
        self._extra_directories = extra_directories
        self._get_search_directories = functools.cache(self._list_search_directories)
        self._get_files_by_key = functools.cache(self._index_directory)

    def find_label_file(self, image: Path) -> Path | None:
        for directory in self._get_search_directories(image.parent):
            files_by_key = self._get_files_by_key(directory)
            for key in self._generate_keys(image):
                if files := files_by_key.get(key):
                    return next((file for file in files if file.stem == image.stem), files[0])
        return None

    def _list_search_directories(self, image_directory: Path) -> list[Path]:
        directories = (get_label_directory(image_directory), image_directory, *self._extra_directories)
        return [directory for directory in directories if directory and directory.is_dir()]

    @staticmethod
    def _generate_keys(image: Path) -> Iterator[str]:
        yield normalize_filename(image.stem)  # a.txt
        yield normalize_filename(image.name)  # a.jpg.txt
        yield f'/{normalize_upload_name(image.stem)}'  # Label Studio's 0f3a9c1e-a.txt and a%20b.txt

    @staticmethod
    def _index_directory(directory: Path) -> dict[str, list[Path]]:
        """Index the text files by stem, and Label Studio's also by a key with a slash, which no stem can equal."""
        files_by_key = defaultdict(list)
        for name in sorted(os.listdir(directory)):
            if not name.lower().endswith('.txt'):
                continue
            stem = name[: -len('.txt')]
            files_by_key[normalize_filename(stem)].append(directory / name)
            upload_name = strip_upload_prefix(stem)
            if not upload_name and '%' in stem:
                upload_name = normalize_upload_name(stem)
            if upload_name:
                files_by_key[f'/{upload_name}'].append(directory / name)
        return files_by_key


def read_split_table(
    source: Path,
    images: LocatedImages,
    finder: LabelFinder,
    get_config: Callable[[Path], DatasetConfig],
    split: str,
    unlabelled: str | None,
) -> AnnotationTable:
    """Read the label files of one split.

    Args:
        source: The file or directory that messages about the split refer to.
        images: The split's images.
        finder: The lookup of each image's label file.
        get_config: Returns the config that defines the class ids of a label file.
        split: The split's name.
        unlabelled: How to treat images without a label file: ``'skip'``, ``'background'`` or ``None``.
    """
    label_file_by_image = {image: finder.find_label_file(Path(image)) for image in images.paths}
    unlabeled_images = [image for image, file in label_file_by_image.items() if file is None and os.path.isfile(image)]
    errors, warnings = _check_unlabeled_images(unlabeled_images, len(label_file_by_image), split, unlabelled)
    config_by_file = {file: get_config(file) for file in label_file_by_image.values() if file}
    boxes_by_file, row_errors = _read_label_files(config_by_file)
    errors += row_errors

    annotations = []
    image_by_label_file: dict[Path, str] = {}
    for image, label_file in label_file_by_image.items():
        if label_file is None and unlabelled == 'skip':
            continue
        if label_file and (first_image := image_by_label_file.setdefault(label_file, image)) != image:
            message = f'{label_file} is the label file of both {first_image} and {image}.'
            if os.path.dirname(first_image) == os.path.dirname(image):
                warnings.append(message)
            else:
                errors.append(message)
        try:
            size = read_header(image).upright_size
        except InputError as error:
            errors.append(str(error))
            continue
        width, height = map(float, size)
        shapes = [
            BoxAnnotation(name, (x1 * width, y1 * height, x2 * width, y2 * height))
            for name, (x1, y1, x2, y2) in boxes_by_file.get(label_file, [])
        ]
        annotations.append(ImageAnnotation(image, size, shapes, path=image))

    configs = {id(config): config for config in config_by_file.values()}.values()
    classes = [name for config in configs for name in config.classes.values()]
    table = build_annotation_table(annotations, source, errors, warnings, classes)
    # These also cover the images that were skipped or unreadable.
    table.files = list(image_by_label_file)
    table.guessed_paths = images.guessed_paths
    return table


def _check_unlabeled_images(
    unlabeled_images: list[str], image_count: int, split: str, unlabelled: str | None
) -> tuple[list[str], list[str]]:
    """Return the errors and the warnings about images without a label file."""
    if not unlabeled_images:
        return [], []
    summary = f'{len(unlabeled_images)} of {image_count} {split} images have no label file'
    is_unlabeled_test_split = split == 'test' and len(unlabeled_images) == image_count
    if unlabelled or is_unlabeled_test_split or not has_many_empty_images(len(unlabeled_images), image_count):
        outcome = 'skipped' if unlabelled == 'skip' else 'background'
        return [], [f'{summary}, and are {outcome}: {format_items(unlabeled_images)}.']
    error = (
        f'{summary}: {format_items(unlabeled_images)}. If they show no objects, add --unlabelled background; if they '
        "are not annotated yet, add --unlabelled skip. In a config, set unlabelled='background' or 'skip'."
    )
    return [error], []


def _read_label_files(config_by_file: dict[Path, DatasetConfig]) -> tuple[dict[Path | None, _NamedBoxes], list[str]]:
    """Return the boxes of each label file, and all errors. Only rows with keypoints or tracks need a second pass."""
    sampler = RowSampler()
    default_format = RowFormat()
    results = {file: _read_boxes(file, config, default_format, sampler) for file, config in config_by_file.items()}
    row_format = sampler.infer_format(any(config.has_polygons for config in config_by_file.values()))
    if row_format != default_format:
        results = {file: _read_boxes(file, config, row_format, sampler) for file, config in config_by_file.items()}
    all_errors = [error for _, errors in results.values() for error in errors]
    return {file: boxes for file, (boxes, _) in results.items()}, all_errors


def _read_boxes(
    label_file: Path, config: DatasetConfig, row_format: RowFormat, sampler: RowSampler
) -> tuple[_NamedBoxes, list[str]]:
    """Return the boxes and the errors of one label file. Duplicate boxes are removed, as in Ultralytics."""
    try:
        lines = [(line_number, line) for line_number, line in enumerate(read_lines(label_file), 1) if line]
    except InputError as error:
        return [], [str(error)]
    if len(lines) > MAX_BOXES_PER_IMAGE:
        return [], [f'{label_file} has {len(lines)} boxes; the limit is {MAX_BOXES_PER_IMAGE}']
    boxes = []
    errors = []
    for line_number, line in lines:
        try:
            class_id, *values = map(float, line.split())
            if class_id not in config.classes:
                raise ValueError(f'class {class_id:g} is not in names; add it to {config.file.name}')
            if len(values) > 4 and not config.keypoint_value_count:
                sampler.add_row(values)
            box = parse_box(values, config.keypoint_value_count, row_format)
            boxes.append((config.classes[int(class_id)], box))
        except ValueError as error:
            errors.append(f'{label_file}, line {line_number}: {error}')
    return list(dict.fromkeys(boxes)), errors
