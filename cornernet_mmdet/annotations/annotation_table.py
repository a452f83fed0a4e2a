"""The format-independent representation of one split's annotations, and class name matching."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..spec import DEFAULT_MAX_BOXES, Tiling
from ..utils.errors import InputError, format_items

MAX_CLASSES = 2048
MAX_BOXES_PER_IMAGE = 4096
_PER_BOX_FIELDS = ('image_indices', 'boxes', 'labels', 'crowd', 'areas')
_MAX_SHOWN_ERRORS = 5


def compute_box_limit(image_indices: NDArray[np.intp], is_official: bool = False) -> int:
    """Return the maximum number of detections to predict and score per image.

    It is twice the largest object count of any image, so that false positives do not displace true positives, and at
    least ``DEFAULT_MAX_BOXES``.

    Args:
        image_indices: ``[M]`` the image index of each object.
        is_official: Whether these are COCO's official annotations, whose metric fixes the limit at 100.
    """
    if is_official:
        return DEFAULT_MAX_BOXES
    return max(DEFAULT_MAX_BOXES, 2 * int(np.bincount(image_indices).max(initial=0)))


def normalize_class_name(text: object) -> str:
    """Apply Unicode NFC normalization and collapse whitespace. Raise ``ValueError`` if the name is empty."""
    name = ' '.join(unicodedata.normalize('NFC', str(text)).split())
    if text is None or not name:
        raise ValueError('a class has no name')
    return name


def match_classes(classes: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the index in ``names`` of each of ``classes``, or -1. An exact match precedes a case-insensitive one."""
    index_by_name = {name: index for index, name in enumerate(names)}
    if len(index_by_name) < len(names):
        raise InputError(f'A class is listed twice in {list(names)}.')
    index_by_folded_name = {
        normalize_class_name(name).casefold(): index for name, index in index_by_name.items() if name not in classes
    }
    return [index_by_name.get(name, index_by_folded_name.get(name.casefold(), -1)) for name in classes]


def describe_unscored_classes(classes: Sequence[str]) -> str:
    """Return the warning for ``classes`` that the dataset has and the model lacks."""
    return f'The model has no class {format_items(classes, 10)}, so those objects are not scored.'


