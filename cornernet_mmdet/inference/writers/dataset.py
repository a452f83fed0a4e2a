"""Write the dataset of ``predict --format`` incrementally.

Two invariants hold at every moment. An image is published only after its annotations, so it is never trained on as
background. A file that another program has saved is neither replaced nor deleted.
"""

import functools
import hashlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...annotations.formats import WRITERS
from ...annotations.formats.image_annotation import ImageAnnotation
from ...annotations.formats.yolo import NON_LABEL_STEMS
from ...image_io.decoding import IMAGE_SUFFIXES
from ...utils.errors import InputError, format_count, format_items
from ...utils.fileio import (
    atomic_write,
    is_temporary_path,
    make_temporary_path,
    sync_file,
    wrap_write_errors,
)
from ...utils.logging import logger
from ...utils.ownership import FileConflictError, publish_file, remove_unmodified_file
from ...utils.paths import normalize_filename
from ..sources import DATASET_MARKER_FILE
from .schedule import RewriteSchedule

# File systems allow names of 255 bytes, which must also hold a frame index and a suffix.
_MAX_STEM_BYTES = 200
# Characters that XML cannot hold, or would not round-trip.
_CONTROL_CHARACTERS = re.compile('[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]')
_MAX_REWRITE_OVERHEAD = 0.1


def check_dataset_directory(directory: Path, lock_file: Path) -> None:
    """Reject a ``directory`` that contains anything except ``lock_file`` and the temporary files of a killed run."""
    if not os.path.lexists(directory):
        return
    if not directory.is_dir() or any(path != lock_file and not is_temporary_path(path) for path in directory.iterdir()):
        raise InputError(f'{directory} already exists and is not empty. With --format, choose a new --out.')


def sanitize_stem(stem: str) -> str:
    """Return a file stem that every format can store, and that no format reserves."""
    stem = _CONTROL_CHARACTERS.sub('_', stem).replace('\\', '_').encode()[:_MAX_STEM_BYTES].decode(errors='ignore')
    stem = stem.strip().lstrip('.') or 'image'
    if stem.lower().partition('.')[0] in NON_LABEL_STEMS or stem.lower().endswith((*IMAGE_SUFFIXES, '.xml')):
        return stem.replace('.', '_') + '_'
    return stem


class _StagedImage(NamedTuple):
    """An image in a temporary file, which is published once its annotations are written."""

    temporary_path: Path
    annotation: ImageAnnotation


