"""LabelMe: one JSON file for each image. AnyLabeling and X-AnyLabeling write the same format."""

import functools
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from ...image_io.decoding import IMAGE_SUFFIXES
from ...utils.errors import InputError
from ...utils.paths import list_files, normalize_filename, resolve_case_insensitive
from ..annotation_table import AnnotationTable
from ..text_files import read_bytes_with_limit
from .bounding_boxes import Box, enclose_ellipse, enclose_points
from .dataset_layout import DatasetLayout
from .empty_images import add_background_images, drop_boxless_images, list_paths_with_skipped_shapes, normalize_stem
from .format_detection import is_labelme, read_json_prefix
from .image_annotation import ImageAnnotation, collect_class_names
from .image_finder import find_images, list_readable_files
from .parsing import MAX_FILE_BYTES, parse_image_size, wrap_parse_errors
from .serialization import SerializedFiles
from .splits.assignment import SplitEvidence, assign_splits
from .splits.names import find_split_in_path
from .table_builder import build_annotation_table
from .user_fields import has_crowd_flag, parse_split_fields

IMAGE_DIRECTORY = 'images'
# The oldest LabelMe release that saves every key that `serialize_annotations` produces.
_LABELME_VERSION = '5.2.0'
_RECTANGLE_TYPES = ('rectangle', 'oriented_rectangle', 'rotation', 'quadrilateral', 'cuboid')


def find_layout(path: Path, unlabelled: str | None = None) -> DatasetLayout:
    """Find the splits. Images without a JSON file are excluded, unless ``unlabelled`` is ``'background'``."""
    files = [file for file in list_readable_files(path, ('.json',)) if file.is_file()]
    labelme_files = set(filter(is_labelme, files))
    directories = {file.parent for file in labelme_files}
    # An empty file among LabelMe files was truncated while it was saved, and must be reported.
    files = [
        file for file in files if file in labelme_files or (file.parent in directories and not read_json_prefix(file))
    ]
    annotations, error_by_file = _parse_files(files, path)
    evidence = [
        SplitEvidence(
            annotation.file.parent, annotation.image, annotation.path, annotation.declared_split, annotation.split_tags
        )
        for annotation in annotations
    ]
    assignment = assign_splits(evidence, path, collect_class_names(annotations))
    annotations_by_split = assignment.group_by_split(annotations)

    def read_split(split: str) -> AnnotationTable:
        split_files = [annotation.file for annotation in annotations_by_split[split]]
        errors = list(dict.fromkeys(error_by_file[file] for file in split_files if file in error_by_file))
        valid_annotations = [
            annotation for annotation in annotations_by_split[split] if annotation.file not in error_by_file
        ]
        if valid_annotations and unlabelled == 'background':
            valid_annotations = add_background_images(valid_annotations, set(map(normalize_stem, labelme_files)))
        table = build_annotation_table(valid_annotations, split_files[0].parent, errors)
        return drop_boxless_images(table, list_paths_with_skipped_shapes(valid_annotations), unlabelled)

    return DatasetLayout(
        {split: functools.partial(read_split, split) for split in annotations_by_split}, warnings=assignment.warnings
    )


def _parse_files(files: list[Path], root: Path) -> tuple[list[ImageAnnotation], dict[Path, str]]:
    """Parse ``files`` and locate their images.

    Returns:
        An annotation for each file, and the error messages by file. The annotation of a file with an error is a
        placeholder that only determines in which split the error is reported.
    """
    annotations_by_directory = defaultdict(list)
    placeholders = []
    error_by_file = {}
    for file in files:
        try:
            with wrap_parse_errors(file):
                annotation = _parse_file(file)
            annotations_by_directory[file.parent].append(annotation)
        except (InputError, OSError) as error:
            error_by_file[file] = str(error)
            placeholders.append(ImageAnnotation('', file=file))
    all_annotations = []
    for annotations in annotations_by_directory.values():
        try:
            _locate_images(annotations, root)
        except InputError as error:
            error_by_file.update((annotation.file, str(error)) for annotation in annotations)
        all_annotations += annotations
    return all_annotations + placeholders, error_by_file


