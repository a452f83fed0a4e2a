"""The format-independent record of one image's annotations, which readers produce and writers consume."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..annotation_table import normalize_class_name
from .bounding_boxes import Box, enclose_points


class BoxAnnotation(NamedTuple):
    name: str  # the class name
    box: Box  # in pixels of the upright image, unless `ImageAnnotation.is_normalized`
    score: float | None = None


@dataclass
class ImageAnnotation:
    """The annotations of one image."""

    image: str  # the image's name as written in the annotation file
    size: tuple[int, int] = (0, 0)  # width and height, 0 if unspecified
    shapes: list[BoxAnnotation] = field(default_factory=list)
    crowd_regions: list[BoxAnnotation] = field(default_factory=list)
    is_normalized: bool = False  # whether coordinates are fractions of the image size
    skip_reasons: list[str] = field(default_factory=list)  # one for each shape that gives no box
    file: Path = Path()  # the annotation file
    path: str = ''  # the image file; empty until it is located
    is_path_guessed: bool = False  # whether `path` is an inexact match of `image`
    declared_split: str = ''  # see `SplitEvidence.declared_split`
    split_tags: tuple[str, ...] = ()  # see `SplitEvidence.tags`
    _shape_index_by_group: dict[Hashable, int] = field(default_factory=dict)

    def add_box(self, class_name: object, box: Box, group: Hashable = None, is_crowd: bool = False) -> None:
        """Add an object or a crowd region. Objects with the same ``class_name`` and ``group`` merge into one box."""
        shape = BoxAnnotation(normalize_class_name(class_name), box)
        if is_crowd:
            self.crowd_regions.append(shape)
            return
        index = len(self.shapes)
        if group is not None:
            index = self._shape_index_by_group.setdefault((shape.name, group), index)
        if index == len(self.shapes):
            self.shapes.append(shape)
        else:
            group_box = self.shapes[index].box
            self.shapes[index] = shape._replace(box=enclose_points([box[:2], box[2:], group_box[:2], group_box[2:]]))

    def skip_shape(self, shape_type: object) -> None:
        """Record a shape that cannot be converted to a box, such as a point or a line."""
        self.skip_reasons.append(f'a shape of type {shape_type!r} gives no box')


def collect_class_names(annotations: Iterable[ImageAnnotation]) -> set[str]:
    return {shape.name for annotation in annotations for shape in annotation.shapes}
