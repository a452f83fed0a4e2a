"""Correction of the coordinates in Label Studio's COCO export of images with an EXIF orientation."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...annotation_table import AnnotationTable
from ...orientation import find_enclosing_frame, group_box_indices, try_read_header


def rescale_to_upright(table: AnnotationTable, is_scaled_by_image_size: NDArray[np.bool_]) -> AnnotationTable:
    """Set each image's size to its upright size, and scale the boxes to it. No box is rotated.

    The exporter writes an image's stored size, and multiplies percentages of the upright image by one of two sizes:
    polygons by that stored size, and rectangles by the region's ``original_width`` and ``original_height``. Those are
    the upright size if the editor wrote them, but may be the stored size in imported regions.

    Args:
        table: The M boxes with the coordinates of the file.
        is_scaled_by_image_size: ``[M]``, true for the boxes that are known to be scaled by the size in the file.
    """
    box_indices = group_box_indices(table)
    headers = {}
    rectangle_frames = {}
    for image_index, path in enumerate(table.paths):
        header = try_read_header(path)
        if header and header.upright_size != tuple(table.sizes[image_index]) == (header.width, header.height):
            rows = box_indices[image_index]
            rectangle_rows = rows[~is_scaled_by_image_size[rows]]
            headers[image_index] = header
            rectangle_frames[image_index] = find_enclosing_frame(table.boxes[rectangle_rows], header)
    default_frame = 'stored' if set(rectangle_frames.values()) - {None} == {'stored'} else 'upright'

    boxes = table.boxes.copy()
    sizes = table.sizes.copy()
    for image_index, header in headers.items():
        rows = box_indices[image_index]
        if (rectangle_frames[image_index] or default_frame) == 'upright':
            rows = rows[is_scaled_by_image_size[rows]]
        boxes[rows] *= np.tile(header.upright_size / sizes[image_index], 2)
        sizes[image_index] = header.upright_size
    return replace(table, boxes=boxes, sizes=sizes)
