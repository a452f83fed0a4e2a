"""Helpers for datasets whose images have distinct, photo-like content."""

import json

import cv2
import numpy as np
from PIL import Image

from ..dataset_writers import make_coco_dict, write_file


def make_photo(seed, size=(160, 120)):
    """Return an image of smooth color regions with fine texture."""
    rng = np.random.default_rng(seed)
    regions = cv2.resize(rng.integers(40, 216, (6, 8, 3), np.uint8), size, interpolation=cv2.INTER_CUBIC)
    return Image.fromarray((regions + rng.normal(0, 4, (*size[::-1], 1))).clip(0, 255).astype(np.uint8))


def save_image(image, path, **options):
    """Save ``image``, creating its directory, and return the path as a string."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return str(path)


def write_annotations(root, split, file_name=None, class_names=('disc',)):
    """Write a COCO file with one box on each image of ``root/split``."""
    images = {path.name: ((0, 0), [(class_names[0], 2, 2, 20, 20)]) for path in sorted((root / split).iterdir())}
    write_file(root / 'annotations' / (file_name or f'{split}.json'), json.dumps(make_coco_dict(images, class_names)))


def write_photo_split(root, split, seeds, **options):
    """Write one JPEG for each seed, and their annotations."""
    for seed in seeds:
        save_image(make_photo(seed), root / split / f'{seed}.jpg', **options)
    write_annotations(root, split)
