"""Image fingerprints, and a test of whether two files hold the same image in another encoding or size.

Thumbnails are integers and the blur's weights are binary fractions, so no result depends on floating-point rounding.
"""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin

from ..image_io.decoding import convert_to_bgr, read_header, read_image
from ..utils.errors import InputError

_THUMBNAIL_SIDE = 32
# Weights that grow from the top row to the bottom, so that the sort key also reflects where the objects are.
_SORT_WEIGHTS = np.arange(_THUMBNAIL_SIDE**2)
_MAX_PREVIEW_SIDE = 1024
_THREAD_COUNT = 4
# One thread pool task per file would cost more than a cache hit does.
_FILES_PER_TASK = 16

# All tolerances are in 8-bit levels. benchmarks/duplicates.py measures their recall and false positives.
# Thumbnails differ more if the images were reduced from different sizes or by different decoders.
_THUMBNAIL_TOLERANCE = 6
_RESAMPLED_THUMBNAIL_TOLERANCE = 48
# (base, slope): their RMS difference may be base + slope * (a thumbnail's standard deviation).
_THUMBNAIL_RMS_TOLERANCE = (2.5, 0.04)
# An image whose local contrast stays below this is blank.
_MIN_CONTRAST = 8
# The limit on the mean luma difference, as a fraction of the standard deviation of the local contrast.
_MAX_NOISE_RATIO = 0.3
# Resampling and chroma subsampling shift edges, so this fraction of an edge's height is not counted as a difference.
_EDGE_TOLERANCE = 0.25
# A pixel may differ by base + slope * (the image's mean difference), and by at most limit: (base, slope, limit).
_LUMA_TOLERANCE = (3, 2.5, 9)
_RESIZED_LUMA_TOLERANCE = (4, 5, 24)
_CHROMA_TOLERANCE = (5, 7, 24)


@dataclass(frozen=True, eq=False, slots=True)
class Fingerprint:
    """One orientation of an image file. Instances are cached, and compare by identity."""

    path: str
    size: tuple[int, int]  # width and height in this orientation
    is_jpeg: bool
    is_upright: bool  # False for the stored pixels of a JPEG with an EXIF orientation
    thumbnail: NDArray[np.uint8]  # [_THUMBNAIL_SIDE ** 2] gray levels
    sort_key: int  # a weighted sum of the thumbnail, which is nearly equal for duplicates


def _read_resized(path: str, size: tuple[int, int]) -> tuple[Image.Image, bool]:
    """Return an RGB image of ``size`` (width, height), and whether the file is a JPEG.

    A JPEG is decoded at a reduced scale and keeps its stored orientation and its EXIF data. Other formats
    are upright.
    """
    with suppress(SyntaxError, OSError), JpegImagePlugin.JpegImageFile(path) as image:  # read_image reports errors
        draft_result = image.draft('RGB', (2 * size[0], 2 * size[1]))
        source_box = draft_result[1] if draft_result else None
        return image.resize(size, Image.Resampling.BILINEAR, source_box).convert('RGB'), True
    rgb_pixels = cv2.cvtColor(read_image(path), cv2.COLOR_BGR2RGB)
    return Image.fromarray(rgb_pixels).resize(size, Image.Resampling.BILINEAR), False


def _convert_to_bgr(image: Image.Image, is_upright: bool) -> NDArray[np.uint8]:
    """Convert ``image`` to a BGR array, applying its EXIF orientation only if ``is_upright``."""
    if is_upright:
        return convert_to_bgr(image)
    return np.asarray(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR), np.uint8)


