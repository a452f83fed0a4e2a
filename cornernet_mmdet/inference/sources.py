"""Convert every kind of input that ``Detector`` accepts to BGR arrays ``[H, W, 3]``, one image at a time."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..image_io.decoding import IMAGE_SUFFIXES, convert_to_bgr, read_header, read_image
from ..spec import PixelRange
from ..utils.errors import InputError, format_count, format_items
from ..utils.paths import list_files_recursive
from .image_cache import ImageLoader, VideoFrameLoader, load_no_image, make_weak_loader
from .stream_source import StreamSource, is_url

VIDEO_SUFFIXES = (
    *('.mp4', '.avi', '.mov', '.mkv', '.webm', '.m4v', '.mpg', '.mpeg'),
    *('.wmv', '.asf', '.flv', '.3gp', '.ogv', '.mts', '.m2ts', '.ts'),
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
#: The file that marks a directory as a dataset from ``predict --format``.
DATASET_MARKER_FILE = '.cornernet-data-set'
# The maximum depth of a file below the root of such a dataset.
_MAX_DATASET_DEPTH = 3
# Resampling leaves float values slightly outside [0, 1]. The values of a normalized image lie far outside.
_FLOAT_RANGE_TOLERANCE = 0.25


class InputImage(NamedTuple):
    """A decoded image or video frame."""

    pixels: NDArray[np.uint8]  # BGR [H, W, 3]
    reload: ImageLoader
    file: str | None = None
    frame: int | None = None  # the index in a video or an iterable
    time: float | None = None  # in seconds since a video's first frame
    rate: Fraction | None = None  # a video's average number of frames per second


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get('torch')  # an ONNX file must run without importing torch
    return torch is not None and isinstance(value, torch.Tensor)


def _is_path(value: object) -> bool:
    return isinstance(value, os.PathLike | str)


def is_video(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def is_batch(source: Any) -> bool:
    """Return whether ``source`` is a list, a tuple, or an array or tensor with a batch axis."""
    return isinstance(source, list | tuple) or getattr(source, 'ndim', None) == 4


def is_single_image(source: Any) -> bool:
    """Return whether ``source`` is one image. An unsupported type counts as one, so that decoding rejects it."""
    if _is_path(source):
        return not (os.path.isdir(os.path.expanduser(source)) or is_video(source))
    if is_batch(source):
        return False
    if hasattr(source, 'ndim') or isinstance(source, bytes | bytearray | Mapping):
        return True
    return not isinstance(source, Iterable)


def can_prefetch(source: Any) -> bool:
    """Return whether ``source`` is several images that all exist already.

    Any other iterable may be a camera, whose current frame must not wait for later ones.
    """
    if isinstance(source, list | tuple):
        return all(_is_path(item) or is_single_image(item) for item in source)
    return is_batch(source) or (_is_path(source) and not is_single_image(source))


def _convert_tensor_to_array(tensor: Any) -> NDArray[np.number]:
    """Convert from PyTorch's convention (channels first, RGB, floats from 0 to 1) to channels-last BGR."""
    planes = tensor.detach().cpu()
    if planes.ndim == 2:
        planes = planes[None]
    if planes.ndim != 3 or len(planes) not in (1, 3, 4) or not planes.numel():
        raise InputError(
            f'A tensor must be [C, H, W] in RGB order with C of 1, 3 or 4, or a batch of those, '
            f'got {list(tensor.shape)}. For a channels-last tensor, pass tensor.permute(2, 0, 1).'
        )
    if planes.is_floating_point():
        min_value, max_value = float(planes.min()), float(planes.max())
        if not -_FLOAT_RANGE_TOLERANCE <= min_value <= max_value <= 1 + _FLOAT_RANGE_TOLERANCE:
            raise InputError(
                f'A float tensor must have values from 0 to 1, got {min_value:.3g} to {max_value:.3g}. '
                'Do not normalize it: the detector does that.'
            )
        planes = (planes.float().clamp(0, 1) * 255).round().byte()
    return planes.numpy()[:3][::-1].transpose(1, 2, 0)


def load_pixels(image: Any, pixel_range: PixelRange | None = None) -> NDArray[np.uint8]:
    """Convert a path, a PIL image, an array or a tensor to BGR ``[H, W, 3]``.

    ``pixel_range`` is the range of values that a high-bit-depth image maps to 8 bits.
    """
    if _is_tensor(image):
        return convert_to_bgr(_convert_tensor_to_array(image), pixel_range)
    if not _is_path(image):
        return convert_to_bgr(image, pixel_range)
    path = os.path.expanduser(image)
    if read_header(path).has_more_pages:
        raise InputError(f'{path} has several pages. Pass each page as a PIL image, using PIL.ImageSequence.')
    return read_image(path, pixel_range)


