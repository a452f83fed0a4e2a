"""Compose a dataset's images into large photos with small objects."""

import json
import random
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from cornernet_mmdet.annotations.annotation_table import AnnotationTable
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.image_io.decoding import read_image

_BACKGROUND_GRAY = 114


def _write_split(table: AnnotationTable, output_root: Path, split: str, grid_side: int) -> None:
    """Place ``grid_side`` images side by side in each of ``grid_side`` rows. The last photo may have fewer rows."""
    (output_root / split).mkdir(parents=True)
    order = random.Random(0).sample(range(len(table.paths)), len(table.paths))
    order.sort(key=lambda index: -table.sizes[index, 1])  # images of one shape share a photo, so little of it is empty
    rows = [order[start : start + grid_side] for start in range(0, len(order), grid_side)]
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, start in enumerate(range(0, len(rows), grid_side)):
        photo_rows = rows[start : start + grid_side]
        row_heights = [int(table.sizes[row, 1].max()) for row in photo_rows]
        width = max(int(table.sizes[row, 0].sum()) for row in photo_rows)
        photo = np.full((sum(row_heights), width, 3), _BACKGROUND_GRAY, np.uint8)
        for row_index, row in enumerate(photo_rows):
            x, y = 0, sum(row_heights[:row_index])
            for index in row:
                pixels = read_image(table.paths[index])
                photo[y : y + pixels.shape[0], x : x + pixels.shape[1]] = pixels
                for box_index in np.flatnonzero(table.image_indices == index):
                    x1, y1, x2, y2 = table.boxes[box_index].tolist()
                    ids = dict(id=len(annotations), image_id=image_id, category_id=int(table.labels[box_index]))
                    box = [x + x1, y + y1, x2 - x1, y2 - y1]
                    annotations.append(dict(ids, bbox=box, iscrowd=int(table.crowd[box_index])))
                x += pixels.shape[1]
        file_name = f'{split}_{image_id}.jpg'
        cv2.imwrite(str(output_root / split / file_name), photo)
        images.append(dict(id=image_id, file_name=file_name, width=width, height=len(photo)))
    categories = [dict(id=label, name=name) for label, name in enumerate(table.classes)]
    content = dict(images=images, annotations=annotations, categories=categories)
    (output_root / f'annotations/{split}.json').write_text(json.dumps(content))


def write_mosaics(source_root: Path, output_root: Path, grid_side: int = 6) -> None:
    """Write a COCO dataset that has every train and val image of ``source_root`` once, at its own resolution."""
    reader = DatasetReader(source_root)
    (output_root / 'annotations').mkdir(parents=True)
    for split in ('train', 'val'):
        _write_split(reader.read_split(split), output_root, split, grid_side)
