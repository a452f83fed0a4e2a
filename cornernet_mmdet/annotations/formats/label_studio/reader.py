"""Reading of Label Studio exports: selecting one task for each image, and converting its regions to boxes."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ....utils.errors import format_items
from ...annotation_table import AnnotationTable
from ...orientation import try_read_header
from ..dataset_layout import DatasetLayout, build_layout
from ..empty_images import drop_boxless_images, list_paths_with_skipped_shapes
from ..format_detection import find_nearby_files, get_dataset_root, is_label_studio
from ..image_annotation import ImageAnnotation
from ..parsing import wrap_parse_errors
from ..table_builder import build_annotation_table
from ..user_fields import parse_split_fields
from .image_fields import ImageFieldResolver, parse_image_name
from .regions import Region, compute_normalized_box
from .tasks import Task, TaskStatus, read_tasks
from .upload_names import restore_upload_names
from .writer import CONFIG_FILE


@dataclass(kw_only=True)
class _TaskImage(ImageAnnotation):
    """One image of a task. Its regions are converted to boxes once it is located, because that needs its size."""

    task: Task
    url: str
    regions: list[Region] = field(default_factory=list)


def find_layout(path: Path, unlabelled: str | None = None) -> DatasetLayout:
    """Find the splits. Unannotated tasks are excluded, unless ``unlabelled`` is ``'background'``."""
    root = get_dataset_root(path)
    files = list(filter(is_label_studio, find_nearby_files(path, '.json')))
    images = [image for file in files for image in _read_task_images(file)]
    for image, name in zip(images, restore_upload_names([image.image for image in images], root), strict=True):
        image.image = name
    # This is decided for all splits together, so that an unannotated val split is not scored against predictions.
    has_annotations = any(image.task.status >= TaskStatus.CANCELLED for image in images)
    required_status = TaskStatus.ANNOTATED if has_annotations else TaskStatus.PREDICTED
    layout = build_layout(images, root, functools.partial(_build_table, required_status, unlabelled))
    layout.files += [file.with_name(CONFIG_FILE) for file in files]
    return layout


def _read_task_images(file: Path) -> list[_TaskImage]:
    tasks = read_tasks(file)
    resolver = ImageFieldResolver(file.with_name(CONFIG_FILE))
    regions_by_task = []
    for task in tasks:
        regions_by_field = defaultdict(list)
        with wrap_parse_errors(task.location):
            for region in task.regions:
                regions_by_field[resolver.resolve_field(task.image_fields, region.target)].append(region)
        regions_by_task.append(regions_by_field)

    images: list[_TaskImage] = []
    for task, regions_by_field in zip(tasks, regions_by_task, strict=True):
        with wrap_parse_errors(task.location):
            split_fields = parse_split_fields(task.metadata)
            image_by_url: dict[str, _TaskImage] = {}
            for key in resolver.select_annotated_fields(task.image_fields):
                url = task.image_fields[key]
                image = _TaskImage(parse_image_name(url), file=file, task=task, url=url)
                image.declared_split, image.split_tags = split_fields
                image_by_url.setdefault(url, image).regions += regions_by_field[key]
        images += image_by_url.values()
    return images


def _convert_regions(image: _TaskImage) -> ImageAnnotation:
    """Convert regions to pixel boxes. Percentages refer to the upright image, regardless of ``original_width``."""
    annotation = ImageAnnotation(image.image, file=image.file, path=image.path, is_path_guessed=image.is_path_guessed)
    header = try_read_header(image.path) if image.regions else None
    width, height = header.upright_size if header else (1, 1)
    for region in image.regions:
        # Validation reports any other size as a mismatch. A region that was saved before its image loaded has 1x1.
        is_stored_size = header and region.original_size == (header.width, header.height)
        if min(region.original_size) > 1 and not is_stored_size:
            annotation.size = region.original_size
        with wrap_parse_errors(image.task.location):
            box = compute_normalized_box(region, width / height)
            if box is None:
                annotation.skip_shape(region.type)
            elif not region.class_names:
                annotation.skip_reasons.append('a region has no class')
            else:
                for name in region.class_names:
                    annotation.add_box(name, (box[0] * width, box[1] * height, box[2] * width, box[3] * height))
    return annotation


def _build_table(required_status: TaskStatus, unlabelled: str | None, images: list[_TaskImage]) -> AnnotationTable:
    """Build a split's table. Of several tasks for one image, the latest of those with the highest status is used."""
    sorted_images = sorted(images, key=lambda image: (image.task.status, image.task.update_time))
    best_by_path = {image.path: image for image in sorted_images}
    # Two uploads with one name may be different images. Both are passed on, so that they are reported as duplicates.
    conflicting_images = [
        image
        for image in sorted_images
        if image.task.status == TaskStatus.ANNOTATED and image.url != best_by_path[image.path].url
    ]
    finished_images = [image for image in best_by_path.values() if image.task.status == required_status]
    unfinished_images = [image for image in best_by_path.values() if image.task.status != required_status]
    source = sorted_images[-1].file
    warnings = []
    if required_status == TaskStatus.PREDICTED and finished_images:
        warnings.append(f'No task in {source} is annotated, so the predictions are used as annotations.')
    if names := [image.image for image in finished_images if image.task.annotation_count > 1]:
        warnings.append(
            f'{len(names)} tasks have several annotations, of which the ground truth or else the latest is used: '
            f'{format_items(names)}.'
        )
    if names := [image.image for image in unfinished_images]:
        outcome = 'background' if unlabelled == 'background' else 'left out'
        warnings.append(f'{len(names)} tasks are not annotated, and are {outcome}: {format_items(names)}.')
    annotations = list(map(_convert_regions, finished_images + conflicting_images))
    if unlabelled == 'background':
        annotations += [ImageAnnotation(image.image, file=image.file, path=image.path) for image in unfinished_images]
    table = build_annotation_table(annotations, source, warnings=warnings)
    table.files = list({image.file for image in images})
    return drop_boxless_images(table, list_paths_with_skipped_shapes(annotations), unlabelled)
