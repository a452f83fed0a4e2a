"""Parsing of the image, category and annotation records of a COCO file, with the conventions of each exporter."""

import contextlib
import json
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....utils.errors import InputError, format_count, format_items
from ...annotation_table import normalize_class_name
from ...text_files import read_bytes_with_limit
from ..bounding_boxes import Box, enclose_rotated_box
from ..user_fields import SplitFields, has_crowd_flag, is_true, parse_split_fields
from .segmentation import enclose_segmentation

#: The size limit of a COCO file.
MAX_COCO_FILE_BYTES = 2**31
# These replace a segmentation and preserve its type. All records share them, so they use no memory.
_RLE_PLACEHOLDER: dict[str, Any] = dict(counts=None)
_POLYGON_PLACEHOLDER: list[list[float]] = [[]]


class CocoImage(NamedTuple):
    id: int | str
    file_name: str
    size: tuple[int, int]  # width and height, 0 if unspecified
    split_fields: SplitFields


@dataclass
class CocoFile:
    """A parsed COCO file with I images and M boxes."""

    contributor: str  # `info.contributor`, which identifies some exporters
    images: list[CocoImage] = field(default_factory=list)  # [I]
    class_ids: dict[str, int | str] = field(default_factory=dict)  # category id by class name, in label order
    rows: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 8)))  # [M, 8], see AnnotationTable.from_rows
    is_polygon: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, bool))  # [M]
    keypoint_counts: Counter[int] = field(default_factory=Counter)  # skipped keypoint annotations by image index
    warnings: list[str] = field(default_factory=list)

    @property
    def is_from_label_studio(self) -> bool:
        """Whether Label Studio wrote the file. Its converter for brush masks writes "Label Studio Converter"."""
        return self.contributor in ('Label Studio', 'Label Studio Converter')


def _normalize_id(value: Any) -> int | str:
    """Return an id in a form for comparison, in which 7, 7.0 and "7" are equal."""
    if type(value) is int:
        return value
    text = str(value).strip().removesuffix('.0')
    return int(text) if text.isdecimal() else text


def _get_result_id(value: Any) -> int | str:
    """Return an id in the form that result files must use: a string id remains a string."""
    return value if isinstance(value, str) else _normalize_id(value)


def _get_attributes(record: dict[str, Any]) -> dict[str, Any]:
    attributes = record.get('attributes')
    return attributes if type(attributes) is dict else {}


def _drop_segmentation(record: dict[str, Any]) -> dict[str, Any]:
    """Replace a record's segmentation with a placeholder, after deriving a missing ``bbox`` from it.

    This is a JSON object hook, because segmentations take most of the memory of a large file.
    """
    segmentation = record.get('segmentation')
    if not segmentation:
        return record
    if (record.get('bbox') or [0, 0, 0, 0]) == [0, 0, 0, 0]:
        with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):  # the bbox is reported later
            x1, y1, x2, y2 = enclose_segmentation(segmentation)
            record['bbox'] = [x1, y1, x2 - x1, y2 - y1]
    if type(segmentation) is dict:
        record['segmentation'] = _RLE_PLACEHOLDER
    elif not _get_attributes(record).get('rotation'):  # read_box needs the polygon of a rotated shape
        record['segmentation'] = _POLYGON_PLACEHOLDER
    return record


def _is_cvat_mask(record: dict[str, Any]) -> bool:
    """Detect a CVAT mask or ellipse: an RLE with ``iscrowd`` set and the ``occluded`` attribute of all CVAT shapes."""
    has_polygon_list = isinstance(record.get('segmentation'), list)
    return 'occluded' in _get_attributes(record) and is_true(record.get('iscrowd')) and not has_polygon_list


def is_crowd(record: dict[str, Any]) -> bool:
    """Return whether an annotation is a region in which detections are ignored, as opposed to an object."""
    if is_true(record.get('ignore')) or ('attributes' in record and has_crowd_flag(_get_attributes(record))):
        return True
    return is_true(record.get('iscrowd')) and not _is_cvat_mask(record)


def read_box(record: dict[str, Any]) -> Box:
    """Return an annotation's x1, y1, x2, y2. For a rotated CVAT rectangle, this is the axis-aligned bounding box."""
    if type(record['bbox']) is not list or len(record['bbox']) != 4:
        raise ValueError(f'bbox must be [x, y, width, height], got {record["bbox"]!r:.80}')
    x, y, width, height = map(float, record['bbox'])
    box = x, y, x + width, y + height
    angle = float(_get_attributes(record).get('rotation') or 0)
    if not angle:
        return box
    # A shape that was converted to a mask or a polygon keeps its `rotation`, but its bbox already includes it.
    segmentation = record.get('segmentation')
    if type(segmentation) is dict or _is_cvat_mask(record):
        return box
    if segmentation and np.allclose(enclose_segmentation(segmentation), box, atol=0.5):
        return box
    return enclose_rotated_box(box, angle)


def read_area(record: dict[str, Any]) -> float:
    """Return an annotation's ``area``, or 0 if it is missing or not a positive finite number."""
    try:
        area = float(record['area'])
    except (KeyError, TypeError, ValueError):
        return 0.0
    return area if 0 < area < math.inf else 0.0


