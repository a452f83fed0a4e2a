"""Retrieve a result's image for drawing, so that a list of results does not keep every image in memory.

Recent images come from an :class:`ImageCache`. Older ones come from an ``ImageLoader``, which reads the file again or
follows a weak reference to the user's object.
"""

import itertools
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Returns an image again as BGR ``[H, W, 3]``, or ``None`` if it is no longer available. It must be picklable.
type ImageLoader = Callable[[], NDArray[np.uint8] | None]

_MAX_CACHE_BYTES = 2**27
_CHECKSUM_STRIDE = 16


def compute_checksum(pixels: NDArray[np.uint8]) -> int:
    """Return the CRC-32 of a subsample of ``pixels``, to detect that a buffer or a file now holds another image."""
    return zlib.crc32(pixels[::_CHECKSUM_STRIDE, ::_CHECKSUM_STRIDE].tobytes())


class ImageCache:
    """A thread-safe FIFO cache of images with a limit in bytes. The latest image is kept regardless of its size."""

    def __init__(self) -> None:
        self._images: dict[int, NDArray[np.uint8]] = {}
        self._byte_count = 0
        self._key_counter = itertools.count()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a pickled or copied cache is empty

    def add(self, pixels: NDArray[np.uint8]) -> int:
        """Store ``pixels``, evicting the oldest images if necessary, and return its key."""
        with self._lock:
            self._byte_count += pixels.nbytes
            while self._images and self._byte_count > _MAX_CACHE_BYTES:
                oldest_key = next(iter(self._images))
                self._byte_count -= self._images.pop(oldest_key).nbytes
            key = next(self._key_counter)
            self._images[key] = pixels
        return key

    def get(self, key: int) -> NDArray[np.uint8] | None:
        """Return the image for ``key``, or ``None`` if it was evicted."""
        return self._images.get(key)


class VideoFrameLoader:
    """Reads a video's frames by index. Reading them in increasing order decodes the video only once."""

    def __init__(self, path: Path) -> None:
        self._path = Path(os.path.abspath(path))
        self._frames: Iterator[tuple[int, NDArray[np.uint8]]] = iter(())
        self._last_index = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path,)

    def read_frame(self, frame_index: int) -> NDArray[np.uint8] | None:
        """Return the frame at ``frame_index``, or ``None`` if the video has fewer frames."""
        from .video.video_io import read_frames  # slow to import

        if self._last_index < 0 or frame_index <= self._last_index:
            self._frames = enumerate(frame.pixels for frame in read_frames(self._path))
        self._last_index = frame_index
        return next((pixels for index, pixels in self._frames if index == frame_index), None)


def load_no_image() -> None:
    """Act as the ``ImageLoader`` of an image that cannot be loaded again."""


class _WeakImageLoader:
    def __init__(self, image: Any, convert: Callable[[Any], NDArray[np.uint8]]) -> None:
        self._image_ref = weakref.ref(image)
        self._convert = convert

    def __reduce__(self) -> tuple[Any, ...]:
        return make_weak_loader, (None, None)  # a weak reference cannot be pickled, so this yields load_no_image

    def __call__(self) -> NDArray[np.uint8] | None:
        image = self._image_ref()
        return None if image is None else self._convert(image)


def make_weak_loader(image: Any, convert: Callable[[Any], NDArray[np.uint8]]) -> ImageLoader:
    """Return a loader that gives ``convert(image)`` as long as the user holds a reference to ``image``."""
    try:
        return _WeakImageLoader(image, convert)
    except TypeError:  # the type does not support weak references
        return load_no_image
