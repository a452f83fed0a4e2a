"""Atomic file writes, file digests, and the lock of an output directory."""

import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import InputError

#: The glob pattern of the files that remain if a process is killed inside :func:`atomic_write`.
TEMPORARY_FILE_PATTERN = '.partial.*'
#: The names of the saved config and of the lock file in a run directory.
RUN_CONFIG_FILE = 'config.py'
RUN_LOCK_FILE = '.lock'
# In seconds. The data loader workers of a killed run hold its lock for up to one more second.
_LOCK_TIMEOUT = 1.5
#: Moves a complete temporary file (the first argument) to its final path (the second).
Publisher = Callable[[Path, Path], object]


def make_temporary_path(directory: Path, suffix: str = '') -> Path:
    """Return a random path in ``directory`` that matches ``TEMPORARY_FILE_PATTERN`` and ends with ``suffix``."""
    return directory / TEMPORARY_FILE_PATTERN.replace('*', secrets.token_hex(6) + suffix)


def is_temporary_path(path: Path) -> bool:
    """Return whether ``path`` has a name from :func:`make_temporary_path`."""
    return bool(re.fullmatch(r'\.partial\.[0-9a-f]{12}(\.\w+)?', path.name))


def sync_file(path: Path) -> None:
    """Flush the file's content to the storage device."""
    with path.open('rb+') as file:
        os.fsync(file.fileno())


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an ``OSError`` with a message that names ``path`` instead of a temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(f'{path} could not be written: {error.strerror or error}') from None


@contextmanager
def atomic_write(path: Path | str, publish: Publisher | None = None) -> Iterator[Path]:
    """Yield a temporary path to write to, then sync that file and move it to ``path``.

    Args:
        path: The final path. Missing parent directories are created.
        publish: The function that moves the file, such as the result of ``ownership.claim_file``. By default, any
            file at ``path`` is replaced.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path.parent, path.suffix)
    try:
        with wrap_write_errors(path):
            yield temporary_path
            sync_file(temporary_path)
            (publish or Path.replace)(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_file_digest(path: Path | str) -> str:
    """Return the SHA-256 of the file's content, in hexadecimal."""
    with open(path, 'rb') as file:
        return hashlib.file_digest(file, 'sha256').hexdigest()


@contextmanager
def lock_output_directory(lock_path: Path, job_name: str) -> Iterator[None]:
    """Hold an exclusive lock on the directory of ``lock_path``.

    The operating system manages the lock, so a killed process leaves no stale lock.

    Args:
        lock_path: The lock file. It is created, with its parent directories.
        job_name: A noun for the error message, such as ``'training'``.

    Raises:
        InputError: If another process holds the lock.
    """
    directory = lock_path.parent
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(timeout=_LOCK_TIMEOUT)
    except Timeout:
        raise InputError(
            f'Another {job_name} is writing to {directory}. Wait for it to finish, or choose another directory.'
        ) from None
    with lock:
        yield
