"""Write the default outputs of ``cornernet predict``: annotated copies, ``predictions.json`` and ``frames.json``."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...utils.errors import InputError
from ...utils.fileio import TEMPORARY_FILE_PATTERN, atomic_write, is_temporary_path
from ...utils.logging import track_progress
from ...utils.output_manifest import OutputManifest
from ...utils.signals import defer_signals
from ..pipeline import PipelineResult, PredictionPipeline
from ..results import Detections
from ..sources import InputImage, is_video
from ..visualization import draw_detections, draw_explanation
from .jobs import FRAMES_FILE, PREDICTIONS_FILE, AnnotationJob
from .output_directory import OutputDirectory
from .records import RecordWriter, get_incomplete_path


@contextmanager
def _complete_on_exit(stack: ExitStack) -> Iterator[None]:
    """Close ``stack`` without passing it the block's exception, so that its files are completed and not discarded.

    Only an ``OSError`` is passed on. After a write error, the previous run's files are preferable to partial ones.
    """
    try:
        yield
    except OSError as error:
        stack.__exit__(type(error), error, error.__traceback__)
        raise
    finally:
        with defer_signals():
            stack.close()


def _encode_image(pixels: NDArray[np.uint8], suffix: str) -> bytes | None:
    """Return the content of an image file, or ``None`` if the image exceeds the format's size limit."""
    is_encoded, content = cv2.imencode(suffix, pixels)
    return content.tobytes() if is_encoded else None


