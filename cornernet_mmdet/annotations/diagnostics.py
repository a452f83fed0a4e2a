"""Building the error message for a path in which no annotation format is recognized."""

import os
import re
from collections import defaultdict
from pathlib import Path

from ..image_io.decoding import IMAGE_SUFFIXES
from ..utils.errors import format_count, format_items
from ..utils.paths import list_files_recursive
from .formats.csv import EXAMPLE_HEADER
from .formats.csv.table import Header, parse_top_rows
from .formats.format_detection import (
    find_nearby_files,
    get_dataset_root,
    is_label_studio,
    read_json_prefix,
    read_xml_root_tag,
)
from .formats.splits.names import find_split_in_path
from .unused_files import ANNOTATION_SUFFIXES, is_documentation_file

# Maps 'images', and the lower-case suffix of each other file type, to a list of files that may be empty.
type _FilesByType = defaultdict[str, list[Path]]

_ARCHIVE_SUFFIXES = ('.zip', '.tar', '.gz', '.tgz', '.7z', '.rar')
_SPREADSHEET_SUFFIXES = ('.xlsx', '.xls', '.ods')
_DATASET_SUBDIRECTORIES = ('images', 'jpegimages', 'labels')
_LABEL_STUDIO_COLUMNS = ('annotation_id', 'annotator', 'lead_time')
_MAX_SAMPLED_FILES = 50
_PREFIX_LENGTH = 4096
_MAX_QUOTED_CHARACTERS = 80
_YOLO_ROW = re.compile(r'\d+(\.0)?(\s+-?[\d.]+(e-?\d+)?){4,}\s*$')
_CSV_DESCRIPTION = f'a CSV file with the header "{EXAMPLE_HEADER}" and rows like "a.jpg,10,20,110,220,cat"'


def _read_prefix(file: Path) -> str:
    with file.open(encoding='utf-8-sig', errors='replace') as stream:
        return stream.read(_PREFIX_LENGTH)


def _try_read_prefix(file: Path) -> str:
    """Return the start of ``file`` without the null bytes of UTF-16, or an empty string if it is unreadable."""
    try:
        return _read_prefix(file).replace('\0', '').strip()
    except OSError:
        return ''


def _read_first_line(file: Path) -> str:
    return _try_read_prefix(file).partition('\n')[0]


def _quote_prefix(file: Path) -> str:
    """Return a clause that quotes the start of ``file``, or says why it is unreadable."""
    try:
        prefix = ' '.join(_read_prefix(file).split())
    except OSError as error:
        return f'{file.name} cannot be read ({error.strerror})'
    return f'{file.name} begins {prefix[:_MAX_QUOTED_CHARACTERS]!r}'


def _find_box_header(file: Path) -> Header | None:
    """Return the first row of a CSV file that names box columns."""
    return next((header for header in parse_top_rows(_try_read_prefix(file)) if header.box_form), None)


def _has_known_format(file: Path) -> bool:
    """Return whether ``file`` looks like CVAT XML, COCO or Label Studio JSON, or a CSV table of boxes."""
    if not os.access(file, os.R_OK) or not file.is_file():
        return False
    if file.suffix.lower() == '.xml':
        return read_xml_root_tag(file) == 'annotations'
    if file.suffix.lower() == '.json':
        return is_label_studio(file) or bool(re.search(rb'"(images|annotations)"\s*:\s*\[', read_json_prefix(file)))
    header = _find_box_header(file)
    return header is not None and 'image' in header.columns


def _is_annotation_entry(entry: Path) -> bool:
    if entry.name.lower() == 'annotations':
        return True
    return entry.suffix.lower() in ANNOTATION_SUFFIXES and not is_documentation_file(entry)


def _suggest_parent_directory(path: Path) -> str | None:
    """Return a hint if ``path`` is a subdirectory of a dataset, such as ``images``."""
    has_subdirectory_name = path.is_dir() and path.name.lower() in _DATASET_SUBDIRECTORIES
    if has_subdirectory_name and any(map(_is_annotation_entry, path.parent.iterdir())):
        return f'Give its parent directory, {path.parent}, as the dataset.'
    return None


def _suggest_nested_dataset(path: Path, files: _FilesByType) -> str | None:
    """Return a hint if an annotation file lies below the directories that the formats search."""
    for suffix in ('.json', '.xml', '.csv', '.tsv'):
        searched_files = set(find_nearby_files(path, suffix))
        nested_files = [file for file in files[suffix] if file not in searched_files]
        if file := next(filter(_has_known_format, nested_files[:_MAX_SAMPLED_FILES]), None):
            directory = get_dataset_root(file)
            if find_split_in_path(directory.name):
                directory = directory.parent
            return f'{file} is nested too deeply. Give {directory} as the dataset; several datasets may be given.'
    return None