@dataclass
class AnnotationTable:
    """The annotations of I images with M boxes, as parallel arrays.

    Boxes are x1, y1, x2, y2 in pixels of the upright image, that is, after its EXIF orientation is applied. An *object*
    is a box that is not a crowd region.
    """

    source: Path  # the annotation file or directory, for messages
    classes: list[str]
    paths: list[str]  # [I]
    ids: list[int | str]  # [I] image ids from the annotation file, or indices if it has none
    sizes: NDArray[np.intp]  # [I, 2] width and height; 0 if the annotations omit them
    image_indices: NDArray[np.intp]  # [M] indices into paths
    boxes: NDArray[np.float64]  # [M, 4]
    labels: NDArray[np.intp]  # [M] indices into classes
    crowd: NDArray[np.bool_]  # [M] True for crowd regions
    areas: NDArray[np.float64]  # [M] from a COCO file; 0 for other formats
    class_ids: dict[str, int | str] = field(default_factory=dict)  # class name -> category id in a COCO file
    is_official: bool = False  # COCO's official val file, whose published results count every box unmodified
    high_bit_depth_paths: set[str] = field(default_factory=set)  # filled in by validation
    guessed_paths: dict[str, str] = field(default_factory=dict)  # resolved path -> different path in the annotations
    files: list[Path] = field(default_factory=list)  # the files that were read, which are not reported as unused
    warnings: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # '<file>: <reason>' -> number of skipped boxes
    errors: list[str] = field(default_factory=list)  # fatal; see raise_errors

    @classmethod
    def from_rows(
        cls, source: Path, classes: list[str], paths: list[str], sizes: ArrayLike, rows: ArrayLike, **fields: Any
    ) -> 'AnnotationTable':
        """Build a table from one row per box.

        Args:
            source: The annotation file or directory.
            classes: The class names.
            paths: ``[I]`` image paths.
            sizes: ``[I, 2]`` image widths and heights.
            rows: ``[M, 8]`` image index, x and y of two opposite corners, label, crowd flag and area.
            **fields: Values for ``ids`` and for the optional fields.
        """
        if len(classes) > MAX_CLASSES:
            raise InputError(f'{source} has {len(classes)} classes; the limit is {MAX_CLASSES}.')
        values = np.asarray(rows, np.float64).reshape(-1, 8)
        # Annotation tools save a box that was dragged up or to the left with its corners swapped.
        corners = values[:, 1:3], values[:, 3:5]
        fields.setdefault('ids', list(range(len(paths))))
        return cls(
            source=source,
            classes=classes,
            paths=paths,
            sizes=np.asarray(sizes, np.intp).reshape(-1, 2),
            image_indices=values[:, 0].astype(np.intp),
            boxes=np.hstack([np.minimum(*corners), np.maximum(*corners)]),
            labels=values[:, 5].astype(np.intp),
            crowd=values[:, 6] > 0,
            areas=values[:, 7].copy(),
            **fields,
        )

    def count_objects_by_class(self) -> dict[str, int]:
        """Return the object count of each class that has objects."""
        counts = np.bincount(self.labels[~self.crowd], minlength=len(self.classes)).tolist()
        return {name: count for name, count in zip(self.classes, counts, strict=True) if count}

    def find_classes_outside(self, names: Sequence[str]) -> list[str]:
        """Return the classes that have objects and match none of ``names``. :meth:`remap_classes` drops their boxes."""
        index_by_class = dict(zip(self.classes, match_classes(self.classes, names), strict=True))
        return [name for name in self.count_objects_by_class() if index_by_class[name] < 0]

    def find_unmatched_names(self, names: Sequence[str]) -> list[str]:
        """Return the ``names`` that match no class."""
        matched_indices = set(match_classes(self.classes, names))
        return [name for index, name in enumerate(names) if index not in matched_indices]

    def get_box_limit(self, tiling: Tiling | None = None) -> int:
        """Return :func:`compute_box_limit` for this table's images or, with ``tiling``, for their tiles."""
        if not tiling:
            return compute_box_limit(self.image_indices, self.is_official)
        cells = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2 // tiling.image_tile_side
        _, cell_indices = np.unique(np.column_stack([self.image_indices, cells]), axis=0, return_inverse=True)
        return compute_box_limit(cell_indices)

    def get_object_sides(self) -> NDArray[np.float64]:
        """Return the square root of each object's box area."""
        return np.sqrt((self.boxes[:, 2:] - self.boxes[:, :2]).prod(1))[~self.crowd]

    def get_image_offsets(self) -> list[int]:
        """Return ``[I + 1]`` offsets at which each image's boxes start. The boxes must be sorted by image."""
        return np.searchsorted(self.image_indices, np.arange(len(self.paths) + 1)).tolist()

    def _select_boxes(self, indices_or_mask: NDArray[np.intp] | NDArray[np.bool_]) -> 'AnnotationTable':
        return replace(self, **{name: getattr(self, name)[indices_or_mask] for name in _PER_BOX_FIELDS})

    def select_images(self, indices: Sequence[int]) -> 'AnnotationTable':
        """Return a table of the images at ``indices``, in that order, with its boxes sorted by image."""
        new_indices = np.full(len(self.paths), -1)
        new_indices[list(indices)] = np.arange(len(indices))
        table = replace(
            self,
            paths=[self.paths[index] for index in indices],
            ids=[self.ids[index] for index in indices],
            sizes=self.sizes[list(indices)],
            image_indices=new_indices[self.image_indices],
        )
        box_order = np.argsort(table.image_indices, kind='stable')
        return table._select_boxes(box_order[table.image_indices[box_order] >= 0])

    def drop_invalid_boxes(self) -> 'AnnotationTable':
        """Return a table with images sorted by path, boxes clipped to them, and invalid boxes moved to ``skipped``."""
        image_order = sorted(range(len(self.paths)), key=self.paths.__getitem__)
        if self.is_official:
            return self.select_images(image_order)
        upper_bounds = np.tile(np.where(self.sizes > 0, self.sizes, np.inf)[self.image_indices], 2)
        # Rounded, so that YOLO's normalized coordinates give the same boxes as other formats.
        clipped_boxes = self.boxes.clip(0, upper_bounds).round(2)
        with np.errstate(invalid='ignore'):
            invalid_masks = {
                'a coordinate is not a finite number': ~np.isfinite(self.boxes).all(1),
                'the box is under a pixel wide or high': (self.boxes[:, 2:] - self.boxes[:, :2] < 0.99).any(1),
                'the box lies outside the image': (clipped_boxes[:, 2:] <= clipped_boxes[:, :2]).any(1),
            }
        keep_mask = np.ones(len(clipped_boxes), bool)
        skipped = self.skipped.copy()
        for reason, invalid_mask in invalid_masks.items():
            skipped.update(f'{self.paths[index]}: {reason}' for index in self.image_indices[invalid_mask & keep_mask])
            keep_mask &= ~invalid_mask
        box_counts = np.bincount(self.image_indices[keep_mask], minlength=len(self.paths))
        errors = self.errors + [
            f'{self.paths[index]} has {box_counts[index]} boxes; the limit is {MAX_BOXES_PER_IMAGE}'
            for index in np.flatnonzero(box_counts > MAX_BOXES_PER_IMAGE)
        ]
        table = replace(self, boxes=clipped_boxes, skipped=skipped, errors=errors)
        return table._select_boxes(keep_mask).select_images(image_order)

    def remap_classes(self, names: Sequence[str]) -> 'AnnotationTable':
        """Return a table whose classes are ``names``, matched by :func:`match_classes`. Other classes are skipped."""
        new_labels = match_classes(self.classes, names)
        object_counts = self.count_objects_by_class()
        skipped = self.skipped.copy()
        for name in self.find_classes_outside(names):
            skipped[f'{self.source}: {name!r} is not a selected class'] += object_counts[name]
        class_ids = {
            names[label]: self.class_ids[name]
            for name, label in zip(self.classes, new_labels, strict=True)
            if label >= 0 and name in self.class_ids
        }
        labels = np.array(new_labels, np.intp)[self.labels]
        table = replace(self, classes=list(names), class_ids=class_ids, labels=labels, skipped=skipped)
        return table._select_boxes(labels >= 0)

    def raise_errors(self) -> None:
        """Raise an ``InputError`` that lists the first few ``errors``, if there are any."""
        if not self.errors:
            return
        lines = self.errors[:_MAX_SHOWN_ERRORS]
        if omitted_count := len(self.errors) - len(lines):
            lines.append(f'and {omitted_count} more, which `cornernet check` lists')
        raise InputError('\n'.join(lines))
