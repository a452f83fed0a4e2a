"""Handling of images without boxes: ``unlabelled`` decides whether they are background or are skipped."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from ...image_io.decoding import IMAGE_SUFFIXES
from ...utils.errors import format_count, format_items
from ...utils.paths import list_files, normalize_filename
from ..annotation_table import AnnotationTable
from .image_annotation import ImageAnnotation

_MAX_EMPTY_COUNT = 3
_MAX_EMPTY_RATIO = 0.2


def has_many_empty_images(empty_count: int, image_count: int) -> bool:
    """Return whether so many images of a split lack boxes that they may be unannotated rather than background."""
    return empty_count > max(_MAX_EMPTY_COUNT, _MAX_EMPTY_RATIO * image_count)


def filter_empty_images(table: AnnotationTable, unlabelled: str | None) -> AnnotationTable:
    """Remove the images without boxes if ``unlabelled`` is ``'skip'``. If it is ``None``, warn when they are many.

    This is for formats that list every image, because annotation tools also list images that were never opened.
    """
    annotated_indices = np.unique(table.image_indices).tolist()
    if not annotated_indices:
        return table
    empty_count = len(table.paths) - len(annotated_indices)
    summary = f'{empty_count} of {len(table.paths)} images in {table.source} have no boxes'
    if unlabelled == 'skip':
        if empty_count:
            table.warnings.append(f'{summary}, and are skipped.')
        return table.select_images(annotated_indices)
    if not unlabelled and has_many_empty_images(empty_count, len(table.paths)):
        table.warnings.append(f'{summary}, and are background. If they are not annotated yet, add --unlabelled skip.')
    return table


def drop_boxless_images(
    table: AnnotationTable, paths_with_skipped_shapes: Iterable[str], unlabelled: str | None
) -> AnnotationTable:
    """Remove the images that have skipped shapes and no box, unless ``unlabelled`` is ``'background'``.

    Such images show objects, so by default they must not be trained on as background.
    """
    boxless_paths = set(paths_with_skipped_shapes)
    if boxless_paths:
        boxless_paths.difference_update(table.paths[index] for index in table.image_indices.tolist())
    if not boxless_paths or unlabelled == 'background':
        return table
    warning = (
        f'{format_count(len(boxless_paths), "image has", "images have")} only shapes that give no box, and will not be '
        f'used: {format_items(sorted(boxless_paths))}. To use them as background, add --unlabelled background.'
    )
    table = table.select_images([index for index, path in enumerate(table.paths) if path not in boxless_paths])
    # Adding the images to `files` prevents a second warning that reports them as unused files.
    return replace(table, warnings=[*table.warnings, warning], files=[*table.files, *map(Path, boxless_paths)])


def list_paths_with_skipped_shapes(annotations: Iterable[ImageAnnotation]) -> list[str]:
    return [annotation.path for annotation in annotations if annotation.skip_reasons]


def normalize_stem(path: Path | str) -> str:
    """Return the normalized file stem, which an image shares with its annotation file. Either separator is accepted."""
    return normalize_filename(PureWindowsPath(path).stem)


def find_unannotated_images(image_paths: Iterable[str], annotated_stems: Set[str]) -> list[Path]:
    """Return the images in the directories of ``image_paths`` whose normalized stem is not in ``annotated_stems``."""
    directories = dict.fromkeys(Path(path).parent for path in image_paths)
    images = (image for directory in directories for image in list_files(directory, IMAGE_SUFFIXES))
    return [image for image in images if normalize_stem(image) not in annotated_stems]


def add_background_images(annotations: Sequence[ImageAnnotation], annotated_stems: Set[str]) -> list[ImageAnnotation]:
    """Return ``annotations`` plus an empty annotation for each unannotated image in the same directories.

    Args:
        annotations: The annotations of one split, each with its ``path`` set.
        annotated_stems: The normalized stems of the images that are annotated in any split.
    """
    paths = [annotation.path for annotation in annotations]
    images = find_unannotated_images(paths, set(map(normalize_stem, paths)) | annotated_stems)
    return [*annotations, *(ImageAnnotation(image.name, file=annotations[0].file, path=str(image)) for image in images)]
