"""Write predictions as a dataset (``predict --format``), to correct in an annotation tool and then train on."""

import functools
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2

from ...annotations.formats.image_annotation import BoxAnnotation, ImageAnnotation
from ...annotations.formats.splits.markers import count_shared_parts
from ...image_io.decoding import IMAGE_SUFFIXES
from ...utils.errors import InputError
from ...utils.logging import track_progress
from ...utils.paths import normalize_filename
from ...utils.signals import defer_signals
from ..input_files import InputFile
from ..pipeline import PipelineResult, PredictionPipeline
from ..results import Detections
from ..sources import InputImage, is_video
from .dataset import DatasetWriter, sanitize_stem


def _convert_to_annotations(detections: Detections) -> list[BoxAnnotation]:
    """Round the boxes to 0.01 pixels, and omit those with a side under 1 pixel, which training would skip."""
    boxes = detections.boxes.astype(float).round(2).tolist()
    return [
        BoxAnnotation(name, (x1, y1, x2, y2), round(score, 4))
        for name, (x1, y1, x2, y2), score in zip(detections.names, boxes, detections.scores.tolist(), strict=True)
        if min(x2 - x1, y2 - y1) >= 1
    ]


def _catch_input_error(results: Iterator[PipelineResult], on_error: Callable[[str], None]) -> Iterator[PipelineResult]:
    """Yield ``results``, and pass a read error to ``on_error``. An error in the caller's loop body is not caught."""
    try:
        yield from results
    except InputError as error:
        on_error(str(error))


def _choose_directory_prefixes(files: Sequence[Path]) -> dict[Path, str]:
    """Return a file name prefix for each directory that has a file stem in common with another directory.

    ``clipA/0000.jpg`` then becomes ``clipA_0000.jpg``, so training's holdout still keeps a clip's frames together.
    """
    directories_by_stem = defaultdict(set)
    for file in files:
        directories_by_stem[normalize_filename(file.stem)].add(file.parent)
    conflicts = {directory for group in directories_by_stem.values() if len(group) > 1 for directory in group}
    parts_by_directory = {directory: Path(os.path.abspath(directory)).parts for directory in conflicts}
    shared_count = count_shared_parts([list(parts) for parts in parts_by_directory.values()])
    return {
        directory: ''.join(f'{name}_' for name in parts[max(shared_count, 1) :])
        for directory, parts in parts_by_directory.items()
    }


class AutoLabeler:
    """One run of ``predict --format``.

    Args:
        pipeline: The pipeline that predicts the boxes.
        writer: The writer that receives the images and their annotations.
        frame_step: The interval between the video frames that are added to the dataset.
    """

    def __init__(self, pipeline: PredictionPipeline, writer: DatasetWriter, frame_step: int = 1) -> None:
        #: The names of the files in which tiles were used.
        self.tiled_files: set[str] = set()
        self._pipeline = pipeline
        self._writer = writer
        self._frame_step = frame_step
        self._video_stem_counts: Counter[str] = Counter()

    def label_files(self, input_files: Sequence[InputFile], on_error: Callable[[str], None]) -> None:
        """Add every readable file to the dataset, and call ``on_error`` with a message for each other file."""
        files = [input_file.path for input_file in input_files]
        pixel_range = self._pipeline.predictor.spec.pixel_range
        sources = (input_file.read_images(pixel_range, self._frame_step) for input_file in input_files)
        is_live = any(input_file.stream for input_file in input_files)
        prefixes = _choose_directory_prefixes(files)
        try:
            results_by_file = self._pipeline.predict_sources(sources, is_live=is_live)
            for file, results in zip(track_progress(files, 'Predicting'), results_by_file, strict=True):
                stem = self._choose_stem(file, prefixes.get(file.parent, ''))
                for image, detections, _ in _catch_input_error(results, on_error):
                    with defer_signals():
                        self._add_image(file, stem, image, detections)
        finally:
            with defer_signals():
                self._writer.flush()

    def _choose_stem(self, file: Path, prefix: str) -> str:
        """Return the stem for the images of ``file``.

        Videos with equal names are numbered here, so that the frame index stays at the end of the file name, where
        training expects it.
        """
        stem = sanitize_stem(prefix + file.stem)
        if not is_video(file):
            return stem
        self._video_stem_counts[normalize_filename(stem)] += 1
        count = self._video_stem_counts[normalize_filename(stem)]
        return stem if count == 1 else f'{stem}_{count}'

    def _add_image(self, file: Path, stem: str, image: InputImage, detections: Detections) -> None:
        """Add one image. An image file is copied unchanged, so that training can detect it in another split."""
        if detections.origin.tiled:
            self.tiled_files.add(file.name)
        write_image: Callable[[Path], object]
        if is_video(file):
            name = f'{stem}_{image.frame:06d}.jpg'
            write_image = functools.partial(Path.write_bytes, data=cv2.imencode('.jpg', image.pixels)[1].tobytes())
        else:
            name = stem + (file.suffix if file.suffix.lower() in IMAGE_SUFFIXES else '.jpg')
            write_image = functools.partial(shutil.copyfile, file)
        height, width = image.pixels.shape[:2]
        self._writer.add_image(ImageAnnotation(name, (width, height), _convert_to_annotations(detections)), write_image)
