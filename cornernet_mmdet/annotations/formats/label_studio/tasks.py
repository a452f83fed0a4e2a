"""Parsing of the task records in Label Studio's JSON and JSON-MIN exports."""

import enum
import json
from pathlib import Path
from typing import Any, NamedTuple

from ...text_files import read_bytes_with_limit
from ..parsing import MAX_FILE_BYTES, wrap_parse_errors
from .image_fields import find_image_fields
from .regions import Region, group_regions, is_spatial


class TaskStatus(enum.IntEnum):
    """In increasing order of precedence among the tasks of one image."""

    UNANNOTATED = 0
    PREDICTED = 1
    CANCELLED = 2
    ANNOTATED = 3


class Task(NamedTuple):
    """A task with one selected annotation or prediction."""

    location: str  # the file and task number, for error messages
    image_fields: dict[str, str]  # image URL by key in the task's data
    regions: list[Region]
    metadata: list[tuple[str, object]]  # the fields that may mark a split
    status: TaskStatus
    update_time: str  # ISO 8601
    annotation_count: int  # submitted annotations


def read_tasks(file: Path) -> list[Task]:
    with wrap_parse_errors(file):
        records = json.loads(read_bytes_with_limit(file, MAX_FILE_BYTES))
    tasks = []
    for task_number, record in enumerate(records, 1):
        location = f'{file}, task {task_number}'
        with wrap_parse_errors(location):
            is_json_min = not isinstance(record.get('data'), dict)
            tasks.append(_parse_task(_expand_json_min(record) if is_json_min else record, location))
    return tasks


def _expand_json_min(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a JSON-MIN record to a full task. It holds the task's data and a list of values for each control tag."""
    data = {}
    results = []
    for key, values in record.items():
        if isinstance(values, list) and any(map(is_spatial, values)):
            results += [value | dict(from_name=key, value=value) for value in filter(is_spatial, values)]
        else:
            data[key] = values
    annotations = []
    if results or record.get('annotation_id'):
        annotations.append(dict(result=results, updated_at=record.get('updated_at')))
    return dict(data=data, annotations=annotations)


def _parse_task(record: dict[str, Any], location: str) -> Task:
    """Parse a task with its ground-truth or else latest annotation. Without annotations, a prediction is used."""
    image_fields = find_image_fields(record['data'])
    if not image_fields:
        raise ValueError('"data" contains no image path or URL')
    annotations = record.get('annotations') or record.get('completions') or []
    submissions = [entry for entry in annotations if not (entry.get('was_cancelled') or entry.get('skipped'))]
    # An export has only the ids of its predictions.
    predictions = [entry for entry in record.get('predictions') or [] if isinstance(entry, dict)]
    if submissions:
        status, candidates = TaskStatus.ANNOTATED, submissions
    elif annotations:
        status, candidates = TaskStatus.CANCELLED, [{}]
    elif predictions:
        status, candidates = TaskStatus.PREDICTED, predictions
    else:
        status, candidates = TaskStatus.UNANNOTATED, [{}]
    # With `reversed`, the last of equal candidates is selected.
    annotation = max(reversed(candidates), key=lambda entry: (bool(entry.get('ground_truth')), _get_update_time(entry)))
    results = [result for result in annotation.get('result') or [] if 'value' in result]
    metadata = _collect_metadata(record, results)
    regions = group_regions(results)
    return Task(location, image_fields, regions, metadata, status, _get_update_time(annotation), len(submissions))


def _collect_metadata(record: dict[str, Any], results: list[dict[str, Any]]) -> list[tuple[str, object]]:
    """Return the key-value pairs of the task's data, its metadata and its image-level choices."""
    metadata = list(record['data'].items())
    for nested_fields in (record.get('meta'), record['data'].get('meta'), record['data'].get('meta_info')):
        if isinstance(nested_fields, dict):
            metadata += nested_fields.items()
    for result in results:
        if 'choices' in result['value'] and not is_spatial(result['value']):
            choices = [choice for choice in result['value']['choices'] if isinstance(choice, str)]
            metadata += [(result.get('from_name', ''), choices), *((choice, True) for choice in choices)]
    return metadata


def _get_update_time(annotation: dict[str, Any]) -> str:
    return str(annotation.get('updated_at') or annotation.get('created_at') or '')
