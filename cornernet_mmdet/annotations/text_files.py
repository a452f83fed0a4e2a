"""Reading annotation files with a size limit and an encoding check."""

import codecs
from pathlib import Path

from ..utils.errors import InputError

MAX_TEXT_BYTES = 2**24


def read_bytes_with_limit(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Return the content of ``path``. Raise ``InputError`` without reading it if it exceeds ``max_bytes``."""
    size = path.stat().st_size
    if size > max_bytes:
        raise InputError(f'{path} has {size} bytes, which exceeds the limit of {max_bytes // 2**20} MiB.')
    return path.read_bytes()


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the text of a UTF-8 file without its byte order mark. Raise ``InputError`` for other encodings."""
    content = read_bytes_with_limit(path, max_bytes)
    if b'\0' in content or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f'{path} is in UTF-16, or is not text. Save it as UTF-8.')
    try:
        return content.decode('utf-8-sig')
    except UnicodeDecodeError:
        raise InputError(f'{path} is not in the UTF-8 encoding. Save it as UTF-8.') from None


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 file, stripped of surrounding whitespace."""
    return [line.strip() for line in read_text(path).splitlines()]
