"""Choose the output paths of the annotated copies that ``cornernet predict`` writes."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...utils.errors import InputError
from ...utils.output_manifest import OutputManifest
from ...utils.paths import get_path_key
from ..input_files import InputFile
from ..sources import is_video

PREDICTIONS_FILE = 'predictions.json'
FRAMES_FILE = 'frames.json'
# The annotated copy of an image in any other format is a JPEG file.
_WRITABLE_SUFFIXES = ('.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp')


@dataclass(frozen=True)
class AnnotationJob:
    """An input file and the paths of its outputs."""

    input_file: InputFile
    record_name: str  # the ``file_name`` in predictions.json
    output_path: Path  # of the annotated copy

    @property
    def input_path(self) -> Path:
        return self.input_file.path

    @property
    def explanation_path(self) -> Path:
        """The path of the heatmap panels that ``--explain`` writes."""
        return self.output_path.with_stem(f'{self.output_path.stem}.explain')


def check_record_files(manifest: OutputManifest, files: Sequence[InputFile]) -> None:
    """Raise ``InputError`` unless the run may write its JSON files in the manifest's directory."""
    directory = manifest.directory
    if os.path.lexists(directory) and not directory.is_dir():
        raise InputError(f'--out must be a directory, but {directory} is not.')
    record_paths = [directory / PREDICTIONS_FILE]
    if any(is_video(file.path) for file in files):
        record_paths.append(directory / FRAMES_FILE)
    for path in record_paths:
        if not manifest.can_write(path):
            raise InputError(
                f'{path} is not an unmodified output of this command, and is kept. Move it, or choose another --out.'
            )


def choose_stream_directory(directory: Path, file: InputFile) -> Path:
    """Return where to write a stream's outputs. A stream cannot be read again, so they never replace earlier ones."""
    candidates = itertools.chain([directory], (directory / f'{file.path.stem}_{index}' for index in itertools.count(2)))
    record_names = PREDICTIONS_FILE, FRAMES_FILE
    return next(path for path in candidates if not any((path / name).exists() for name in record_names))


def plan_jobs(files: Sequence[InputFile], manifest: OutputManifest, explain: bool) -> list[AnnotationJob]:
    """Return a job for each file.

    The outputs mirror the structure of the input directories, and replace only the outputs of an earlier run. If a
    path is not available, ``_2``, ``_3``, ... is appended to its stem.
    """
    reserved_keys = {get_path_key(file.path) for file in files}

    def is_available(job: AnnotationJob) -> bool:
        # The explanation's path is reserved even without --explain, because an outdated file there is deleted.
        if get_path_key(job.output_path) in reserved_keys or get_path_key(job.explanation_path) in reserved_keys:
            return False
        return manifest.can_write(job.output_path) and (not explain or manifest.can_write(job.explanation_path))

    jobs = []
    seen_relative_paths = set()
    # Each counter resumes where it stopped, which keeps the time linear if many inputs have the same name.
    counters: defaultdict[Path, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    for file in files:
        record_name = _choose_record_name(file, is_duplicate=file.relative_path in seen_relative_paths)
        seen_relative_paths.add(file.relative_path)
        default_path = manifest.directory / file.relative_path.with_suffix(_choose_output_suffix(file.relative_path))
        for index in counters[default_path]:
            output_path = default_path if index == 1 else default_path.with_stem(f'{default_path.stem}_{index}')
            job = AnnotationJob(file, record_name, output_path)
            if is_available(job):
                break
        jobs.append(job)
        reserved_keys.update((get_path_key(job.output_path), get_path_key(job.explanation_path)))
    return jobs


def _choose_record_name(file: InputFile, is_duplicate: bool) -> str:
    """Return the relative path, or a longer path if an earlier input has the same relative path."""
    if file.stream:
        return file.stream.name
    if not is_duplicate:
        return file.relative_path.as_posix()
    if file.path == file.relative_path:
        return str(file.path.absolute())
    return str(file.path)


def _choose_output_suffix(input_path: Path) -> str:
    if is_video(input_path):
        return '.mp4'
    if input_path.suffix.lower() in _WRITABLE_SUFFIXES:
        return input_path.suffix
    return '.jpg'
