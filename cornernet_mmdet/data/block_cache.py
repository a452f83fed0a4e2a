"""Store large images on disk as independently compressed blocks, so that a crop decodes only the pixels it needs.

Each image has one file. It starts with two ``.npy`` arrays: the height and width of the image and of each level, and
the offsets of the blocks. The blocks follow as JPEG data, level by level, in row-major order.
"""

import hashlib
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from ..image_io.decoding import read_image
from ..image_io.resizing import rescale_image
from ..spec import PixelRange
from ..utils.fileio import atomic_write

#: The subdirectory of a run for these files.
BLOCK_DIRECTORY = '.image_blocks'
_BLOCK_SIDE = 128
# The mean error is below one gray level, and a file takes a third of the space of a lossless one.
_JPEG_OPTIONS = (
    *(cv2.IMWRITE_JPEG_QUALITY, 98),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
)


def _count_blocks(length: int) -> int:
    return math.ceil(length / _BLOCK_SIDE)


def _write_block_file(path: Path, pixels: NDArray[np.uint8], scales: Sequence[float]) -> None:
    shapes = [pixels.shape[:2]]
    blocks = []
    for previous_scale, scale in itertools.pairwise([1, *scales]):
        pixels = rescale_image(pixels, scale / previous_scale)
        shapes.append(pixels.shape[:2])
        for y, x in itertools.product(*(range(0, length, _BLOCK_SIDE) for length in pixels.shape[:2])):
            blocks.append(cv2.imencode('.jpg', pixels[y : y + _BLOCK_SIDE, x : x + _BLOCK_SIDE], _JPEG_OPTIONS)[1])
    with atomic_write(path) as temporary_path, temporary_path.open('wb') as file:
        np.save(file, np.array(shapes))
        np.save(file, np.cumsum([0, *map(len, blocks)]))
        file.writelines(block.data for block in blocks)


class BlockLevel:
    """One level of a block file. Like a BGR array ``[H, W, 3]``, it has a ``shape`` and takes two slices."""

    def __init__(self, path: Path, size: Sequence[int], offsets: NDArray[np.int64]) -> None:
        self.path = path
        self.shape = (*size, 3)
        self._offsets = offsets  # in the file, starting at this level's first block

    def __getitem__(self, slices: tuple[slice, slice]) -> NDArray[np.uint8]:
        rows, columns = slices
        block_rows, block_columns = (range(part.start // _BLOCK_SIDE, _count_blocks(part.stop)) for part in slices)
        column_count = _count_blocks(self.shape[1])
        with self.path.open('rb') as file:

            def decode_block(index: int) -> NDArray[np.uint8]:
                file.seek(self._offsets[index])
                content = file.read(self._offsets[index + 1] - self._offsets[index])
                return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR), np.uint8)

            strips = [[decode_block(row * column_count + column) for column in block_columns] for row in block_rows]
        pixels = np.vstack([np.hstack(strip) for strip in strips])
        top = rows.start % _BLOCK_SIDE
        left = columns.start % _BLOCK_SIDE
        return pixels[top : top + rows.stop - rows.start, left : left + columns.stop - columns.start]


class BlockImage:
    """An image at several scales, whose file in ``directory`` is written on first use.

    Args:
        directory: The directory of the block files. Several processes may share it.
        image_path: The original image file.
        pixel_range: The values of black and white in a high-bit-depth image.
        scales: The size of each level relative to the original, in descending order.
    """

    def __init__(
        self, directory: Path, image_path: str, pixel_range: PixelRange | None, scales: Sequence[float]
    ) -> None:
        status = os.stat(image_path)
        key = ascii([os.path.abspath(image_path), status.st_size, status.st_mtime_ns, pixel_range, scales])
        path = directory / f'{hashlib.sha256(key.encode()).hexdigest()}.blocks'
        if not path.exists():
            _write_block_file(path, read_image(image_path, pixel_range), scales)
        with path.open('rb') as file:
            size, *level_sizes = np.load(file).tolist()
            offsets = np.load(file) + file.tell()
        self.shape = (*size, 3)
        self.levels = []
        for height, width in level_sizes:
            self.levels.append(BlockLevel(path, (height, width), offsets))
            offsets = offsets[_count_blocks(height) * _count_blocks(width) :]
