"""Write ``predictions.json`` and ``frames.json`` incrementally."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from ...utils.fileio import atomic_write, wrap_write_errors
from .output_directory import OutputDirectory
from .schedule import RewriteSchedule

_MAX_REWRITE_OVERHEAD = 0.01


def get_incomplete_path(path: Path) -> Path:
    """Return the path at which a run saves its progress while ``path`` holds the records of an earlier run."""
    return path.with_stem(f'{path.stem}.incomplete')


class RecordWriter:
    """Writes a JSON list of records in bounded memory, with snapshots that survive SIGKILL or a full disk.

    Snapshots are written to ``path``, unless an earlier run's file is there. That file is replaced only when the
    context exits without an exception.
    """

    def __init__(self, path: Path, outputs: OutputDirectory) -> None:
        self._path = path
        self._record_count = 0
        self._outputs = outputs
        self._snapshot_path = get_incomplete_path(path) if path.exists() else path
        self._schedule = RewriteSchedule(_MAX_REWRITE_OVERHEAD)
        self._spool = tempfile.TemporaryFile(dir=path.parent, prefix='.')  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._write_list(self._path)
                self._outputs.remove_file(get_incomplete_path(self._path))
        finally:
            with suppress(OSError):  # on a full disk, closing retries the write that has failed already
                self._spool.close()

    def add_records(self, records: Iterable[dict[str, Any]]) -> None:
        """Append the records of one image."""
        with wrap_write_errors(self._path):
            for record in records:
                separator = b',\n' if self._record_count else b'\n'
                self._spool.write(separator + json.dumps(record).encode())
                self._record_count += 1
        if self._schedule.is_due:
            with self._schedule.measure_rewrite():
                self._write_list(self._snapshot_path)

    def _write_list(self, path: Path) -> None:
        with atomic_write(path, self._outputs.publish_file) as temporary_path, temporary_path.open('wb') as file:
            file.write(b'[')
            self._spool.seek(0)
            shutil.copyfileobj(self._spool, file)
            file.write(b'\n]\n')
