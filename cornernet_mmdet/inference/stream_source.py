"""Recognize video URLs and camera indices, and name them without their credentials."""

import numbers
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from ..utils.errors import InputError

#: The default number of seconds without a frame after which a stream fails.
DEFAULT_TIMEOUT = 15.0
_SCHEMES = ('http', 'https', 'rtsp', 'rtsps', 'rtmp')
# pathlib reduces the two slashes of a URL to one.
_URL_PATTERN = re.compile(rf'\s*(?:([a-z][a-z\d+.-]+)://|({"|".join(_SCHEMES)}):/)(.*?)\s*', re.IGNORECASE | re.DOTALL)
# A URL without its scheme, which would be printed as a missing file. One letter before the colon is a Windows drive.
_BARE_CREDENTIALS_PATTERN = re.compile(r'[\w.-]{2,}:[^/].*@[\w.-]+(:\d+)?(/|$)')
# Some cameras take their credentials as assignments within the path.
_PATH_SECRET_PATTERN = re.compile(r'((?:pass|pwd|token|key|auth|secret)\w*=)[^/&;]*', re.IGNORECASE)


@dataclass(frozen=True)
class StreamSource:
    """A video URL or a camera."""

    address: str | int = field(repr=False)  # the URL, which may contain a password, or the camera's index
    name: str  # for messages and output files
    timeout: float = DEFAULT_TIMEOUT  # in seconds

    @property
    def stem(self) -> str:
        """The stem of the names of output files."""
        last_part = self.name.rstrip('/').rpartition('/')[2]
        if self.name.rstrip('/').count('/') > 2:
            last_part = os.path.splitext(last_part)[0]
        return re.sub(r'[^\w-]+', '_', last_part)[:100].strip('_') or 'stream'


def is_url(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and bool(_URL_PATTERN.fullmatch(os.fsdecode(source)))


def _quote_credentials(scheme: str, location: str) -> str:
    """Return the URL, with the delimiters in its password escaped if they would end the host part."""
    credentials, separator, address = location.rpartition('@')
    user, _, password = credentials.partition(':')
    starts_with_port = re.match(r'\d+/', password) and scheme.startswith('http')
    if not separator or not password or re.search(r'[/?#]', user) or starts_with_port:
        return f'{scheme}://{location}'
    return f'{scheme}://{user}:{quote(password, safe="%")}@{address}'


def parse_stream_source(source: Any, timeout: float = DEFAULT_TIMEOUT) -> StreamSource | None:
    """Return the stream that a URL or an integer stands for, or ``None`` for any other ``source``."""
    if not isinstance(timeout, numbers.Real) or not 0 < timeout < float('inf'):
        raise InputError(f'timeout must be a positive number of seconds, got {timeout!r}.')
    if isinstance(source, numbers.Integral) and not isinstance(source, bool):
        if int(source) < 0:
            raise InputError(f'A camera index must be at least 0, got {source}.')
        return StreamSource(int(source), f'camera {source}', timeout)
    if isinstance(source, str) and _BARE_CREDENTIALS_PATTERN.match(source) and not os.path.exists(source):
        raise InputError('The source looks like a URL with a password. Start it with rtsp:// or http://.')
    if not is_url(source):
        return None
    match = _URL_PATTERN.fullmatch(os.fsdecode(source))
    assert match is not None
    scheme = (match[1] or match[2]).lower()
    # Everything before the last @ may be a password, and a query often holds a token.
    public_part = re.split(r'[?#]', match[3].rpartition('@')[2])[0]
    if re.search(r'[?].*=.*@', match[3]):  # the last @ is within the query
        public_part = re.split(r'[?#]', match[3])[0].rpartition('@')[2].partition(':')[0]
    name = f'{scheme}://' + _PATH_SECRET_PATTERN.sub(r'\1***', public_part)
    if scheme not in _SCHEMES:
        raise InputError(f'{name}: the scheme of a URL must be one of {", ".join(_SCHEMES)}.')
    return StreamSource(_quote_credentials(scheme, match[3]), name, timeout)
