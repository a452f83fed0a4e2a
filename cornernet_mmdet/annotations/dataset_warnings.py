"""Warnings about a readable dataset: suspicious class names, guessed paths, and images excluded from training."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..utils.errors import format_count, format_items
from .annotation_table import AnnotationTable
from .leakage import SplitLeakage


def describe_case_variants(table: AnnotationTable) -> Iterator[str]:
    """Yield a warning for each class whose name differs only in case from that of a more frequent class.

    This is not an error, because the difference may be intended, as in a dataset of letters.
    """
    counts = table.count_objects_by_class()
    most_frequent_names = {name.casefold(): name for name in sorted(counts, key=counts.__getitem__)}
    for name in counts:
        most_frequent_name = most_frequent_names[name.casefold()]
        if name != most_frequent_name:
            image_indices = np.unique(table.image_indices[table.labels == table.classes.index(name)])
            paths = [table.paths[index] for index in image_indices]
            yield (
                f'{name!r} and {most_frequent_name!r} are two classes. '
                f'If that is a typo, correct the annotations of {format_items(paths)}.'
            )


def describe_guessed_paths(table: AnnotationTable, split: str) -> Iterator[str]:
    """Yield one warning if images were found at other paths than the annotations give."""
    if table.guessed_paths:
        path, annotated_path = next(iter(table.guessed_paths.items()))
        yield f'{len(table.guessed_paths)} {split} images were found under other paths: {annotated_path!r} as {path}.'


def describe_untrained_classes(tables_by_split: Mapping[str, AnnotationTable]) -> Iterator[str]:
    """Yield a warning for each of val and test that has objects of a class without training objects."""
    if 'train' not in tables_by_split:
        return
    train_classes = list(tables_by_split['train'].count_objects_by_class())
    for split in ('val', 'test'):
        table = tables_by_split.get(split)
        if table and (untrained_classes := table.find_classes_outside(train_classes)):
            counts = table.count_objects_by_class()
            boxes = format_count(sum(counts[name] for name in untrained_classes), 'box', 'boxes')
            yield (
                f'The {split} split has {boxes} of {format_items(untrained_classes, 10)}, which train lacks. '
                'A model is scored only on the classes that it was trained on.'
            )


def describe_leakage(leakage: SplitLeakage, uses_holdout: bool) -> Iterator[str]:
    """Yield a warning for each of val and test that shares images with train."""
    for split, duplicates in leakage.duplicates_by_split.items():
        if leakage.is_copy_of_train(split):
            if split == 'val' and uses_holdout:
                yield 'The val split repeats the training images. A subset of them is held out for validation instead.'
            else:
                yield f'The {split} split repeats the training images, so it is not an independent split.'
        elif duplicates:
            pairs = [path if path == duplicate else f'{path} = {duplicate}' for path, duplicate in duplicates.items()]
            subject = format_count(len(duplicates), 'image is', 'images are')
            listing = format_items(pairs, max_length=1000)
            yield f'{subject} in both train and {split}, and excluded from train: {listing}.'


def describe_holdout_exclusions(excluded_paths: Sequence[str]) -> Iterator[str]:
    """Yield one warning if the holdout assigned images to neither train nor val."""
    if excluded_paths:
        subject = format_count(len(excluded_paths), 'image is', 'images are')
        yield f'{subject} related to held-out images, and excluded from train: {format_items(excluded_paths)}.'
