"""Generate scenes of overlapping shapes on a cluttered background, and write them as a COCO dataset."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from ..annotations.annotation_table import AnnotationTable
from ..registry import DATASETS
from ..utils.fileio import atomic_write
from .dataset import LabelledImages

CLASSES = ('disc', 'box', 'triangle', 'star')
_VERTEX_COUNTS = dict(disc=48, box=4, triangle=3, star=10)
_WIDTH = 320
_HEIGHT = 240
# A shape is not drawn if it would leave less than this fraction of an earlier shape visible.
_MIN_VISIBLE_FRACTION = 0.6


def _sample_outline(class_name: str, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return a random polygon ``[V, 2]`` of this class, centered on the origin."""
    vertex_count = _VERTEX_COUNTS[class_name]
    rotation = np.pi / 4 + rng.normal(0, 0.12) if class_name == 'box' else rng.uniform(0, 2 * np.pi)
    angles = rotation + np.arange(vertex_count) * 2 * np.pi / vertex_count
    radii = np.ones(vertex_count)
    if class_name == 'star':
        radii[1::2] = 0.45
    unit_outline = np.stack([np.cos(angles), np.sin(angles)], 1) * radii[:, None]
    return unit_outline * rng.uniform(16, 44) * rng.uniform(0.8, 1.2, 2)


def _draw_background(rng: np.random.Generator) -> NDArray[np.uint8]:
    coarse_colors = rng.integers(30, 150, (4, 5, 3), np.uint8)
    image = np.asarray(cv2.resize(coarse_colors, (_WIDTH, _HEIGHT), interpolation=cv2.INTER_CUBIC), np.uint8)
    for _ in range(12):
        start, end = rng.integers(0, (_WIDTH, _HEIGHT), (2, 2)).tolist()
        cv2.line(image, start, end, rng.integers(0, 220, 3).tolist(), int(rng.integers(1, 3)), cv2.LINE_AA)
        dot_center = rng.integers(0, (_WIDTH, _HEIGHT)).tolist()
        cv2.circle(image, dot_center, int(rng.integers(1, 4)), rng.integers(0, 256, 3).tolist(), -1, cv2.LINE_AA)
    return image


def draw_scene(rng: np.random.Generator) -> tuple[NDArray[np.uint8], list[tuple[int, list[int]]]]:
    """Draw a random scene. Identical shapes are often placed in a row, which makes corner pairing hard.

    Returns:
        The BGR image ``[H, W, 3]``, and each shape's label and COCO box (x, y, width, height).
    """
    image = _draw_background(rng)
    # The 1-based index of the shape that is visible at each pixel.
    instance_map = np.zeros((_HEIGHT, _WIDTH), np.uint8)
    shapes: list[tuple[int, list[int]]] = []
    full_areas: list[int] = []
    for _ in range(rng.integers(4, 9)):
        label = int(rng.integers(len(CLASSES)))
        outline = _sample_outline(CLASSES[label], rng)
        color = rng.permutation(rng.integers((200, 0, 0), 256)).tolist()
        center = rng.uniform(0, (_WIDTH, _HEIGHT))
        spacing = np.ptp(outline, axis=0) * (rng.uniform(0.9, 1.8), rng.normal(0, 0.3))
        for copy_index in range(rng.choice([1, 1, 2, 3])):
            polygon = np.round(outline + center + copy_index * spacing).astype(np.int32)
            if (polygon < 0).any() or (polygon >= (_WIDTH, _HEIGHT)).any():
                continue
            candidate_map = instance_map.copy()
            cv2.fillPoly(candidate_map, [polygon], (len(shapes) + 1,))
            visible_areas = np.bincount(candidate_map.ravel())[1:]
            if (visible_areas[:-1] < _MIN_VISIBLE_FRACTION * np.array(full_areas)).any():
                continue
            instance_map = candidate_map
            full_areas.append(int(visible_areas[-1]))
            cv2.fillPoly(image, [polygon], color, cv2.LINE_AA)
            cv2.polylines(image, [polygon], True, (20, 20, 20), 1, cv2.LINE_AA)
            shapes.append((label, list(cv2.boundingRect(polygon))))
    return image, shapes


def _write_split(root: Path, split: str, image_count: int) -> None:
    """Write ``root/SPLIT/*.jpg`` and ``root/annotations/SPLIT.json``. The split's name is the random seed."""
    rng = np.random.default_rng(list(split.encode()))
    images = []
    annotations: list[dict[str, Any]] = []
    for directory_name in (split, 'annotations'):
        (root / directory_name).mkdir(parents=True, exist_ok=True)
    for image_id in range(1, image_count + 1):
        image, shapes = draw_scene(rng)
        file_name = f'{image_id:05}.jpg'
        images.append(dict(id=image_id, file_name=file_name, width=_WIDTH, height=_HEIGHT))
        (root / split / file_name).write_bytes(cv2.imencode('.jpg', image)[1].tobytes())
        for label, box in shapes:
            ids = dict(id=len(annotations) + 1, image_id=image_id, category_id=label + 1)
            annotations.append(dict(ids, bbox=box, area=box[2] * box[3], iscrowd=0))
    categories = [dict(id=label + 1, name=name) for label, name in enumerate(CLASSES)]
    content = dict(info={}, images=images, annotations=annotations, categories=categories)
    # The annotation file is written last and atomically, so its presence means that the split is complete.
    with atomic_write(root / 'annotations' / f'{split}.json') as temporary_path:
        temporary_path.write_text(json.dumps(content))


def write_scenes(root: Path, train: int = 1000, val: int = 100) -> None:
    """Write the missing splits, with ``train`` and ``val`` images. A ``root`` with a user's files is left unchanged."""
    marker = root / '.generated'
    if root.exists() and any(root.iterdir()) and not marker.exists():
        return
    root.mkdir(parents=True, exist_ok=True)
    marker.touch()
    with FileLock(root / '.lock'):  # every rank calls this function
        for split, image_count in dict(train=train, val=val).items():
            if not (root / 'annotations' / f'{split}.json').exists():
                _write_split(root, split, image_count)


@DATASETS.register_module()
class GeneratedScenes(LabelledImages):
    """A synthetic dataset, which is written to ``data_root`` on first use."""

    METAINFO: dict[str, Any] = dict(
        classes=CLASSES, palette=[(230, 60, 60), (60, 200, 60), (70, 120, 255), (250, 200, 40)]
    )

    def read_annotations(self) -> AnnotationTable:
        if not self.ann_file:
            write_scenes(Path(self.data_root))
        return super().read_annotations()
