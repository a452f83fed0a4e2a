"""CVAT XML 1.1. Both "CVAT for images" and "CVAT for video" are read, and the former is written."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, fromstring

from ...image_io.decoding import IMAGE_SUFFIXES
from ...utils.paths import list_files, list_files_recursive, normalize_filename, resolve_case_insensitive
from ..annotation_table import AnnotationTable
from ..text_files import read_bytes_with_limit
from .bounding_boxes import Box, enclose_ellipse, enclose_points, enclose_rotated_box
from .dataset_layout import DatasetLayout, build_layout
from .empty_images import drop_boxless_images, filter_empty_images, list_paths_with_skipped_shapes
from .format_detection import find_nearby_files, get_dataset_root, read_xml_root_tag
from .image_annotation import ImageAnnotation
from .image_finder import find_images
from .parsing import MAX_FILE_BYTES, parse_image_size, wrap_parse_errors
from .serialization import SerializedFiles, add_text_elements, format_coordinate, serialize_xml
from .splits.names import find_split_in_path
from .table_builder import build_annotation_table
from .user_fields import has_crowd_flag, parse_split_fields

IMAGE_DIRECTORY = 'images'
_BOX_ATTRIBUTES = ('xtl', 'ytl', 'xbr', 'ybr')
_CUBOID_CORNERS = [corner + face for face in '12' for corner in ('tl', 'bl', 'tr', 'br')]
_FRAME_NAME = re.compile(r'(frame_\d{6,})(\.png)?')


class _Shape(NamedTuple):
    element: Element
    parent: Element  # the element with `label` and `group_id`: the <track>, or within an <image> the shape itself


def find_layout(path: Path, unlabelled: str | None = None) -> DatasetLayout:
    """Find the splits. Listed images without shapes are background, unless ``unlabelled`` is ``'skip'``."""

    def build_table(annotations: list[ImageAnnotation]) -> AnnotationTable:
        table = build_annotation_table(annotations, annotations[0].file)
        table = drop_boxless_images(table, list_paths_with_skipped_shapes(annotations), unlabelled)
        return filter_empty_images(table, unlabelled)

    root = get_dataset_root(path)
    annotations_by_subset = {
        (file, subset): annotations
        for file in find_nearby_files(path, '.xml')
        if read_xml_root_tag(file) == 'annotations'
        for subset, annotations in _parse_file(file).items()
    }
    _locate_exported_images(annotations_by_subset, root)
    all_annotations = [annotation for annotations in annotations_by_subset.values() for annotation in annotations]
    return build_layout(all_annotations, root, build_table)


def _parse_file(file: Path) -> dict[str, list[ImageAnnotation]]:
    """Return the annotations by their ``subset`` attribute, which is empty except in the export of a project."""
    with wrap_parse_errors(file):
        root = fromstring(read_bytes_with_limit(file, MAX_FILE_BYTES).lstrip())
    task_subset = root.findtext('meta/task/subset') or root.findtext('meta/job/subset')
    unset_tags = dict.fromkeys((tag.get('label', '') for tag in root.iterfind('image/tag')), False)
    annotations_by_subset = defaultdict(list)
    for image in root.iterfind('image'):
        with wrap_parse_errors(f'{file}, image {image.get("name", image.get("id"))!r}'):
            name = image.attrib['name']
            annotation = ImageAnnotation(name, parse_image_size(image.get('width'), image.get('height')), file=file)
            tags = unset_tags | {tag.get('label', ''): True for tag in image.findall('tag')}
            shapes = [_Shape(element, element) for element in image]
            _add_shapes(annotation, shapes)
            _set_split_fields(annotation, shapes, [('subset', task_subset), *image.items(), *tags.items()])
        annotations_by_subset[image.get('subset', '')].append(annotation)

    with wrap_parse_errors(file):
        frame_sizes = _parse_frame_sizes(root)
    for (subset, frame_index), shapes in _group_track_shapes(file, root).items():
        with wrap_parse_errors(f'{file}, frame {frame_index}'):
            size = frame_sizes.get(shapes[0].parent.get('task_id'), (0, 0))
            annotation = ImageAnnotation(f'frame_{frame_index:06d}.png', size, file=file)
            _add_shapes(annotation, shapes)
            _set_split_fields(annotation, shapes, [('subset', subset or task_subset)])
        annotations_by_subset[subset].append(annotation)
    return annotations_by_subset


def _parse_frame_sizes(root: Element) -> dict[str | None, tuple[int, int]]:
    """Return each video's width and height by its ``task_id``, which is ``None`` in the export of a task or a job."""
    elements = {task.findtext('id'): task.find('original_size') for task in root.iterfind('meta/project/tasks/task')}
    elements[None] = next(iter(root.findall('meta/task/original_size') + root.findall('meta/original_size')), None)
    return {
        task_id: parse_image_size(element.findtext('width'), element.findtext('height'))
        for task_id, element in elements.items()
        if element is not None
    }


def _group_track_shapes(file: Path, root: Element) -> dict[tuple[str, int], list[_Shape]]:
    """Return the visible shapes by subset and frame index. CVAT numbers a subset's frames across its tasks."""
    shapes_by_frame = defaultdict(list)
    for track in root.iterfind('track'):
        with wrap_parse_errors(f'{file}, track {track.get("id")}'):
            for element in track:
                components = element.findall('points') if element.tag == 'skeleton' else [element]
                if any(component.get('outside') != '1' for component in components):
                    frame_index = int(element.attrib['frame'])
                    shapes_by_frame[track.get('subset', ''), frame_index].append(_Shape(element, track))
    return shapes_by_frame


