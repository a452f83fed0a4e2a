"""Measure the recall and false positives of duplicate detection: ``python -m benchmarks.duplicates DATA...``."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.annotations.duplicates import find_duplicate_pairs, find_duplicates

from . import report

_SAMPLE_COUNT = 40


def _resize_without_antialiasing(image: Image.Image, scale: float) -> Image.Image:
    return Image.fromarray(cv2.resize(np.asarray(image), None, fx=scale, fy=scale))


def _add_square(image: Image.Image, side: int, contrast: int) -> Image.Image:
    """Return a different scene, in which one square of ``side`` pixels is lighter or darker by ``contrast``."""
    pixels = np.array(image, int)
    top, left = np.random.default_rng(pixels.sum()).integers(0, np.subtract(pixels.shape[:2], side))
    square = pixels[top : top + side, left : left + side]
    square += contrast if square.mean() < 128 else -contrast
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


# name -> (edit, suffix, quality). An added square makes a different image, so a match with it is a false positive.
_VARIANTS: dict[str, tuple[Callable[[Image.Image], Image.Image], str, int]] = {
    'JPEG 90': (Image.Image.copy, '.jpg', 90),
    'JPEG 50': (Image.Image.copy, '.jpg', 50),
    'JPEG 20': (Image.Image.copy, '.jpg', 20),
    'PNG': (Image.Image.copy, '.png', 0),
    'WebP 75': (Image.Image.copy, '.webp', 75),
    'half size': (lambda image: image.resize((image.width // 2, image.height // 2)), '.jpg', 75),
    'quarter size': (lambda image: image.resize((image.width // 4, image.height // 4)), '.jpg', 75),
    'stretched to 416x416': (lambda image: image.resize((416, 416)), '.jpg', 75),
    '0.7 times, aliased': (lambda image: _resize_without_antialiasing(image, 0.7), '.jpg', 90),
    '0.3 times, aliased': (lambda image: _resize_without_antialiasing(image, 0.3), '.jpg', 90),
    '5-pixel square, 100 levels': (lambda image: _add_square(image, 5, 100), '.jpg', 90),
    '16-pixel square, 20 levels': (lambda image: _add_square(image, 16, 20), '.jpg', 90),
    '16-pixel square, 60 levels, half size': (lambda image: _add_square(image, 16, 60).reduce(2), '.jpg', 90),
}


def _count_matches(paths: list[str], variant: str) -> int:
    """Return how many of ``_SAMPLE_COUNT`` edited images are matched with their originals among ``paths``."""
    edit, suffix, quality = _VARIANTS[variant]
    originals = np.random.default_rng(0).choice(paths, _SAMPLE_COUNT, replace=False).tolist()
    with tempfile.TemporaryDirectory() as directory:
        copies = [f'{directory}/{index}{suffix}' for index in range(len(originals))]
        for original, copy in zip(originals, copies, strict=True):
            edit(Image.open(original).convert('RGB')).save(copy, quality=quality, compress_level=1)
        return len(find_duplicates(paths, copies).keys() & originals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, nargs='+', help='the datasets')
    paths_by_dataset = {}
    for reader in map(DatasetReader, parser.parse_args().data):
        paths = [path for split in reader.splits for path in reader.read_full_split(split).paths]
        paths_by_dataset[reader.name] = paths
        for pair in sorted({tuple(sorted(pair)) for pair in find_duplicate_pairs(paths)}):
            print(' = '.join(pair))
    rows = [
        [variant, *(str(_count_matches(paths, variant)) for paths in paths_by_dataset.values())]
        for variant in _VARIANTS
    ]
    print(report.format_table([f'Matches of {_SAMPLE_COUNT}', *paths_by_dataset], rows))


if __name__ == '__main__':
    main()
