"""Discovery of annotation files, and detection of their format from the first bytes."""

import re
from pathlib import Path
from xml.etree import ElementTree

from ...utils.paths import list_subdirectories, resolve_case_insensitive
from .splits.names import parse_split_name

_JSON_PREFIX_BYTES = 2**20
_ANNOTATION_FILE_ENDINGS = ('.json', '.xml', '.csv', '.tsv', '.names', 'classes.txt')


def find_nearby_files(path: Path, suffix: str) -> list[Path]:
    """Return the files with ``suffix`` in ``path``, ``path/*`` and ``path/*/annotations``, or ``path`` if it is one.

    If those directories have no annotation file of any format, Roboflow exports in subdirectories are searched too.
    """
    if path.is_file():
        return [path] if path.suffix.lower() == suffix else []
    subdirectories = list_subdirectories(path)
    annotation_directories = [resolve_case_insensitive(directory / 'annotations') for directory in subdirectories]
    directories = [path, *subdirectories, *annotation_directories]
    files = [file for directory in directories for file in sorted(directory.glob('[!.]*'))]
    if not any(file.name.lower().endswith(_ANNOTATION_FILE_ENDINGS) for file in files):
        nested_files = (file for directory in subdirectories for file in sorted(directory.glob('[!.]*/_annotations.*')))
        files += [file for file in nested_files if is_nested_export_file(file, path)]
    return [file for file in files if file.suffix.lower() == suffix and file.is_file()]


def is_nested_export_file(file: Path, root: Path) -> bool:
    """Return whether ``file`` is ``root/EXPORT/SPLIT/_annotations.*``, as in an extracted Roboflow archive."""
    is_nested = len(file.relative_to(root).parts) == 3
    return is_nested and file.name.startswith('_annotations.') and bool(parse_split_name(file.parent.name))


def get_dataset_root(path: Path) -> Path:
    """Return the dataset directory for ``path``, which is that directory or an annotation file."""
    if not path.is_file():
        return path
    return path.parent.parent if path.parent.name.lower() == 'annotations' else path.parent


def read_json_prefix(file: Path) -> bytes:
    """Return the start of ``file`` without a byte order mark or leading whitespace.

    Zero bytes are removed, so that ASCII patterns also match a UTF-16 file.
    """
    with file.open('rb') as stream:
        return stream.read(_JSON_PREFIX_BYTES).replace(b'\0', b'').lstrip(b'\xef\xbb\xbf\xff\xfe \t\r\n')


def is_labelme(file: Path) -> bool:
    prefix = read_json_prefix(file)
    return prefix.startswith(b'{') and bool(re.search(rb'"(shapes"\s*:\s*\[|imagePath"|imageData")', prefix))


def is_label_studio(file: Path) -> bool:
    prefix = read_json_prefix(file)
    task_pattern = rb'"(from_name|original_width|file_upload)"|"data"\s*:\s*{'
    return prefix.startswith(b'[') and bool(re.search(task_pattern, prefix))


def read_xml_root_tag(file: Path) -> str | None:
    """Return the tag of the root element, or ``None`` if the file is unreadable or malformed."""
    try:
        with file.open('rb') as stream:
            return next(ElementTree.iterparse(stream, ['start']))[1].tag
    except (ElementTree.ParseError, OSError, ValueError, LookupError):
        return None