class Annotator:
    """One run of ``cornernet predict`` without ``--format``.

    The records of an earlier run are replaced only if at least one input could be read.

    Args:
        pipeline: The pipeline that predicts the boxes.
        jobs: The input files and their output paths.
        manifest: The manifest of the output directory.
        explain: Whether to write the heatmap panels of ``--explain``.
        write_copies: Whether to write the annotated copies.
    """

    def __init__(
        self,
        pipeline: PredictionPipeline,
        jobs: Sequence[AnnotationJob],
        manifest: OutputManifest,
        explain: bool,
        write_copies: bool,
    ) -> None:
        self.box_count = 0
        self.image_count = 0
        self.finished_file_count = 0
        #: The names of the files in which tiles were used.
        self.tiled_files: set[str] = set()
        self._pipeline = pipeline
        self._jobs = jobs
        self._jobs_by_file = {job.record_name if job.input_file.stream else str(job.input_path): job for job in jobs}
        self._manifest = manifest
        self._explain = explain
        self._write_copies = write_copies
        reserved_paths = (path for job in jobs for path in (job.input_path, job.output_path, job.explanation_path))
        self._outputs = OutputDirectory(manifest, reserved_paths)
        self._cleaned_directories: set[Path] = set()
        self._record_writers: dict[str, RecordWriter] = {}
        self._exit_stack = ExitStack()

    @property
    def has_records(self) -> bool:
        """Whether this run has started to write ``predictions.json``."""
        return PREDICTIONS_FILE in self._record_writers

    @property
    def predictions_path(self) -> Path:
        """The path of ``predictions.json``, or the path to which it was redirected."""
        return self._outputs.get_actual_path(self._manifest.directory / PREDICTIONS_FILE)

    def run_jobs(self, on_error: Callable[[str], None], frame_step: int = 1) -> None:
        """Process every job. If a file cannot be read or written, call ``on_error`` with a message and continue."""
        pixel_range = self._pipeline.predictor.spec.pixel_range
        sources = (job.input_file.read_images(pixel_range, frame_step) for job in self._jobs)
        is_live = any(job.input_file.stream for job in self._jobs)
        render = self._render_copy if self._write_copies else None
        with _complete_on_exit(self._exit_stack):
            self._exit_stack.callback(self._manifest.prune_entries)
            self._exit_stack.push(self._remove_outdated_frames_file)
            results_by_job = self._pipeline.predict_sources(sources, render, is_live)
            for job, results in zip(track_progress(self._jobs, 'Predicting'), results_by_job, strict=True):
                self._remove_stale_files(job)
                try:
                    if is_video(job.input_path):
                        self._write_video_outputs(job, results)
                    else:
                        self._write_image_outputs(job, results)
                except InputError as error:
                    on_error(str(error))
                else:
                    self.finished_file_count += 1

    def _render_copy(self, image: InputImage, detections: Detections) -> NDArray[np.uint8] | bytes | None:
        """Return an annotated video frame as an array, or an annotated image as :func:`_encode_image` does."""
        job = self._jobs_by_file[str(image.file)]
        annotated = draw_detections(image.pixels, *detections)
        if is_video(job.input_path):
            return annotated
        return _encode_image(annotated, job.output_path.suffix)

    def _render_explanation(self, image: InputImage, detections: Detections) -> NDArray[np.uint8]:
        heatmaps = self._pipeline.predictor.compute_corner_scores(image.pixels)
        return draw_explanation(image.pixels, detections.boxes, detections.labels, heatmaps)

    def _remove_stale_files(self, job: AnnotationJob) -> None:
        """Delete the temporary files of a killed run, and earlier outputs of ``job`` that this run does not update."""
        for directory in {self._manifest.directory, job.output_path.parent} - self._cleaned_directories:
            self._cleaned_directories.add(directory)
            for path in directory.glob(TEMPORARY_FILE_PATTERN):
                if is_temporary_path(path) and path.suffix in ('.json', '.mp4', job.output_path.suffix):
                    path.unlink()
        if not self._write_copies:
            self._outputs.remove_file(job.output_path)
        if not self._explain:
            self._outputs.remove_file(job.explanation_path)

    def _remove_outdated_frames_file(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Delete an earlier ``frames.json`` if this run has replaced ``predictions.json`` and has read no video.

        After a write error, the earlier ``predictions.json`` is kept, and so is its ``frames.json``.
        """
        if error_type is None and self.has_records and FRAMES_FILE not in self._record_writers:
            frames_path = self._manifest.directory / FRAMES_FILE
            self._outputs.remove_file(frames_path)
            self._outputs.remove_file(get_incomplete_path(frames_path))

    def _add_records(self, file_name: str, records: list[dict[str, Any]]) -> None:
        if file_name not in self._record_writers:
            writer = RecordWriter(self._manifest.directory / file_name, self._outputs)
            self._record_writers[file_name] = self._exit_stack.enter_context(writer)
        self._record_writers[file_name].add_records(records)

    def _record_detections(self, job: AnnotationJob, detections: Detections) -> None:
        if detections.origin.tiled:
            self.tiled_files.add(job.record_name)
        frame_fields = {}
        if detections.time is not None:
            frame_fields = dict(frame=detections.frame, time=round(detections.time, 6))
        rows = zip(detections.boxes.tolist(), detections.scores.tolist(), detections.names, strict=True)
        records = []
        for (x1, y1, x2, y2), score, name in rows:
            bbox = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            records.append(dict(file_name=job.record_name, label=name, score=score, bbox=bbox, **frame_fields))
        self._add_records(PREDICTIONS_FILE, records)
        if frame_fields:
            self._add_records(FRAMES_FILE, [dict(file_name=job.record_name, **frame_fields, boxes=len(records))])
        self.box_count += len(records)
        self.image_count += 1

    def _write_image_outputs(self, job: AnnotationJob, results: Iterator[PipelineResult]) -> None:
        for image, detections, encoded_copy in results:
            contents_by_path = {}
            if self._write_copies:
                contents_by_path[job.output_path] = encoded_copy
            if self._explain:
                explanation = self._render_explanation(image, detections)
                contents_by_path[job.explanation_path] = _encode_image(explanation, job.explanation_path.suffix)
            with defer_signals():  # so that the records and the annotated copies cover the same images
                self._record_detections(job, detections)
                for path, content in contents_by_path.items():
                    self._write_image_file(path, content)

    def _write_image_file(self, path: Path, content: bytes | None) -> None:
        if content is None:
            raise InputError(f'{path}: the image is too large for the {path.suffix} format')
        try:
            with atomic_write(path, self._outputs.publish_file) as temporary_path:
                temporary_path.write_bytes(content)
        except OSError as error:  # an InputError lets the run continue with the other files
            raise InputError(str(error)) from None

    def _write_video_outputs(self, job: AnnotationJob, results: Iterator[PipelineResult]) -> None:
        from ..video.video_io import Frame, VideoWriter, open_video_writer  # slow to import

        writers: dict[Path, VideoWriter] = {}
        stack = ExitStack()
        with _complete_on_exit(stack):
            for image, detections, annotated_frame in results:
                assert image.time is not None
                assert image.rate is not None
                frames_by_path = {}
                if self._write_copies:
                    frames_by_path[job.output_path] = annotated_frame
                if self._explain:
                    frames_by_path[job.explanation_path] = self._render_explanation(image, detections)
                with defer_signals():
                    self._record_detections(job, detections)
                    for path, pixels in frames_by_path.items():
                        if path not in writers:
                            temporary_path = stack.enter_context(atomic_write(path, self._outputs.publish_file))
                            writers[path] = stack.enter_context(open_video_writer(temporary_path))
                        writers[path].write(Frame(pixels, image.time, image.rate))
