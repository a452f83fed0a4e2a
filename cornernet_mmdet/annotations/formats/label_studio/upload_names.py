"""Matching of the names of Label Studio uploads, such as ``0f3a9c1e-a_1.jpg``, to the original ``a 1.jpg``."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from ....image_io.decoding import IMAGE_SUFFIXES
from ....utils.paths import normalize_filename
from ..image_finder import list_readable_files

_UPLOAD_PREFIX = re.compile(r'^[0-9a-f]{8}(-|__)')


def normalize_upload_name(name: str) -> str:
    """Normalize ``name`` so that it is equal before and after Label Studio has sanitized it."""
    return re.sub(r'[^-\w.]', '', normalize_filename(unquote(name)).replace(' ', '_'))


def strip_upload_prefix(stored_name: str) -> str | None:
    """Return the normalized name without Label Studio's random prefix, or ``None`` if it has no such prefix."""
    if not _UPLOAD_PREFIX.match(stored_name):
        return None
    return normalize_upload_name(_UPLOAD_PREFIX.sub('', stored_name))


def restore_upload_names(names: Sequence[str], root: Path) -> list[str]:
    """Replace each upload's name with the name of the original file below ``root``, which lacks the prefix."""
    stored_names = [PurePosixPath(name.replace('\\', '/')).name for name in names]
    if not any(map(_UPLOAD_PREFIX.match, stored_names)):
        return list(names)
    local_names = defaultdict(set)
    for image in list_readable_files(root, IMAGE_SUFFIXES):
        local_names[normalize_upload_name(image.name)].add(image.name)
    restored_names = []
    for name, stored_name in zip(names, stored_names, strict=True):
        matches: set[str] = set()
        if unprefixed_name := strip_upload_prefix(stored_name):
            matches = local_names[normalize_upload_name(stored_name)] or local_names[unprefixed_name]
        # An unchanged name keeps its directories: the date in `val/20260501-a.jpg` only resembles a prefix.
        restored_names.append(next(iter(matches)) if len(matches) == 1 and stored_name not in matches else name)
    return restored_names