def _parse_image(record: dict[str, Any], with_split_fields: bool) -> CocoImage:
    width, height = (int(np.int32(float(record.get(key) or 0))) for key in ('width', 'height'))
    split_fields = SplitFields()
    if with_split_fields:
        fields = list(record.items())
        for key in ('attributes', 'extra', 'meta', 'metadata'):
            if type(record.get(key)) is dict:
                fields += record[key].items()
        split_fields = parse_split_fields(fields)
    return CocoImage(_get_result_id(record['id']), record['file_name'].strip(), (width, height), split_fields)


def _load_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes_with_limit(file, MAX_COCO_FILE_BYTES), object_hook=_drop_segmentation)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f'{file} is not valid JSON: {error}') from None
    if not isinstance(content, dict) or not isinstance(content.get('images'), list):
        raise InputError(f'{file} is not a COCO file: expected a JSON object with an "images" list.')
    return content


def parse_coco_file(file: Path, with_split_fields: bool = True) -> CocoFile:
    """Parse ``file``. Raise ``InputError`` with the first malformed record.

    Args:
        file: The COCO JSON file.
        with_split_fields: Whether to parse the fields that mark an image's split, and to reject an unknown split.
    """
    content = _load_json(file)
    info = content.get('info')
    coco_file = CocoFile(str(info.get('contributor')) if isinstance(info, dict) else '')

    record = None
    label_by_name: dict[str, int] = {}
    label_by_id: dict[int | str, int] = {}
    image_index_by_name: dict[tuple[str, str], int] = {}
    image_index_by_id: dict[int | str, int] = {}
    annotated_id_by_index: dict[int, int | str] = {}
    revised_names: dict[str, None] = {}
    try:
        for record in content.get('categories') or []:
            name = normalize_class_name(record['name'])
            label = label_by_name.setdefault(name, len(label_by_name))
            coco_file.class_ids.setdefault(name, _get_result_id(record['id']))
            if label_by_id.setdefault(_normalize_id(record['id']), label) != label:
                raise ValueError(f'another category has the id {record["id"]!r}')
        for record in content['images']:
            image = _parse_image(record, with_split_fields)
            # Each split may have its own directory, so a file name is unique only within a split.
            image_key = image.file_name, image.split_fields.declared_split
            image_index = image_index_by_name.setdefault(image_key, len(image_index_by_name))
            if image_index_by_id.setdefault(_normalize_id(record['id']), image_index) != image_index:
                raise ValueError(f'another image has the id {record["id"]!r}')
            if image_index == len(coco_file.images):
                coco_file.images.append(image)

        annotations = content.get('annotations') or []
        rows = np.empty((len(annotations), 8))
        is_polygon: list[bool] = []
        for record in annotations:
            box = read_box(record)
            image_id = _normalize_id(record['image_id'])
            image_index = image_index_by_id.get(image_id, -1)
            label = label_by_id.get(_normalize_id(record['category_id']), -1)
            if image_index < 0:
                raise ValueError(f'no image has the id {record["image_id"]!r}')
            if label < 0:
                raise ValueError(f'no category has the id {record["category_id"]!r}')
            if (first_id := annotated_id_by_index.setdefault(image_index, image_id)) != image_id:
                name = coco_file.images[image_index].file_name
                if coco_file.contributor != 'Label Studio':  # merged datasets whose file names collide
                    raise ValueError(f'{name!r} is annotated as image {first_id} and {image_id}')
                revised_names[name] = None  # Label Studio lists the image once for each annotation, newest first
            elif 'keypoints' in record and coco_file.is_from_label_studio:
                coco_file.keypoint_counts[image_index] += 1  # its bbox spans the keypoints of all objects in the image
            else:
                rows[len(is_polygon)] = image_index, *box, label, is_crowd(record), read_area(record)
                is_polygon.append(record.get('segmentation') is _POLYGON_PLACEHOLDER)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f'{error} is missing' if isinstance(error, KeyError) else error
        raise InputError(f'{file}: invalid record {str(record)[:200]}: {cause}') from None
    coco_file.rows = rows[: len(is_polygon)]
    coco_file.is_polygon = np.array(is_polygon, bool)
    if coco_file.is_from_label_studio:
        images = coco_file.images
        empty_names = [image.file_name for index, image in enumerate(images) if index not in annotated_id_by_index]
        coco_file.warnings = _collect_label_studio_warnings(file, empty_names, list(revised_names))
    return coco_file


def _collect_label_studio_warnings(file: Path, empty_names: list[str], revised_names: list[str]) -> list[str]:
    """Return the warnings about images without any annotation, and about images with several."""
    warnings = []
    if empty_names:
        subject = format_count(len(empty_names), 'image has', 'images have')
        warnings.append(
            f"{subject} no boxes in {file}: {format_items(empty_names)}. Label Studio's COCO export omits ellipses, "
            'brushes, bitmasks and vectors, and includes unannotated tasks. Its JSON export distinguishes these from '
            'background images.'
        )
    if revised_names:
        subject = format_count(len(revised_names), 'image has', 'images have')
        warnings.append(f'{subject} several annotations, of which the latest is used: {format_items(revised_names)}.')
    return warnings
