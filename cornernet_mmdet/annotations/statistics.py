"""Computing the per-split statistics that ``cornernet check`` and the reports show."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .annotation_table import AnnotationTable
from .dataset_reader import DatasetReader

_BOX_SIZE_PERCENTILES = dict(min=0, p10=10, median=50, p90=90, max=100)


def _compute_box_size_percentiles(table: AnnotationTable) -> dict[str, float]:
    sides = table.get_object_sides()
    if not sides.size:
        return {}
    values = np.percentile(sides, list(_BOX_SIZE_PERCENTILES.values())).round(1).tolist()
    return dict(zip(_BOX_SIZE_PERCENTILES, values, strict=True))


def summarize_dataset(reader: DatasetReader, splits: Sequence[str] | None = None) -> dict[str, dict[str, Any]]:
    """Return the counts, box sizes in pixels, skipped boxes and errors (``problems``) of each split.

    The entry of the dataset's first split also has the warnings (``notes``) for the whole dataset.

    Args:
        reader: The dataset.
        splits: The splits to summarize. By default, all of them.
    """
    summary: dict[str, dict[str, Any]] = {}
    for split in splits or reader.splits:
        table = reader.read_full_split(split)
        object_counts = table.count_objects_by_class()
        errors = list(table.errors)
        if not object_counts and split != 'test':
            errors.append(f'{table.source} has no usable boxes.')
        train_summary = summary.get('train', {})
        # If train has errors, its classes may be incomplete, so they are not compared with those of val.
        has_train_classes = train_summary.get('classes') and not train_summary['problems']
        if split == 'val' and has_train_classes and (error := reader.find_val_class_error([*train_summary['classes']])):
            errors.append(error)
        summary[split] = dict(
            images=len(table.paths),
            boxes=sum(object_counts.values()),
            classes=dict(sorted(object_counts.items())),
            crowd_regions=int(table.crowd.sum()),
            images_without_boxes=len(table.paths) - len(np.unique(table.image_indices)),
            box_sizes=_compute_box_size_percentiles(table),
            skipped=dict(table.skipped),
            problems=errors,
        )
    if reader.uses_holdout:
        summary['train']['held_back_for_val'] = len(reader.read_split('val').paths)
    summary[reader.splits[0]]['notes'] = reader.collect_warnings()
    return summary
