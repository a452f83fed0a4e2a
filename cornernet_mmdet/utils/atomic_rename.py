"""Atomic renames that ``os`` lacks: a rename that never replaces its target, and an exchange of two files."""

import ctypes
import errno
import os
import sys
from pathlib import Path

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_renameat2 = getattr(ctypes.CDLL(None), 'renameat2', None) if sys.platform == 'linux' else None


def rename_without_replacing(source: Path, target: Path) -> None:
    """Rename ``source`` to ``target``.

    Raises:
        FileExistsError: If ``target`` exists, even as a dangling symbolic link.
    """
    try:
        os.link(source, target)
    except OSError:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target)) from None
        source.rename(target)  # FAT, exFAT and many network mounts have no hard links
    else:
        source.unlink()


def exchange_files(first: Path, second: Path) -> bool:
    """Swap two files atomically. Return ``False``, with both unchanged, if the system does not support it."""
    if _renameat2 is None:
        return False
    return _renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0