def _suggest_yolo_fix(files: _FilesByType) -> str | None:
    """Return a hint if there are YOLO label files, which must lack their images or their class names."""
    text_files = files['.txt']
    label_files = [file for file in text_files[:_MAX_SAMPLED_FILES] if _YOLO_ROW.match(_read_first_line(file))]
    if not label_files:
        return None
    directory = label_files[0].parent
    if not files['images']:
        return f'These are YOLO labels. Put their images in the same directory, {directory}.'
    if not files['.names'] and not any(file.name.lower() == 'classes.txt' for file in text_files):
        return (
            f'These are YOLO labels without class names. Add {directory / "classes.txt"}, '
            'with the name of class 0 on the first line, that of class 1 on the second, and so on.'
        )
    return f'No YOLO label file has an image of the same name beside it. Move the labels and images into {directory}.'


def _suggest_csv_fix(files: _FilesByType) -> str | None:
    """Return a hint if there are CSV or TSV files, whose headers must be unusable."""
    csv_files = files['.csv'] + files['.tsv']
    if not csv_files:
        return None
    first_line = _read_first_line(csv_files[0])
    if all(column in first_line for column in _LABEL_STUDIO_COLUMNS):
        return f"{csv_files[0].name} is Label Studio's CSV export, which is not supported. Export the project as JSON."
    for file in csv_files[:_MAX_SAMPLED_FILES]:
        header = _find_box_header(file)
        if header and 'image' not in header.columns:
            if unknown_names := [header.names[index] for index in header.unknown_columns]:
                hint = f'Rename the column with the image names, one of {format_items(unknown_names)}, to "file".'
            else:
                hint = 'Add a column "file" with the name of each image.'
            return f'{file.name} has box columns, but no image column. {hint}'
    return f'{_quote_prefix(csv_files[0])}. A header above the boxes must name the columns, as "{EXAMPLE_HEADER}" does.'


def _suggest_conversion(files: _FilesByType) -> str | None:
    """Return a hint for spreadsheets, unknown annotation formats, archives, or images without annotations."""
    if spreadsheets := [file for suffix in _SPREADSHEET_SUFFIXES for file in files[suffix]]:
        return f'Save {spreadsheets[0].name} as {_CSV_DESCRIPTION}.'
    if unknown_files := files['.json'] + files['.xml'] + files['.txt']:
        return (
            f'{_quote_prefix(unknown_files[0])}, which is not COCO, Pascal VOC, YOLO, CVAT, LabelMe or Label Studio. '
            f'Export one of those formats, or write {_CSV_DESCRIPTION}.'
        )
    if archives := [file for suffix in _ARCHIVE_SUFFIXES for file in files[suffix]]:
        return f'Extract {archives[0].name} first.'
    if files['images']:
        return f'Annotate the images in a tool such as LabelMe, CVAT or Label Studio, or add {_CSV_DESCRIPTION}.'
    return None


def _group_files_by_type(path: Path) -> _FilesByType:
    """Group the files below the directory ``path``, or the file ``path`` itself. Unreadable directories are ignored."""
    candidates = [path]
    if path.is_dir():
        suffixes = IMAGE_SUFFIXES + ANNOTATION_SUFFIXES + _ARCHIVE_SUFFIXES + _SPREADSHEET_SUFFIXES
        candidates = list(list_files_recursive(path, suffixes, lambda _message: None))
    files: _FilesByType = defaultdict(list)
    for file in candidates:
        if not is_documentation_file(file):
            file_type = 'images' if file.name.lower().endswith(IMAGE_SUFFIXES) else file.suffix.lower()
            files[file_type].append(file)
    return files


def describe_unrecognized_dataset(path: Path) -> str:
    """Return an error message that says what ``path`` contains, and the smallest change that makes it a dataset."""
    diagnosable_suffixes = ('.json', '.csv', '.tsv', *_ARCHIVE_SUFFIXES, *_SPREADSHEET_SUFFIXES)
    if path.is_file() and not path.name.lower().endswith(diagnosable_suffixes):
        return f'{path} is not a dataset. Give the directory that contains the images and their annotations.'
    files = _group_files_by_type(path)
    sentences = [f'Found no labels that can be read in {path}.']
    if path.is_dir():
        counts = [
            format_count(len(paths), 'image' if file_type == 'images' else f'{file_type} file')
            for file_type, paths in files.items()
        ]
        sentences.append(f'It contains {", ".join(counts) or "no images or annotation files"}.')
    hint = (
        _suggest_parent_directory(path)
        or _suggest_nested_dataset(path, files)
        or _suggest_yolo_fix(files)
        or _suggest_csv_fix(files)
        or _suggest_conversion(files)
    )
    if hint:
        sentences.append(hint)
    return ' '.join(sentences)