@functools.cache
def _compute_fingerprints(path: str, _file_version: tuple[int, ...]) -> tuple[Fingerprint, ...]:
    """Compute one fingerprint per orientation. ``_file_version`` only serves to invalidate the cache."""
    header = read_header(path)
    image, is_jpeg = _read_resized(path, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    orientations = [(True, header.upright_size)]
    if is_jpeg and header.orientation != 1:  # a copy without metadata shows the stored pixels
        orientations.append((False, (header.width, header.height)))
    fingerprints = []
    for is_upright, size in orientations:
        gray_pixels = cv2.cvtColor(_convert_to_bgr(image, is_upright), cv2.COLOR_BGR2GRAY)
        thumbnail = np.asarray(gray_pixels, np.uint8).flatten()
        fingerprints.append(Fingerprint(path, size, is_jpeg, is_upright, thumbnail, int(thumbnail @ _SORT_WEIGHTS)))
    return tuple(fingerprints)


def _get_file_fingerprints(path: str) -> tuple[Fingerprint, ...]:
    try:
        stat = os.stat(path)
        return _compute_fingerprints(os.path.abspath(path), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    except (OSError, ValueError):  # includes InputError; validation reports the file
        return ()


def get_fingerprints(paths: Sequence[str]) -> list[tuple[Fingerprint, ...]]:
    """Return each file's fingerprints, the upright one first. A file that cannot be decoded has none.

    Results are cached for the lifetime of the process, until the file changes.
    """

    def read_chunk(start: int) -> list[tuple[Fingerprint, ...]]:
        return [_get_file_fingerprints(path) for path in paths[start : start + _FILES_PER_TASK]]

    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        chunks = executor.map(read_chunk, range(0, len(paths), _FILES_PER_TASK))
        return [fingerprints for chunk in chunks for fingerprints in chunk]


@functools.lru_cache(maxsize=4)
def _read_preview(fingerprint: Fingerprint, size: tuple[int, int]) -> NDArray[np.float32]:
    """Return ``[H, W, 3]`` blurred YCrCb pixels, resized to ``size`` (width, height)."""
    is_transposed = fingerprint.is_jpeg and fingerprint.is_upright and read_header(fingerprint.path).orientation >= 5
    image, _ = _read_resized(fingerprint.path, size[::-1] if is_transposed else size)
    pixels = cv2.cvtColor(_convert_to_bgr(image, fingerprint.is_upright), cv2.COLOR_BGR2YCrCb)
    return np.asarray(cv2.GaussianBlur(pixels.astype(np.float32), (5, 5), 0), np.float32)


@functools.cache
def _has_matching_pixels(first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether the images differ only by uniform noise. An added or moved object gives a local peak."""
    common_size = np.minimum(first.size, second.size)
    scale = min(0.5, _MAX_PREVIEW_SIDE / common_size.max())
    width, height = np.ceil(common_size * scale).astype(int).tolist()
    previews = [_read_preview(fingerprint, (width, height)) for fingerprint in (first, second)]
    difference = cv2.absdiff(*previews)
    mean_differences = cv2.mean(difference)[:3]

    luma = cv2.extractChannel(previews[0], 0)
    window_size = max(width, height, 40) // 8 | 1
    contrast = luma - cv2.blur(luma, (window_size, window_size))
    if np.abs(contrast).max() < _MIN_CONTRAST or mean_differences[0] > _MAX_NOISE_RATIO * contrast.std(dtype=float):
        return False

    # The edge tolerance applies only where both images have an edge.
    edges = cv2.min(*(cv2.morphologyEx(preview, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) for preview in previews))
    peaks = [channel.max() for channel in cv2.split(difference - _EDGE_TOLERANCE * edges)]
    luma_tolerance = _LUMA_TOLERANCE if first.size == second.size else _RESIZED_LUMA_TOLERANCE
    channels = zip(peaks, mean_differences, (luma_tolerance, _CHROMA_TOLERANCE, _CHROMA_TOLERANCE), strict=True)
    return all(peak <= min(base + slope * mean, limit) for peak, mean, (base, slope, limit) in channels)


def is_duplicate(first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether two files hold the same non-blank image. They are decoded only if their thumbnails match."""
    is_resampled = (first.size, first.is_jpeg) != (second.size, second.is_jpeg)
    tolerance = _RESAMPLED_THUMBNAIL_TOLERANCE if is_resampled else _THUMBNAIL_TOLERANCE
    if cv2.norm(first.thumbnail, second.thumbnail, cv2.NORM_INF) > tolerance:
        return False
    first, second = sorted((first, second), key=lambda fingerprint: fingerprint.thumbnail.tobytes())  # for symmetry
    base, slope = _THUMBNAIL_RMS_TOLERANCE
    if cv2.norm(first.thumbnail, second.thumbnail) / _THUMBNAIL_SIDE > base + slope * first.thumbnail.std():
        return False
    try:
        return _has_matching_pixels(first, second)
    except InputError:  # the file has changed since its fingerprint was computed
        return False