def _parse_file(file: Path) -> ImageAnnotation:
    content = json.loads(read_bytes_with_limit(file, MAX_FILE_BYTES))
    size = parse_image_size(content.get('imageWidth'), content.get('imageHeight'))
    annotation = ImageAnnotation(PureWindowsPath(content['imagePath']).as_posix(), size, file=file)
    fields = [*content.items(), *(content.get('flags') or {}).items()]
    annotation.declared_split, annotation.split_tags = parse_split_fields(fields)
    shapes = content['shapes']
    rectangle_counts = Counter(
        (shape['label'], shape.get('group_id')) for shape in shapes if _get_shape_type(shape) in _RECTANGLE_TYPES
    )
    for shape in shapes:
        class_name = shape['label']
        shape_type = _get_shape_type(shape)
        group = shape.get('group_id')
        # Several rectangles in a group remain separate objects, because `group_id` is also used to number classes.
        if shape_type == 'circle' or (shape_type in _RECTANGLE_TYPES and rectangle_counts[class_name, group] > 1):
            group = None
        # In LabelMe's own converters, `_background_` and `__ignore__` are not objects.
        if class_name == '_background_':
            continue
        if class_name == '__ignore__':
            annotation.skip_shape(class_name)
        elif box := _compute_box(shape_type, shape['points']):
            annotation.add_box(class_name, box, group, is_crowd=has_crowd_flag(shape.get('flags') or {}))
        else:
            annotation.skip_shape(shape_type)
    return annotation


def _get_shape_type(shape: dict[str, Any]) -> str:
    return str(shape.get('shape_type') or 'polygon').strip().lower()


def _compute_box(shape_type: str, points: list[list[float]]) -> Box | None:
    """Return a shape's bounding box, or ``None`` for points and lines."""
    if shape_type == 'polygon' or shape_type in _RECTANGLE_TYPES:
        return enclose_points(points)
    if shape_type == 'mask':  # its points are the first and the last pixel, inclusive
        x1, y1, x2, y2 = enclose_points(points)
        return x1, y1, x2 + 1, y2 + 1
    if shape_type == 'circle':
        (center_x, center_y), (edge_x, edge_y) = (map(float, point) for point in points)
        radius = math.hypot(edge_x - center_x, edge_y - center_y)
        return enclose_ellipse(center_x, center_y, radius, radius)
    return None


def _locate_images(annotations: list[ImageAnnotation], root: Path) -> None:
    """Set ``path`` for the annotations of one directory.

    ``imagePath`` is stale after files are renamed, so an image with the JSON file's stem takes precedence.
    """
    directory = annotations[0].file.parent
    names_by_stem = defaultdict(list)
    for image in list_files(directory, IMAGE_SUFFIXES):
        names_by_stem[normalize_filename(image.stem)].append(image.name)
    for annotation in annotations:
        if len(names := names_by_stem[normalize_filename(annotation.file.stem)]) == 1:
            annotation.image = names[0]
    split_directories = [directory, resolve_case_insensitive(directory.parent / 'images')]
    split = find_split_in_path(directory.relative_to(root))
    images = find_images([annotation.image for annotation in annotations], split_directories, [root], root, split)
    images.assign_paths(annotations)
    for annotation in annotations:
        annotation.path = os.path.normpath(annotation.path)


def serialize_annotations(annotations: Sequence[ImageAnnotation], classes: Sequence[str]) -> SerializedFiles:
    """Yield a JSON file for each image, in the image directory. The format has no class list."""
    for annotation in annotations:
        width, height = annotation.size
        shapes: list[dict[str, Any]] = [
            dict(label=name, points=[box[:2], box[2:]], group_id=None, description='', shape_type='rectangle', flags={})
            for name, box, _ in annotation.shapes
        ]
        image_fields = dict(imagePath=annotation.image, imageData=None, imageHeight=height, imageWidth=width)
        content: dict[str, Any] = dict(version=_LABELME_VERSION, flags={}, shapes=shapes, **image_fields)
        yield f'{IMAGE_DIRECTORY}/{Path(annotation.image).stem}.json', json.dumps(content, indent=2)
