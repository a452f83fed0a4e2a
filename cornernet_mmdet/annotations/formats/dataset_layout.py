"""The splits that a format finds in a dataset, and their construction from per-image annotations."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...utils.errors import InputError
from ...utils.paths import resolve_case_insensitive
from ..annotation_table import AnnotationTable
from .image_annotation import ImageAnnotation, collect_class_names
from .image_finder import find_images, list_search_directories
from .shared_directory import find_in_train_directory
from .splits.assignment import SplitEvidence, assign_splits
from .splits.names import find_split_in_path


@dataclass
class DatasetLayout:
    """The splits of a dataset. Their tables are built on demand."""

    readers: dict[str, Callable[[], AnnotationTable]] = field(default_factory=dict)  # by split name
    files: list[Path] = field(default_factory=list)  # files that define splits or classes, such as data.yaml
    warnings: list[str] = field(default_factory=list)


def build_layout[Annotation: ImageAnnotation](
    annotations: Sequence[Annotation], root: Path, build_table: Callable[[list[Annotation]], AnnotationTable]
) -> DatasetLayout:
    """Locate the images of ``annotations``, and assign them to splits.

    Args:
        annotations: All annotations of the dataset, from files that each cover many images.
        root: The dataset directory.
        build_table: Called with the annotations of one split, each with its ``path`` set, when that split is read.
    """
    locate_images(annotations, root)
    assignment = assign_splits(_collect_evidence(annotations), root, collect_class_names(annotations))
    annotations_by_split = assignment.group_by_split(annotations)

    def read_split(split: str) -> AnnotationTable:
        _search_missing_paths(annotations_by_split[split], root)  # raises the errors that locate_images suppressed
        return build_table(annotations_by_split[split])

    return DatasetLayout(
        {split: functools.partial(read_split, split) for split in annotations_by_split}, warnings=assignment.warnings
    )


def locate_images(annotations: Sequence[ImageAnnotation], root: Path) -> None:
    """Set each empty ``path``. An ambiguous image name leaves paths empty, and is reported when its split is read."""
    for group in _group_unlocated_annotations(annotations):
        with suppress(InputError):
            _search_missing_paths(group, root)
    for index, path in find_in_train_directory(_collect_evidence(annotations), root).items():
        annotations[index].path = path


def _collect_evidence(annotations: Sequence[ImageAnnotation]) -> list[SplitEvidence]:
    return [
        SplitEvidence(
            annotation.file, annotation.image, annotation.path, annotation.declared_split, annotation.split_tags
        )
        for annotation in annotations
    ]


def _group_unlocated_annotations(annotations: Sequence[ImageAnnotation]) -> list[list[ImageAnnotation]]:
    """Group the annotations without a ``path`` by annotation file and declared split."""
    groups = defaultdict(list)
    for annotation in annotations:
        if not annotation.path:
            groups[annotation.file, annotation.declared_split].append(annotation)
    return list(groups.values())


def _search_missing_paths(annotations: Sequence[ImageAnnotation], root: Path) -> None:
    """Set each empty ``path``, searching ``root`` and then ``root/../images``. Raise if a name is ambiguous."""
    for group in _group_unlocated_annotations(annotations):
        file = group[0].file
        names = [annotation.image for annotation in group]
        split = find_split_in_path(group[0].declared_split) or find_split_in_path(file.relative_to(root))
        images = find_images(names, *list_search_directories(file, root, split), root, split)
        if not any(map(os.path.isfile, images.paths)):
            sibling_directory = resolve_case_insensitive(Path(os.path.normpath(root / '..' / 'images')))
            sibling_images = find_images(names, [], [sibling_directory], sibling_directory, split)
            if any(map(os.path.isfile, sibling_images.paths)):
                images = sibling_images
        images.assign_paths(group)
