"""Publish the annotated copies and records of one run, without replacing a file that the user has saved."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from ...utils.logging import logger
from ...utils.output_manifest import OutputManifest
from ...utils.ownership import FileConflictError
from ...utils.paths import get_path_key


class OutputDirectory:
    """Publishes outputs, and redirects one to ``NAME_2`` if another program has saved a file at its path.

    Args:
        manifest: The manifest of the directory.
        reserved_paths: The inputs and the planned outputs of the run. No output is redirected to one of them.
    """

    def __init__(self, manifest: OutputManifest, reserved_paths: Iterable[Path]) -> None:
        self._manifest = manifest
        self._reserved_keys = set(map(get_path_key, reserved_paths))
        self._redirects: dict[Path, Path] = {}

    def get_actual_path(self, path: Path) -> Path:
        """Return the path to which ``path`` was redirected, or ``path`` itself."""
        return self._redirects.get(path, path)

    def publish_file(self, temporary_path: Path, path: Path) -> None:
        """Move ``temporary_path`` to ``path``, or after a conflict to the first available numbered path."""
        numbered_paths = (path.with_stem(f'{path.stem}_{index}') for index in itertools.count(2))
        actual_path = self.get_actual_path(path)
        while True:
            try:
                self._manifest.publish_file(temporary_path, actual_path)
                return
            except FileConflictError as error:
                actual_path = self._redirects[path] = next(filter(self._is_available, numbered_paths))
                self._reserved_keys.add(get_path_key(actual_path))
                logger.warning(f'{error} The output is written to {actual_path} instead.')

    def remove_file(self, path: Path) -> None:
        """Delete the output for ``path``, unless it was modified."""
        self._manifest.remove_file(self.get_actual_path(path))

    def _is_available(self, path: Path) -> bool:
        return get_path_key(path) not in self._reserved_keys and self._manifest.can_write(path)