def read_input_file(path: Path, pixel_range: PixelRange | None, frame_step: int = 1) -> Iterator[InputImage]:
    """Yield every ``frame_step``-th frame of a video, or the first page of an image.

    Raises:
        InputError: If the file is corrupt or has several pages. It is raised after the readable images.
    """
    if is_video(path):
        yield from itertools.islice(_read_video(path), 0, None, frame_step)
        return
    reload = functools.partial(read_image, os.path.abspath(path), pixel_range)
    yield InputImage(read_image(str(path), pixel_range), reload, str(path))
    if read_header(str(path)).has_more_pages:
        raise InputError(f'{path}: the file has several pages, and only the first was read')


def _read_video(path: Path) -> Iterator[InputImage]:
    from .video.video_io import read_frames  # slow to import

    frame_loader = VideoFrameLoader(path)
    for frame_index, frame in enumerate(read_frames(path)):
        reload = functools.partial(frame_loader.read_frame, frame_index)
        yield InputImage(frame.pixels, reload, str(path), frame_index, frame.time, frame.rate)


def read_stream_images(source: StreamSource, frame_step: int = 1) -> Iterator[InputImage]:
    """Yield the frames of a URL or a camera, as ``streaming.read_stream`` does."""
    from .video.streaming import read_stream  # slow to import

    for frame_index, frame in read_stream(source, frame_step):
        yield InputImage(frame.pixels, load_no_image, source.name, frame_index, frame.time, frame.rate)


def list_input_files(directory: Path, suffixes: tuple[str, ...], on_error: Callable[[str], object]) -> list[Path]:
    """Call ``list_files_recursive``, and exclude the datasets that ``predict --format`` wrote in subdirectories."""
    files = list(list_files_recursive(directory, suffixes, on_error))
    parents = {file.parent for file in files}
    ancestors = {ancestor for parent in parents for ancestor in (parent, *parent.parents[: _MAX_DATASET_DEPTH - 1])}
    dataset_roots = {path for path in ancestors if directory in path.parents and (path / DATASET_MARKER_FILE).exists()}
    if not dataset_roots:
        return files
    return [file for file in files if dataset_roots.isdisjoint(file.parents[:_MAX_DATASET_DEPTH])]


def _read_directory(
    directory: Path, pixel_range: PixelRange | None, frame_step: int, errors: list[str]
) -> Iterator[InputImage]:
    files = list_input_files(directory, MEDIA_SUFFIXES, errors.append)
    if not files:
        raise InputError(f'{directory} contains no images or videos.')
    for file in files:
        try:
            yield from read_input_file(file, pixel_range, frame_step)
        except InputError as error:
            errors.append(str(error))


def _read_single_image(source: Any, pixel_range: PixelRange | None, index: int | None) -> InputImage:
    pixels = load_pixels(source, pixel_range)
    if _is_path(source):
        absolute_path = os.path.abspath(os.path.expanduser(source))
        return InputImage(pixels, functools.partial(read_image, absolute_path, pixel_range), os.fspath(source))
    reload = make_weak_loader(source, functools.partial(load_pixels, pixel_range=pixel_range))
    return InputImage(pixels, reload, frame=index)


def _read_source(
    source: Any, pixel_range: PixelRange | None, frame_step: int, errors: list[str], index: int | None = None
) -> Iterator[InputImage]:
    """Yield the images of ``source``, and append a message to ``errors`` for each unreadable member."""
    if is_url(source):
        raise InputError(f'item {index} is a URL, which must be passed alone and not within a list')
    if is_single_image(source):
        yield _read_single_image(source, pixel_range, index)
    elif _is_path(source):
        path = Path(source).expanduser()
        if path.is_dir():
            yield from _read_directory(path, pixel_range, frame_step, errors)
        else:
            yield from read_input_file(path, pixel_range, frame_step)
    else:
        for item_index, item in enumerate(source):
            try:
                yield from _read_source(item, pixel_range, frame_step, errors, item_index)
            except InputError as error:
                if _is_path(item):
                    errors.append(str(error))
                elif isinstance(source, list | tuple) and is_single_image(item):
                    errors.append(f'item {item_index}: {error}')
                else:  # a camera may yield invalid frames forever
                    raise


def iter_images(source: Any, pixel_range: PixelRange | None, frame_step: int = 1) -> Iterator[InputImage]:
    """Lazily yield each image of ``source``: an image, a batch, a directory, a video, or an iterable of those.

    Raises:
        InputError: After all readable images, one error that lists the unreadable inputs.
    """
    errors: list[str] = []
    try:
        yield from _read_source(source, pixel_range, frame_step, errors)
    except InputError as error:
        if not errors:
            raise
        errors.append(str(error))
    if errors:
        raise InputError(f'{format_count(len(errors), "input")} could not be read: {format_items(errors, 10, 1000)}.')
