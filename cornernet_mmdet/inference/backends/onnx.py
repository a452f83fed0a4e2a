"""The backend that runs a file from ``cornernet export`` in onnxruntime."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from ...checkpoints.migrations import migrate_onnx_metadata
from ...spec import MALFORMED_DATA_ERRORS, SPEC_KEY, ModelSpec, Tiling
from ...utils.box_predictions import BoxPredictions
from ...utils.cpu_count import count_usable_cores
from ...utils.errors import InputError
from ..box_limits import detect_by_region, get_next_box_limit
from ..devices import parse_device
from .base import DEFAULT_SCORE_THR, Backend

try:
    import onnxruntime
except ModuleNotFoundError:
    raise InputError('An ONNX file needs onnxruntime: run `pip install onnxruntime`.') from None

#: The metadata key of the highest box limit that a graph applies to crowded images.
MAX_BOXES_KEY = 'max_boxes'
_LOG_SEVERITY_ERROR = 3
_CPU_PROVIDER = 'CPUExecutionProvider'
_CUDA_PROVIDER = 'CUDAExecutionProvider'


class OnnxBackend(Backend):
    """An exported graph, which includes resizing and NMS. It runs one image at a time and has no heatmaps."""

    def __init__(self, session: onnxruntime.InferenceSession, spec: ModelSpec) -> None:
        self.session = session
        self.spec = spec
        height, width = session.get_inputs()[0].shape[1:3]
        #: The input height and width of a file that was exported with ``--size``, else ``None``.
        self.fixed_size = (height, width) if isinstance(height, int) else None
        self._max_box_limit = int(session.get_modelmeta().custom_metadata_map.get(MAX_BOXES_KEY, spec.get_box_limit()))

    @property
    def tiling(self) -> Tiling | None:
        tiling = self.spec.tiling
        if not tiling or not self.fixed_size:
            return tiling
        size = min(*self.fixed_size, tiling.size)
        return replace(tiling, size=size, overlap=min(tiling.overlap, size // 2))

    @property
    def tile_side(self) -> int:
        if not self.fixed_size:
            return super().tile_side
        resized_short_side = min(self.fixed_size) * self.spec.preprocessing.get_scale_factor(self.fixed_size)
        return min(super().tile_side, int(resized_short_side))

    @property
    def _fill_color(self) -> Sequence[float]:
        """The mean color in BGR order, which normalization maps to zero."""
        preprocessing = self.spec.preprocessing
        return preprocessing.mean[::-1] if preprocessing.bgr_to_rgb else preprocessing.mean

    def detect(
        self, images: Sequence[NDArray[np.uint8]], scale_factor: float | None, max_boxes: int, min_score: float
    ) -> list[tuple[BoxPredictions, float]]:
        return [(self._detect_image(pixels, scale_factor), 0) for pixels in images]

    def _detect_image(self, pixels: NDArray[np.uint8], scale_factor: float | None) -> BoxPredictions:
        resized, padded_size = self._prepare_input(pixels, scale_factor)
        run_graph = functools.partial(self._run_graph, padded_size=padded_size)
        if get_next_box_limit(self._max_box_limit) > self._max_box_limit:
            score_thr = self.spec.score_thr or DEFAULT_SCORE_THR
            predictions = detect_by_region(run_graph, resized, self._max_box_limit, score_thr, self._fill_color)
        else:
            predictions = run_graph(resized)

        image_extent = np.array(pixels.shape[1::-1] * 2, np.float32)  # width, height, width, height
        resized_extent = np.array(resized.shape[1::-1] * 2, np.float32)
        boxes = np.minimum(predictions.boxes * (image_extent / resized_extent), image_extent)
        return predictions._replace(boxes=boxes).select((boxes[:, 2:] > boxes[:, :2]).all(1))

    def _prepare_input(
        self, pixels: NDArray[np.uint8], scale_factor: float | None
    ) -> tuple[NDArray[np.uint8], tuple[int, int]]:
        """Return the resized image, and the height and width to pad it to.

        The graph resizes its input again. Both values are chosen so that the overall scale is ``scale_factor``.
        """
        preprocessing = self.spec.preprocessing
        if self.fixed_size:
            input_factor = min(np.divide(self.fixed_size, pixels.shape[:2]))  # the largest at which the image fits
            if scale_factor:
                input_factor = min(scale_factor / preprocessing.get_scale_factor(self.fixed_size), input_factor)
            return self.resize_image(pixels, input_factor), self.fixed_size
        resized = self.resize_image(pixels, scale_factor)
        height, width = resized.shape[:2]
        if scale_factor and preprocessing.size and preprocessing.get_scale_factor((height, width)) > 1:
            return resized, (max(height, self.tile_side), max(width, self.tile_side))
        return resized, (height, width)

    def _run_graph(self, pixels: NDArray[np.uint8], padded_size: tuple[int, int]) -> BoxPredictions:
        borders = 0, padded_size[0] - pixels.shape[0], 0, padded_size[1] - pixels.shape[1]
        padded = cv2.copyMakeBorder(pixels, *borders, cv2.BORDER_CONSTANT, value=self._fill_color)
        predictions = BoxPredictions(*(output[0] for output in self.session.run(None, dict(images=padded[None]))))
        return predictions.select(predictions.labels >= 0)


def _select_providers(device: object) -> list[str | tuple[str, dict[str, int]]]:
    has_cuda = _CUDA_PROVIDER in onnxruntime.get_available_providers()
    if device is None:
        device = 'cuda' if has_cuda else 'cpu'
    requested = parse_device(device)
    if requested.type == 'cpu':
        return [_CPU_PROVIDER]
    if requested.type != 'cuda':
        raise InputError(f"An ONNX file runs on 'cpu' or 'cuda', got device={device!r}.")
    if not has_cuda:
        raise InputError(f'This onnxruntime cannot run on device={device!r}. For CUDA, install onnxruntime-gpu.')
    # The CPU provider runs the operators that have no CUDA kernel.
    return [(_CUDA_PROVIDER, dict(device_id=requested.device_index or 0)), _CPU_PROVIDER]


def _choose_thread_count() -> int:
    """Return ``intra_op_num_threads``. With 0, onnxruntime uses every core, ignoring the limits of the process."""
    if (requested_count := os.environ.get('OMP_NUM_THREADS', '')).isdecimal():
        return int(requested_count)
    core_count = count_usable_cores()
    return 0 if core_count == os.cpu_count() else core_count


def open_session(model: Path | bytes, device: object) -> onnxruntime.InferenceSession:
    """Create an onnxruntime session on ``device``. It may fall back to the CPU only if ``device`` is ``None``."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_ERROR
    options.intra_op_num_threads = _choose_thread_count()
    session = onnxruntime.InferenceSession(model, options, _select_providers(device))
    if device is not None and parse_device(device).type == 'cuda':
        if _CUDA_PROVIDER not in session.get_providers():
            raise InputError(
                f'device={device!r} is not available: onnxruntime could not load {_CUDA_PROVIDER}. Check the GPU '
                "index and the CUDA and cuDNN libraries. To run on the CPU, pass device='cpu'."
            )
        session.disable_fallback()  # otherwise a failed run moves the session to the CPU
    return session


def _read_spec(session: onnxruntime.InferenceSession) -> ModelSpec:
    metadata = migrate_onnx_metadata(session.get_modelmeta().custom_metadata_map)
    return ModelSpec.from_dict(json.loads(metadata[SPEC_KEY]))


def load_onnx_backend(path: Path, device: object) -> OnnxBackend:
    """Load a file that ``cornernet export`` wrote. Any other file raises ``InputError``."""
    path = path.expanduser()
    if not path.is_file():
        raise InputError(f'The model {path} {"is a directory" if path.is_dir() else "does not exist"}.')
    try:
        session = open_session(path, device)
    except (MemoryError, InputError):
        raise
    except Exception as error:  # onnxruntime's errors have no common base class
        raise InputError(f'{path} is not an ONNX file, or it is damaged ({type(error).__name__}).') from None
    try:
        return OnnxBackend(session, _read_spec(session))
    except InputError as error:
        raise InputError(f'{path}: {error}') from None
    except MALFORMED_DATA_ERRORS:
        raise InputError(f'{path} was not written by `cornernet export`: its metadata has no classes.') from None
