"""Conversion of per-image annotations to the ``AnnotationTable`` of a split."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..annotation_table import AnnotationTable
from ..orientation import try_read_header
from .image_annotation import ImageAnnotation


def build_annotation_table(
    annotations: Sequence[ImageAnnotation],
    source: Path,
    errors: Sequence[str] = (),
    warnings: Sequence[str] = (),
    classes: Iterable[str] = (),
) -> AnnotationTable:
    """Build the table of one split. A second annotation of the same image is omitted and recorded as an error.

    Args:
        annotations: The split's images, each with its ``path`` set.
        source: The file or directory that messages about the split refer to.
        errors: Error messages to store in the table.
        warnings: Warning messages to store in the table.
        classes: The table's first classes, even if they have no boxes. Others follow in order of appearance.
    """
    errors = list(errors)
    annotation_by_path: dict[str, ImageAnnotation] = {}
    for annotation in annotations:
        first_annotation = annotation_by_path.setdefault(annotation.path, annotation)
        if first_annotation is not annotation:
            errors.append(describe_duplicate_annotation(annotation.path, first_annotation.file, annotation.file))
    unique_annotations = annotation_by_path.values()

    label_by_name = {name: label for label, name in enumerate(dict.fromkeys(classes))}
    rows = []
    for image_index, annotation in enumerate(unique_annotations):
        scale_x = scale_y = 1.0
        if annotation.is_normalized:
            scale_x, scale_y = read_upright_size(annotation.path) or (1, 1)
        for is_crowd, shapes in ((False, annotation.shapes), (True, annotation.crowd_regions)):
            for name, (x1, y1, x2, y2), _ in shapes:
                label = label_by_name.setdefault(name, len(label_by_name))
                rows.append((image_index, x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y, label, is_crowd, 0))
    return AnnotationTable.from_rows(
        source,
        list(label_by_name),
        list(annotation_by_path),
        [annotation.size for annotation in unique_annotations],
        rows,
        guessed_paths={annotation.path: annotation.image for annotation in annotations if annotation.is_path_guessed},
        files=list(dict.fromkeys(annotation.file for annotation in annotations)),
        skipped=Counter(
            f'{annotation.path}: {reason}' for annotation in unique_annotations for reason in annotation.skip_reasons
        ),
        errors=errors,
        warnings=list(warnings),
    )


def describe_duplicate_annotation(image_path: str, first_file: Path, second_file: Path) -> str:
    """Return the error message for an image that has two annotations, in one annotation file or in two."""
    if first_file == second_file:
        return f'{image_path} is annotated twice in {first_file}. Keep only one annotation.'
    return f'Both {first_file} and {second_file} annotate {image_path}. Keep only one annotation.'


def read_upright_size(path: str) -> tuple[int, int] | None:
    """Return an image's width and height after EXIF orientation, or ``None`` if it is unreadable.

    Validation reports unreadable images later.
    """
    header = try_read_header(path)
    return header.upright_size if header else None
