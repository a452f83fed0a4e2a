"""Mapping boxes to the upright image, for annotation tools that ignore or misreport the EXIF orientation.

A file's *stored* frame is its pixel grid as encoded; the *upright* frame is that grid after the EXIF transform.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..image_io.decoding import read_header
from ..image_io.header import ImageHeader
from ..utils.errors import InputError, format_count, format_items
from .annotation_table import AnnotationTable

type Boxes = NDArray[np.float64]
Frame = Literal['stored', 'upright']
# Whether each orientation mirrors x and y. Orientations 5 to 8 transpose the image first.
_MIRRORED_AXES = {
    2: (True, False),
    3: (True, True),
    4: (False, True),
    5: (False, False),
    6: (True, False),
    7: (True, True),
    8: (False, True),
}
_INVERSE_ORIENTATION = {5: 5, 6: 8, 7: 7, 8: 6}
# A box that overshoots an edge by less than this fraction of the image size still fits that frame.
_EDGE_TOLERANCE = 0.02
# A frame is chosen if at least this fraction of the images that fit only one frame agree on it.
_MIN_AGREEMENT = 0.8


class OrientedBoxes(NamedTuple):
    """The result of :func:`orient_boxes`."""

    boxes: Boxes  # [M, 4] in the upright frame
    warnings: list[str]
    errors: list[str]


def try_read_header(path: str) -> ImageHeader | None:
    """Return the image's header, or ``None`` if it is unreadable. Validation reports such an image."""
    try:
        return read_header(path)
    except (InputError, OSError):
        return None


def group_box_indices(table: AnnotationTable) -> list[NDArray[np.intp]]:
    """Return the indices of each image's boxes."""
    order = np.argsort(table.image_indices, kind='stable')
    return np.split(order, np.searchsorted(table.image_indices[order], np.arange(1, len(table.paths))))


def find_enclosing_frame(boxes: Boxes, header: ImageHeader) -> Frame | None:
    """Return the only frame that contains all of ``boxes`` ``[N, 4]``, or ``None`` if both or neither do."""
    extent = boxes[:, 2:].max(0, initial=0) / (1 + _EDGE_TOLERANCE) - 1
    fits_stored = bool((extent <= (header.width, header.height)).all())
    fits_upright = bool((extent <= header.upright_size).all())
    if fits_stored == fits_upright:
        return None
    return 'stored' if fits_stored else 'upright'


def _transform_boxes(boxes: Boxes, orientation: int, output_size: tuple[int, int]) -> Boxes:
    """Apply an EXIF orientation to boxes ``[N, 4]``. ``output_size`` is width and height after the transform."""
    corners = boxes.reshape(-1, 2, 2)
    if orientation >= 5:
        corners = corners[..., ::-1]
    return np.where(_MIRRORED_AXES[orientation], output_size - corners[:, ::-1], corners).reshape(-1, 4)


def orient_boxes(table: AnnotationTable, headers: Mapping[int, ImageHeader]) -> OrientedBoxes:
    """Map boxes to the upright frame, and report each image whose size differs from the annotated size.

    The annotated size shows that a tool ignored EXIF only if the orientation swaps two unequal sides. All images of a
    directory are assumed to come from one tool, so the same conclusion is applied to the others, such as square ones.

    Args:
        table: The annotations, with the image sizes that the annotation files state.
        headers: The header of each readable image, by image index.
    """
    result = OrientedBoxes(table.boxes.copy(), [], [])
    box_indices = group_box_indices(table)
    annotated_sizes = list(map(tuple, table.sizes.tolist()))

    def transform_image_boxes(index: int, orientation: int) -> None:
        rows = box_indices[index]
        result.boxes[rows] = _transform_boxes(table.boxes[rows], orientation, headers[index].upright_size)

    # These map a directory to the indices of its images that have an EXIF transform.
    stored_size_indices = defaultdict(list)
    ambiguous_size_indices = defaultdict(list)
    upright_directories = set()
    for index, header in headers.items():
        size = annotated_sizes[index]
        if not all(size) or (size == header.upright_size and header.orientation == 1):
            continue
        path = table.paths[index]
        directory = os.path.dirname(path)
        if size == header.upright_size == (header.width, header.height):
            ambiguous_size_indices[directory].append(index)
        elif size == header.upright_size:
            upright_directories.add(directory)
        elif size == (header.width, header.height):
            stored_size_indices[directory].append(index)
        elif size == header.upright_size[::-1] and header.xmp_orientation in _INVERSE_ORIENTATION:
            # The annotation tool applied the XMP orientation, which decoding ignores.
            transform_image_boxes(index, _INVERSE_ORIENTATION[header.xmp_orientation])
        else:
            width, height = header.upright_size
            result.errors.append(f'{path}: the image is {width}x{height}, but it was annotated at {size[0]}x{size[1]}')

    for directory, indices in stored_size_indices.items():
        frame_by_path = {
            table.paths[index]: find_enclosing_frame(table.boxes[box_indices[index]], headers[index])
            for index in indices
        }
        frame_counts = Counter(filter(None, frame_by_path.values()))
        if frame_counts['stored'] >= _MIN_AGREEMENT * frame_counts.total():
            if directory not in upright_directories:
                indices += ambiguous_size_indices[directory]
            for index in indices:
                transform_image_boxes(index, headers[index].orientation)
        elif frame_counts['upright'] >= _MIN_AGREEMENT * frame_counts.total():
            subject = format_count(len(indices), 'image is', 'images are')
            result.warnings.append(
                f'{subject} annotated with the size before EXIF rotation, but the boxes fit only the upright images '
                f'and are not rotated: {format_items(list(frame_by_path))}.'
            )
        else:
            example_paths = {frame: path for path, frame in frame_by_path.items()}
            result.errors.append(
                f'{table.source} gives image sizes before EXIF rotation. The boxes of {example_paths["stored"]} fit '
                f'only the stored image, and those of {example_paths["upright"]} only the upright one. Give the '
                'upright width and height for each image whose boxes were drawn upright.'
            )
    return result