def _parse_attributes(element: Element) -> dict[str, str]:
    """Return the user-defined ``<attribute>`` children of ``element``."""
    return {attribute.get('name', ''): attribute.text or '' for attribute in element.findall('attribute')}


def _set_split_fields(
    annotation: ImageAnnotation, shapes: list[_Shape], image_fields: list[tuple[str, object]]
) -> None:
    fields = list(image_fields)
    for element, _ in shapes:
        if element.tag == 'tag':
            fields += _parse_attributes(element).items()
        elif len(element):
            # A shape's `subset` may be a subclass, so it is passed as a tag, for which unknown values are allowed.
            attributes = _parse_attributes(element)
            fields += [('tag', attributes.get(key)) for key in ('split', 'subset')]
    annotation.declared_split, annotation.split_tags = parse_split_fields(fields)


def _add_shapes(annotation: ImageAnnotation, shapes: list[_Shape]) -> None:
    """Add ``shapes``, merging those with the same class and group into one object.

    As in CVAT's COCO export, a group that has rectangles takes its box from the rectangles alone.
    """
    rectangle_groups = {
        (parent.get('label'), parent.get('group_id')) for element, parent in shapes if element.tag == 'box'
    }
    for element, parent in shapes:
        if element.tag == 'tag':  # applies to the whole image
            continue
        class_name = parent.get('label')
        group = None if parent.get('group_id', '0') == '0' else parent.get('group_id')
        if group and element.tag != 'box' and (class_name, group) in rectangle_groups:
            continue
        if box := _compute_box(element):
            is_crowd = len(element) > 0 and has_crowd_flag(_parse_attributes(element))
            annotation.add_box(class_name, box, group, is_crowd)
        else:
            annotation.skip_shape(element.tag)


def _compute_box(element: Element) -> Box | None:
    """Return a shape's bounding box, or ``None`` for points, polylines and skeletons, which outline no object."""

    def read_floats(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    angle = float(element.get('rotation', 0))
    match element.tag:
        case 'box':
            return enclose_rotated_box(read_floats(*_BOX_ATTRIBUTES), angle)
        case 'ellipse':
            center_x, center_y, radius_x, radius_y = read_floats('cx', 'cy', 'rx', 'ry')
            return enclose_ellipse(center_x, center_y, radius_x, radius_y, angle)
        case 'polygon':
            return enclose_points(point.split(',') for point in element.attrib['points'].split(';'))
        case 'cuboid':
            return enclose_points(read_floats(f'x{corner}', f'y{corner}') for corner in _CUBOID_CORNERS)
        case 'mask':
            left, top, width, height = read_floats('left', 'top', 'width', 'height')
            return left, top, left + width, top + height
    return None


def _locate_exported_images(annotations_by_subset: dict[tuple[Path, str], list[ImageAnnotation]], root: Path) -> None:
    """Set ``path`` for the images that are where CVAT exports them: ``images/``, or a project's ``images/SUBSET/``.

    All videos have the same frame names, so a search of the entire dataset would confuse them.
    """
    missing_frames = []
    has_separate_frames = False
    for (file, subset), annotations in annotations_by_subset.items():
        export_directory = get_dataset_root(file)
        directory = resolve_case_insensitive(export_directory / IMAGE_DIRECTORY / subset)
        frame_stems = [match[1] for annotation in annotations if (match := _FRAME_NAME.fullmatch(annotation.image))]
        if len(frame_stems) < len(annotations):
            if subset and directory.is_dir():
                names = [annotation.image for annotation in annotations]
                shared_directories = [directory.parent, export_directory]
                images = find_images(names, [directory], shared_directories, root, find_split_in_path(subset))
                images.assign_paths(annotations)
            continue
        # CVAT exports PNG files, so they take precedence over other files with the same stem.
        files = sorted(list_files(directory, IMAGE_SUFFIXES), key=lambda image: image.suffix.lower() == '.png')
        path_by_stem = {normalize_filename(image.stem): image for image in files}
        expected_paths = [str(path_by_stem.get(stem, directory / f'{stem}.PNG')) for stem in frame_stems]
        frames = list(zip(annotations, expected_paths, strict=True))
        if any(stem in path_by_stem for stem in frame_stems):
            has_separate_frames |= directory.parent != root
            for annotation, path in frames:
                annotation.path = path
        elif export_directory != root and not next(list_files_recursive(export_directory, IMAGE_SUFFIXES), None):
            missing_frames += frames
    if has_separate_frames:  # an export without frames must not be matched to the frames of another video
        for annotation, path in missing_frames:
            annotation.path = path


def serialize_annotations(annotations: Sequence[ImageAnnotation], classes: Sequence[str]) -> SerializedFiles:
    """Yield ``annotations.xml`` in the format "CVAT for images"."""
    root = Element('annotations')
    add_text_elements(root, version='1.1')
    task = SubElement(SubElement(root, 'meta'), 'task')
    add_text_elements(task, size=len(annotations), mode='annotation')
    labels_element = SubElement(task, 'labels')
    for name in classes:
        add_text_elements(SubElement(labels_element, 'label'), name=name, type='rectangle', attributes='')
    for index, annotation in enumerate(annotations):
        width, height = map(str, annotation.size)
        image = SubElement(root, 'image', id=str(index), name=annotation.image, width=width, height=height)
        for shape in annotation.shapes:
            coordinates = dict(zip(_BOX_ATTRIBUTES, map(format_coordinate, shape.box), strict=True))
            SubElement(image, 'box', dict(label=shape.name, source='auto', occluded='0', **coordinates, z_order='0'))
    yield 'annotations.xml', '<?xml version="1.0" encoding="utf-8"?>\n' + serialize_xml(root)
