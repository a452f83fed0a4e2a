"""Replace or delete an output file only if this package wrote it.

A file is proven to be an output either by a marker in its content (:func:`claim_file`) or by an entry in its
directory's ``OutputManifest``. Both yield the SHA-256 of the content that may be replaced. :func:`publish_file`
compares it again during the rename, so a file that another program saves in the meantime is preserved.
"""

import functools
import os
import stat
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from .atomic_rename import exchange_files, rename_without_replacing
from .errors import InputError
from .fileio import Publisher, compute_file_digest, make_temporary_path
from .signals import defer_signals

#: Returns whether the existing file at a path contains the marker that the calling command writes.
type MarkerCheck = Callable[[Path], bool]


class FileConflictError(InputError):
    """A path holds a file that this package did not write, or that was modified afterwards."""

    def __init__(self, path: Path, message: str | None = None) -> None:
        super().__init__(message or f'{path} was saved by another program during this run, and is kept.')
        self.path = path


def claim_file(path: Path, has_marker: MarkerCheck) -> Publisher:
    """Check that ``path`` does not exist, or is a regular file with the caller's marker.

    Returns:
        The ``publish`` argument of ``atomic_write``. It raises ``FileConflictError`` if another program has saved a
        file at ``path`` since this check.

    Raises:
        FileConflictError: If ``path`` is any other file, a symbolic link or a directory.
    """
    if not os.path.lexists(path):
        return publish_file
    if path.is_file() and not path.is_symlink():
        digest = compute_file_digest(path)  # before the marker check, so that a save between the two is detected
        if has_marker(path):
            return functools.partial(publish_file, replaceable_digests=[digest])
    raise _make_foreign_file_error(path)


def claim_out_file(out: Path, source: Path, has_marker: MarkerCheck) -> Publisher:
    """Call :func:`claim_file` for the file that the user named with ``--out``.

    ``out`` may also be an empty file, or a symbolic link to a replaceable file, such as ``latest.onnx``. The link is
    then replaced, and its target is preserved.

    Raises:
        InputError: If ``out`` is the command's input file ``source``, or may not be replaced.
    """
    if source.exists() and out.exists() and out.samefile(source):
        raise InputError(f'--out must not be the input {source}.')
    if os.path.lexists(out) and not out.is_file():
        raise InputError(f'--out must name a plain file, which {out} is not.')

    def is_replaceable(path: Path) -> bool:
        return path.stat().st_size == 0 or has_marker(path)

    if not out.is_symlink():
        return claim_file(out, is_replaceable)
    if not is_replaceable(out):
        raise _make_foreign_file_error(out)
    return functools.partial(_replace_link, out.readlink())


def _make_foreign_file_error(path: Path) -> FileConflictError:
    message = f'{path} was not written by this command, and is kept. Move it, or choose another --out.'
    return FileConflictError(path, message)


def _replace_link(expected_target: Path, temporary_path: Path, path: Path) -> None:
    if path.is_symlink() and path.readlink() == expected_target:
        path.unlink()
    publish_file(temporary_path, path)


def has_digest(path: Path, digests: Collection[str]) -> bool:
    """Return whether ``path`` is a regular file whose SHA-256 is in ``digests``. A symbolic link never matches."""
    try:
        return bool(digests) and stat.S_ISREG(path.lstat().st_mode) and compute_file_digest(path) in digests
    except OSError:
        return False


def publish_file(temporary_path: Path, path: Path, replaceable_digests: Collection[str] = ()) -> None:
    """Move ``temporary_path`` to ``path``, replacing only a file whose SHA-256 is in ``replaceable_digests``.

    Raises:
        FileConflictError: If ``path`` holds any other file. Neither file is moved.
    """
    if not has_digest(path, replaceable_digests):
        try:
            rename_without_replacing(temporary_path, path)
        except FileExistsError:
            raise FileConflictError(path) from None
        return
    with defer_signals():
        if not exchange_files(temporary_path, path):
            temporary_path.replace(path)
        elif has_digest(temporary_path, replaceable_digests):
            temporary_path.unlink()
        else:  # the file was saved between the check and the exchange
            exchange_files(temporary_path, path)
            raise FileConflictError(path)


def remove_unmodified_file(path: Path, digests: Collection[str]) -> None:
    """Delete ``path`` only if its SHA-256 is in ``digests``."""
    if not has_digest(path, digests):
        return
    temporary_path = make_temporary_path(path.parent)
    with defer_signals(), suppress(FileNotFoundError):
        path.rename(temporary_path)
        if has_digest(temporary_path, digests):
            temporary_path.unlink()
        else:  # the file was saved between the check and the rename
            publish_file(temporary_path, path)
