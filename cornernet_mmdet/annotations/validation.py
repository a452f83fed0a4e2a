"""Validating annotations against their image files."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..image_io.decoding import decode_image, read_header
from ..image_io.header import ImageHeader
from ..utils.errors import InputError, format_items
from .annotation_table import AnnotationTable
from .orientation import orient_boxes

_THREAD_COUNT = 4
# COCO boxes may have been written as corners if more than _MIN_OVERFLOW_FRACTION of them end beyond
# _OVERFLOW_RATIO times the image size.
_OVERFLOW_RATIO = 1.1
_MIN_OVERFLOW_FRACTION = 0.25


def _is_xyxy_read_as_xywh(boxes: NDArray[np.float64], image_sizes: NDArray[np.intp]) -> bool:
    """Return whether many boxes overflow their images, and all would fit if width and height were x2 and y2.

    Args:
        boxes: ``[M, 4]`` corners, converted from COCO's x, y, width and height.
        image_sizes: ``[M, 2]`` the width and height of each box's image.
    """
    if not len(boxes) or not image_sizes.all() or not np.isfinite(boxes).all():
        return False
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    fits_as_corners = ((box_sizes > boxes[:, :2]) & (box_sizes <= image_sizes + 1)).all()
    overflow_fraction = (boxes[:, 2:] > _OVERFLOW_RATIO * image_sizes).any(1).mean()
    return bool(fits_as_corners and overflow_fraction > _MIN_OVERFLOW_FRACTION)


def _read_headers(paths: list[str], decode: bool) -> list[ImageHeader | InputError]:
    """Return the header of each image, or the error that reading or decoding it raised."""

    def read_header_or_error(path: str) -> ImageHeader | InputError:
        try:
            if decode:
                decode_image(path)
            return read_header(path)
        except InputError as error:
            return error

    if not decode:
        return [read_header_or_error(path) for path in paths]
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        return list(executor.map(read_header_or_error, paths))


def validate_images(table: AnnotationTable, decode: bool = False) -> AnnotationTable:
    """Return ``table`` with the actual image sizes, and with its boxes in the upright frame.

    An error is added for each image that is missing, unreadable or not of the annotated size.

    Args:
        table: The annotations as parsed.
        decode: Whether to decode the pixels as well as the headers, to detect corrupt files.
    """
    sizes = table.sizes.copy()
    errors = list(table.errors)
    headers = {}
    for index, header in enumerate(_read_headers(table.paths, decode)):
        if isinstance(header, InputError):
            errors.append(str(header))
        else:
            headers[index] = header
            sizes[index] = header.upright_size
    oriented = orient_boxes(table, headers)
    errors += oriented.errors
    warnings = table.warnings + oriented.warnings
    if multipage_paths := [table.paths[index] for index, header in headers.items() if header.has_more_pages]:
        warnings.append(f'Only the first page of these images is read: {format_items(multipage_paths)}.')
    is_coco = bool(table.class_ids)
    if is_coco and _is_xyxy_read_as_xywh(oriented.boxes, sizes[table.image_indices]):
        errors.append(f'{table.source}: each bbox looks like x1, y1, x2, y2, but COCO expects x, y, width and height')
    high_bit_depth_paths = {table.paths[index] for index, header in headers.items() if header.is_high_bit_depth}
    return replace(
        table,
        sizes=sizes,
        boxes=oriented.boxes,
        high_bit_depth_paths=high_bit_depth_paths,
        errors=errors,
        warnings=warnings,
    )
