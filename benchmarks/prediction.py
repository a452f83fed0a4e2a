"""The speed benchmark's comparisons for trained models: against YOLO, and ``cornernet predict`` against the model."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from cornernet_mmdet import Detector
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.export.onnx_graph import trace_graphs
from cornernet_mmdet.export.quantization import quantize_graphs
from cornernet_mmdet.image_io.decoding import read_image
from cornernet_mmdet.inference.backends.pytorch import load_torch_backend
from cornernet_mmdet.inference.video import video_io
from cornernet_mmdet.spec import DEFAULT_MAX_BOXES
from cornernet_mmdet.utils.errors import format_count

from .timing import Comparison, Measurement, measure_median_ms


class _YoloPairing(NamedTuple):
    title: str
    preset: str
    variant: str  # 'pth' for the checkpoint; 'onnx' or 'int8.onnx' for its exports
    yolo_model: str
    yolo_runtime: str


_YOLO_PAIRINGS = (
    _YoloPairing('mobile against YOLO11n', 'mobile', 'pth', 'yolo11n', 'pt'),
    _YoloPairing("mobile's ONNX against YOLO11n's", 'mobile', 'onnx', 'yolo11n', 'onnx'),
    _YoloPairing("mobile's ONNX against YOLO26n's", 'mobile', 'onnx', 'yolo26n', 'onnx'),
    _YoloPairing("mobile in int8 against YOLO11n's ONNX", 'mobile', 'int8.onnx', 'yolo11n', 'onnx'),
    _YoloPairing('tiny against YOLO11n', 'tiny', 'pth', 'yolo11n', 'pt'),
    _YoloPairing("tiny in int8 against YOLO11n's ONNX", 'tiny', 'int8.onnx', 'yolo11n', 'onnx'),
    _YoloPairing('dino against YOLO11s', 'dino', 'pth', 'yolo11s', 'pt'),
    _YoloPairing('dino in int8 against YOLO11s', 'dino', 'int8.onnx', 'yolo11s', 'pt'),
)
_MODEL_SIZES = (320, 448, 640)
_IMAGE_SIZE = (640, 480)
_DISTINCT_IMAGE_COUNT = 8
# The number of image files, and of video frames, that `cornernet predict` is timed on.
_INPUT_COUNT = 1000
_FRAME_RATE = 25
_REPEAT_COUNT = 4
# A fast model's measurement lasts under a second, so it needs more rounds to include one without background load.
_ROUND_COUNTS = dict(mobile=3, tiny=3, dino=1)
_TIMED_BATCH_COUNT = 25
# Gives the YOLO process the malloc settings that compat.keep_freed_memory applies to this one.
_MALLOC_ENVIRONMENT = dict(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))


def _restrict_to_cores(cores: list[int]) -> None:
    """Restrict this process and its future children to ``cores``, so that decoding cannot run on a spare one."""
    os.environ['OMP_NUM_THREADS'] = str(len(cores))
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    cv2.setNumThreads(len(cores))


def measure_detector_ms(detector: Detector, images: list[NDArray[np.uint8]]) -> float:
    """Return the median over ``images`` of the best time of one call."""
    times = [[measure_median_ms(partial(detector, image), 1) for image in images] for _ in range(_REPEAT_COUNT)]
    return float(np.median(np.min(times, 0)))


def measure_yolo_ms(
    yolo_python: Path, model_name: str, runtime: str, size: int, image_paths: Sequence[Path | str], thread_count: int
) -> float:
    """Return the same statistic for YOLO, which ``yolo_python`` runs in a subprocess."""
    command = [yolo_python, Path(__file__).with_name('yolo.py'), model_name, runtime, size, _REPEAT_COUNT, *image_paths]
    environment = os.environ | _MALLOC_ENVIRONMENT | dict(YOLO_OFFLINE='True', YOLO_AUTOINSTALL='False')
    environment['OMP_NUM_THREADS'] = str(thread_count)
    with tempfile.TemporaryDirectory() as directory:  # YOLO exports into its working directory
        output = subprocess.check_output(list(map(str, command)), cwd=directory, env=environment, text=True)
    return float(output.split()[-1])


class PredictionBenchmark:
    """Measures prediction on a CPU. Model files and the video are written when they are first needed.

    Args:
        checkpoints: A checkpoint for each preset to measure.
        data_root: The dataset that they were trained on.
        yolo_python: The interpreter of an environment with ultralytics, or ``None`` to skip the YOLO comparisons.
        directory: A directory for temporary files.
    """

    def __init__(
        self, checkpoints: dict[str, Path], data_root: Path, yolo_python: Path | None, directory: Path
    ) -> None:
        self.checkpoints = checkpoints
        self.yolo_python = yolo_python
        self.directory = directory
        val_paths = DatasetReader(data_root).read_split('val').paths[:_DISTINCT_IMAGE_COUNT]
        self.images = [np.asarray(cv2.resize(read_image(path), _IMAGE_SIZE), np.uint8) for path in val_paths]
        self.image_directory = directory / 'images'
        self.image_directory.mkdir()
        for index, image in zip(range(_INPUT_COUNT), itertools.cycle(self.images)):
            cv2.imwrite(str(self.image_directory / f'{index}.jpg'), image, [cv2.IMWRITE_JPEG_QUALITY, 90])

    def _prepare_model(self, preset: str, size: int, variant: str) -> Path:
        """Return the path of the checkpoint with its input size set to ``size``, or of one of its exports."""
        path = self.directory / f'{preset}_{size}.{variant}'
        if path.exists():
            return path
        if variant == 'pth':
            checkpoint = torch.load(self.checkpoints[preset])
            checkpoint['meta']['spec']['preprocessing']['size'] = [size, size]
            torch.save(checkpoint, path)
        else:
            graphs = trace_graphs(load_torch_backend(self._prepare_model(preset, size, 'pth'), 'cpu'))
            path.with_name(f'{preset}_{size}.onnx').write_bytes(graphs.serialize())
            path.with_name(f'{preset}_{size}.int8.onnx').write_bytes(quantize_graphs(graphs, self.images).serialize())
        return path

    def _prepare_video(self) -> Path:
        """Return the path of a video that pans across each image for one second."""
        path = self.directory / 'video.mp4'
        if not path.exists():
            with video_io.open_video_writer(path) as writer:
                for index in range(_INPUT_COUNT):
                    second, frame_in_second = divmod(index, _FRAME_RATE)
                    pixels = np.roll(self.images[second % len(self.images)], 3 * frame_in_second, 1)
                    writer.write(video_io.Frame(pixels, index / _FRAME_RATE, Fraction(_FRAME_RATE)))
        return path

    def _measure_detector(self, preset: str, size: int, variant: str) -> Measurement:
        """Measure the median over images of the best time of one ``Detector`` call."""
        # The box limit is fixed, as YOLO's is. At a size that it was not trained on, a model may otherwise reach the
        # limit and run again with a higher one.
        detector = Detector(self._prepare_model(preset, size, variant), 'cpu').copy_with_box_limit(DEFAULT_MAX_BOXES)
        return dict(ms=measure_detector_ms(detector, self.images))

    def _measure_yolo(self, model_name: str, size: int, runtime: str) -> Measurement:
        assert self.yolo_python
        paths = [self.image_directory / f'{index}.jpg' for index in range(len(self.images))]
        return dict(ms=measure_yolo_ms(self.yolo_python, model_name, runtime, size, paths, torch.get_num_threads()))

    def _measure_model_only(self, preset: str, size: int, variant: str) -> Measurement:
        """Measure the time per image for batches of decoded images."""
        detector = Detector(self._prepare_model(preset, size, variant), 'cpu')
        predict_batch = partial(detector.predict_untiled, self.images, None)
        predict_batch()
        return dict(ms=measure_median_ms(predict_batch, _TIMED_BATCH_COUNT) / len(self.images))

    def _measure_command(self, preset: str, size: int, variant: str, input_type: str) -> Measurement:
        """Measure ``cornernet predict``: its time per image or frame, and its total time for a single image."""
        model_path = self._prepare_model(preset, size, variant)
        executable = Path(sys.executable).with_name('cornernet')
        environment = os.environ | dict(CUDA_VISIBLE_DEVICES='')

        def measure_seconds(input_path: Path) -> float:
            command = [executable, 'predict', model_path, input_path, '--no-pictures', '--out', self.directory / 'out']
            start = time.perf_counter()
            subprocess.run(list(map(str, command)), env=environment, check=True)
            return time.perf_counter() - start

        total_seconds = measure_seconds(self._prepare_video() if input_type == 'video' else self.image_directory)
        return dict(ms=1000 * total_seconds / _INPUT_COUNT, start_s=measure_seconds(self.image_directory / '0.jpg'))

    def generate_comparisons(self) -> Iterator[Comparison]:
        """Yield the comparisons. Each must be run before the next is requested, since this sets the CPU affinity."""
        available_cores = sorted(os.sched_getaffinity(0))
        # In descending order, because a thread that starts while the process has one core keeps that affinity.
        for core_count in range(min(len(available_cores), 2), 0, -1):
            _restrict_to_cores(available_cores[:core_count])
            for size in _MODEL_SIZES:
                yield from self._generate_size_comparisons(size, f'{size} px, {format_count(core_count, "thread")}')
        _restrict_to_cores(available_cores)

    def _generate_size_comparisons(self, size: int, setting: str) -> Iterator[Comparison]:
        for pairing in _YOLO_PAIRINGS:
            if self.yolo_python and pairing.preset in self.checkpoints:
                yield Comparison(
                    f'{pairing.title}, {setting}',
                    partial(self._measure_yolo, pairing.yolo_model, size, pairing.yolo_runtime),
                    partial(self._measure_detector, pairing.preset, size, pairing.variant),
                    _ROUND_COUNTS[pairing.preset],
                )
        fast_presets = sorted(self.checkpoints.keys() & {'mobile', 'tiny'})
        for preset, variant, input_type in itertools.product(fast_presets, ('pth', 'int8.onnx'), ('photos', 'video')):
            yield Comparison(
                f'predict on {input_type} against bare {preset}.{variant}, {setting}',
                partial(self._measure_model_only, preset, size, variant),
                partial(self._measure_command, preset, size, variant, input_type),
            )
