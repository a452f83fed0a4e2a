"""The list of the files that ``cornernet predict`` wrote in a directory, so that it replaces only those."""

import contextlib
import json
import os
from collections import defaultdict
from pathlib import Path

from .fileio import atomic_write, compute_file_digest
from .ownership import FileConflictError, has_digest, publish_file, remove_unmodified_file

#: The manifest's name in the output directory. Each line is a JSON list of a relative path and a SHA-256.
MANIFEST_FILE = '.cornernet-outputs'
_RETAINED_DIGEST_COUNT = 2


class OutputManifest:
    """The digests of the outputs in ``directory``.

    A file may be replaced or deleted only if its current SHA-256 is in the manifest.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._file = directory / MANIFEST_FILE
        self._digests: defaultdict[str, list[str]] = defaultdict(list)  # by relative path, oldest first
        if not self._file.is_file():
            return
        for line in self._file.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # a killed process can leave a truncated line
                relative_path, digest = json.loads(line)
                self._digests[relative_path].append(digest)

    def is_unmodified_output(self, path: Path) -> bool:
        return has_digest(path, self._get_digests(path))

    def can_write(self, path: Path) -> bool:
        """Return whether ``path`` does not exist or is an unmodified output."""
        return not os.path.lexists(path) or self.is_unmodified_output(path)

    def publish_file(self, temporary_path: Path, path: Path) -> None:
        """Move ``temporary_path`` to ``path``, and add it to the manifest.

        Raises:
            FileConflictError: If ``path`` exists and is not an unmodified output.
        """
        if not self.can_write(path):
            raise FileConflictError(path)
        replaceable_digests = set(self._get_digests(path))
        relative_path = self._get_relative_path(path)
        digest = compute_file_digest(temporary_path)
        # The entry is written first, so that a killed process leaves no output without an entry.
        self._digests[relative_path].append(digest)
        with self._file.open('a') as file:
            file.write('\n' + json.dumps([relative_path, digest]))
        publish_file(temporary_path, path, replaceable_digests)

    def remove_file(self, path: Path) -> None:
        """Delete ``path`` if it is an unmodified output."""
        remove_unmodified_file(path, self._get_digests(path))

    def prune_entries(self) -> None:
        """Rewrite the manifest with only the files that exist, and only the two latest distinct digests of each."""
        lines = []
        for relative_path, digests in self._digests.items():
            if (self.directory / relative_path).exists():
                latest_digests = list(dict.fromkeys(reversed(digests)))[:_RETAINED_DIGEST_COUNT]
                lines += [json.dumps([relative_path, digest]) for digest in reversed(latest_digests)]
        if lines:
            with atomic_write(self._file) as temporary_path:
                temporary_path.write_text('\n'.join(lines))

    def _get_relative_path(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.directory)).as_posix()

    def _get_digests(self, path: Path) -> list[str]:
        return self._digests.get(self._get_relative_path(path), [])