class DatasetWriter:
    """Writes a dataset with all images in one directory, because some annotation tools ignore subdirectories.

    A format has up to three kinds of files. Static files, such as ``classes.txt``, are written once. Per-image files
    are written with their image. Index files cover all images, and are rewritten on a :class:`RewriteSchedule`. If the
    annotations are in an index file, an image stays in a temporary file until a rewrite includes it.

    Args:
        directory: An empty output directory.
        label_format: A key of ``WRITERS``.
        classes: The model's class names.
    """

    def __init__(self, directory: Path, label_format: str, classes: Sequence[str]) -> None:
        if invalid_names := [name for name in classes if _CONTROL_CHARACTERS.search(name)]:
            raise InputError(
                f'--format cannot store class names with control characters: {format_items(invalid_names)}.'
            )
        self.directory = directory
        #: The annotations of the images that have been published.
        self.annotations: list[ImageAnnotation] = []
        self._format = WRITERS[label_format]
        self._classes = classes
        self._image_directory = directory / self._format.IMAGE_DIRECTORY
        self._staged_images: list[_StagedImage] = []
        self._indexed_count = 0
        self._digests: dict[str, str] = {}  # of each label file's content as last written, by relative path
        self._used_stems: set[str] = set()
        self._stem_counters: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
        self._schedule = RewriteSchedule(_MAX_REWRITE_OVERHEAD)

        empty_files = self._serialize([])
        sample_files = self._serialize([ImageAnnotation('sample.jpg', (1, 1))])
        self._shared_names = set(empty_files)
        self._static_files = {name: text for name, text in empty_files.items() if sample_files[name] == text}
        self._index_names = self._shared_names - self._static_files.keys()
        self._has_per_image_files = len(sample_files) > len(empty_files)

    def add_image(self, annotation: ImageAnnotation, write_image: Callable[[Path], object]) -> None:
        """Add the image that ``write_image`` writes to a given path. ``annotation.image`` is its preferred name."""
        annotation = replace(annotation, image=self._reserve_name(annotation.image))
        # The temporary file has no image suffix, so that after a kill no tool reads it as an unannotated image.
        temporary_path = make_temporary_path(self.directory)
        try:
            with wrap_write_errors(self._image_directory / annotation.image):
                write_image(temporary_path)
                sync_file(temporary_path)
            if not self.annotations and not self._staged_images:
                self._write_static_files()
            if self._has_per_image_files:
                self._publish_with_label_files(_StagedImage(temporary_path, annotation))
            else:
                self._staged_images.append(_StagedImage(temporary_path, annotation))
        except BaseException:
            temporary_path.unlink(missing_ok=True)
            raise
        if self._schedule.is_due:
            self.flush()

    def flush(self) -> None:
        """Update the index files, and publish the staged images. If that fails, the staged images are discarded."""
        staged_images, self._staged_images = self._staged_images, []
        if not self._index_names or (not staged_images and self._indexed_count == len(self.annotations)):
            return
        try:
            with self._schedule.measure_rewrite():
                self._publish_with_index_files(staged_images)
        finally:
            for image in staged_images:
                image.temporary_path.unlink(missing_ok=True)

    def _serialize(self, annotations: Sequence[ImageAnnotation]) -> dict[str, str]:
        return dict(self._format.serialize_annotations(annotations, self._classes))

    def _reserve_name(self, preferred_name: str) -> str:
        """Return a file name with an unused stem. Stems must be unique, because label files are named after them."""
        stem, suffix = os.path.splitext(preferred_name)
        numbered_stems = (f'{stem}_{index}' for index in self._stem_counters[normalize_filename(stem)])
        stem = next(filter(self._is_stem_available, itertools.chain([stem], numbered_stems)))
        self._used_stems.add(normalize_filename(stem))
        return stem + suffix

    def _is_stem_available(self, stem: str) -> bool:
        prefix = os.path.join(self._image_directory, stem)
        has_user_image = any(os.path.lexists(prefix + suffix) for suffix in IMAGE_SUFFIXES)
        return normalize_filename(stem) not in self._used_stems and not has_user_image

    def _write_label_file(self, name: str, text: str) -> None:
        content = text.encode()
        replaceable_digests = [self._digests[name]] if name in self._digests else []
        publish = functools.partial(publish_file, replaceable_digests=replaceable_digests)
        with atomic_write(self.directory / name, publish) as temporary_path:
            temporary_path.write_bytes(content)
        self._digests[name] = hashlib.sha256(content).hexdigest()

    def _try_write_label_file(self, name: str, text: str) -> bool:
        """Write a label file. If another program has saved a file at its path, warn and return ``False``."""
        try:
            self._write_label_file(name, text)
        except FileConflictError as error:
            logger.warning(str(error))
            return False
        return True

    def _write_static_files(self) -> None:
        (self.directory / DATASET_MARKER_FILE).touch()
        self._image_directory.mkdir(exist_ok=True)
        for name, text in self._static_files.items():
            self._try_write_label_file(name, text)

    def _publish_image(self, image: _StagedImage) -> None:
        path = self._image_directory / image.annotation.image
        with wrap_write_errors(path):
            publish_file(image.temporary_path, path)
        self.annotations.append(image.annotation)

    def _publish_with_label_files(self, image: _StagedImage) -> None:
        label_files = self._serialize([image.annotation])
        names = label_files.keys() - self._shared_names
        try:
            for name in names:
                self._try_write_label_file(name, label_files[name])
            self._publish_image(image)
        except (OSError, FileConflictError) as error:
            for name in names & self._digests.keys():
                remove_unmodified_file(self.directory / name, [self._digests[name]])
            if isinstance(error, OSError):
                raise
            self._publish_with_label_files(self._rename_image(image))

    def _rename_image(self, image: _StagedImage) -> _StagedImage:
        return image._replace(annotation=replace(image.annotation, image=self._reserve_name(image.annotation.image)))

    def _write_index_files(self, annotations: Sequence[ImageAnnotation]) -> None:
        label_files = self._serialize(annotations)
        for name in sorted(self._index_names):
            if not self._has_per_image_files:
                self._write_label_file(name, label_files[name])
            elif not self._try_write_label_file(name, label_files[name]):
                self._index_names.remove(name)  # this index only lists the images, so the run can continue
        self._indexed_count = len(annotations)

    def _publish_with_index_files(self, staged_images: Sequence[_StagedImage]) -> None:
        published_count = len(self.annotations)
        try:
            self._write_index_files([*self.annotations, *(image.annotation for image in staged_images)])
        except FileConflictError as error:
            raise InputError(
                f'{error} No annotations can be added to it, so the run has stopped after '
                f'{format_count(published_count, "image")}. Predict the other images with a new --out.'
            ) from None
        try:
            for image in staged_images:
                self._publish_image(image)
        except FileConflictError:
            conflicting_image, *remaining_images = staged_images[len(self.annotations) - published_count :]
            self._publish_with_index_files([self._rename_image(conflicting_image), *remaining_images])
        except OSError:
            for image in staged_images:  # frees the space for the next rewrite
                image.temporary_path.unlink(missing_ok=True)
            with suppress(OSError, FileConflictError):
                self._write_index_files(self.annotations)
            raise
