"""The variables of the template ``data.html``: a dataset's statistics, errors, warnings and sample images."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...annotations.annotation_table import AnnotationTable
from ...annotations.dataset_reader import DatasetReader
from ...spec import PixelRange
from .figures import BoxOverlay, build_figure, get_css_color, make_path_formatter, try_read_image

_SAMPLE_COUNTS = dict(train=12, val=4, test=2)
_SAMPLE_SIDE = 512
_MAX_MESSAGES = 50
# The bin edges of the histogram of box sides, in pixels.
_SIDE_BIN_EDGES = (8, 16, 32, 64, 128, 256, 512)


def _select_sample_images(annotations: AnnotationTable, count: int) -> list[int]:
    """Return ``count`` image indices: first enough to show every class, rarest first, then random ones."""
    labels: NDArray[np.integer] = annotations.labels
    class_frequencies = np.bincount(labels)[labels]  # per box
    is_class_shown = np.zeros(len(labels), bool)  # per box
    image_indices: list[int] = []
    while len(image_indices) < count and not is_class_shown.all():
        rarest_row = np.where(is_class_shown, np.inf, class_frequencies).argmin()
        image_index = int(annotations.image_indices[rarest_row])
        image_indices.append(image_index)
        is_class_shown |= np.isin(labels, labels[annotations.image_indices == image_index])
    random_indices = np.random.default_rng(0).permutation(len(annotations.paths))[: 2 * count].tolist()
    return list(dict.fromkeys(image_indices + random_indices))[:count]


def _build_samples(
    split: str, annotations: AnnotationTable, class_names: list[str], pixel_range: PixelRange | None
) -> list[dict[str, Any]]:
    """Draw a split's sample images. A box's color is that of its class's index in ``class_names``."""
    format_path = make_path_formatter(annotations.paths)
    label_by_name = {name: label for label, name in enumerate(class_names)}
    samples = []
    for image_index in _select_sample_images(annotations, _SAMPLE_COUNTS[split]):
        path = annotations.paths[image_index]
        image = try_read_image(path, pixel_range)
        if image is None:
            continue
        overlays = []
        for row in np.flatnonzero(annotations.image_indices == image_index).tolist():
            class_name = annotations.classes[annotations.labels[row]]
            text = f'{class_name} (crowd)' if annotations.crowd[row] else class_name
            color = get_css_color(label_by_name.get(class_name, -1))
            overlays.append(BoxOverlay(annotations.boxes[row], 'plain', text, color))
        samples.append(dict(figure=build_figure(image, overlays, _SAMPLE_SIDE), split=split, path=format_path(path)))
    return samples


def _build_side_histogram(sides: NDArray[np.floating]) -> list[tuple[str, int]]:
    """Return the name and the box count of each bin."""
    counts = np.bincount(np.digitize(sides, _SIDE_BIN_EDGES), minlength=len(_SIDE_BIN_EDGES) + 1).tolist()
    bin_names = [
        f'under {_SIDE_BIN_EDGES[0]}',
        *(f'{lower} to {upper}' for lower, upper in pairwise(_SIDE_BIN_EDGES)),
        f'{_SIDE_BIN_EDGES[-1]} and more',
    ]
    return list(zip(bin_names, counts, strict=True))


def _truncate_messages(messages: list[str]) -> list[str]:
    omitted_count = len(messages) - _MAX_MESSAGES
    if omitted_count <= 0:
        return messages
    return [*messages[:_MAX_MESSAGES], f'{omitted_count} more are omitted; cornernet check prints all of them.']


def build_data_section(
    reader: DatasetReader, summary: dict[str, dict[str, Any]], pixel_range: PixelRange | None = None
) -> dict[str, Any]:
    """Build the ``data`` argument of ``write_report``.

    Args:
        reader: The dataset.
        summary: The result of ``summarize_dataset``. Only its splits are shown.
        pixel_range: The range of values to scale high-bit-depth images from.
    """
    class_names = sorted({name for statistics in summary.values() for name in statistics['classes']})
    classes = []
    for label, name in enumerate(class_names):
        box_counts = [statistics['classes'].get(name, 0) for statistics in summary.values()]
        classes.append(dict(name=name, color=get_css_color(label), box_counts=box_counts))

    errors = []
    warnings = []
    skip_messages = []
    sides = []
    samples = []
    for split, statistics in summary.items():
        annotations = reader.read_full_split(split)
        errors += statistics['problems']
        warnings += statistics.get('notes', ())
        skip_messages += [f'{count} skipped: {cause}' for cause, count in statistics['skipped'].items()]
        sides.append(annotations.get_object_sides())
        samples += _build_samples(split, annotations, class_names, pixel_range)
    return dict(
        splits=summary,
        classes=classes,
        side_histogram=_build_side_histogram(np.concatenate(sides)),
        errors=_truncate_messages(errors),
        warnings=_truncate_messages(warnings + skip_messages),
        samples=samples,
    )
