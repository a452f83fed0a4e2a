"""Helpers that write and read small datasets in the text formats. Images are 200x100, with distinct pixel values."""

import os
from pathlib import Path

from PIL import Image

from cornernet_mmdet.annotations.dataset_reader import DatasetReader

from ..dataset_writers import write_file

BOX = ('x', 40, 20, 80, 60)


def write_dataset(root: Path, files: dict[str, str], image_names=('a.jpg',)) -> Path:
    """Write the images and the text ``files``, both named relative to ``root``, and return ``root``."""
    for index, name in enumerate(image_names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new('L', (200, 100), 20 * index).save(root / name)
    for name, content in files.items():
        write_file(root / name, content)
    return root


def read_boxes(path: Path) -> list[tuple]:
    """Return the class name and the corners of each box in the train split."""
    table = DatasetReader(path).read_full_split('train')
    table.raise_errors()
    return [(table.classes[label], *box) for label, box in zip(table.labels, table.boxes.tolist(), strict=True)]


def read_splits(root: Path) -> dict[str, list[str]]:
    """Return the image paths of each split, relative to ``root``."""
    reader = DatasetReader(root)
    paths_by_split = {}
    for split in reader.splits:
        table = reader.read_full_split(split)
        table.raise_errors()
        paths_by_split[split] = sorted(os.path.relpath(path, root) for path in table.paths)
    return paths_by_split
