"""Helpers that write and read datasets in the export formats of annotation tools."""

import json
import os
from pathlib import Path

from PIL import ExifTags, Image

from cornernet_mmdet.annotations.dataset_reader import DatasetReader

from ..dataset_writers import write_file

EXPORTS = Path(__file__).with_name('exports')


def write_image(path: Path, stored_size=(200, 100), orientation=1) -> None:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new('L', stored_size).save(path, exif=exif)


def write_export(root: Path, files: dict, image_names=('a.jpg',), stored_size=(200, 100), orientation=1) -> Path:
    """Write a dataset and return ``root``. A value of ``files`` is text, a file to copy, or content for JSON."""
    for name in image_names:
        write_image(root / name, stored_size, orientation)
    for name, content in files.items():
        if isinstance(content, Path):
            content = content.read_text()
        write_file(root / name, content if isinstance(content, str) else json.dumps(content))
    return root


def read_boxes_by_image(root: Path, split='train', **options) -> dict[str, list[tuple]]:
    """Return the class name and corners of each box, by the image's path relative to ``root``."""
    table = DatasetReader(root, **options).read_full_split(split)
    table.raise_errors()
    boxes_by_image = {os.path.relpath(path, root): [] for path in table.paths}
    for index, label, box in zip(table.image_indices, table.labels, table.boxes.tolist(), strict=True):
        boxes_by_image[os.path.relpath(table.paths[index], root)].append((table.classes[label], *box))
    return boxes_by_image


def make_coco(images: list[dict], annotations: list[dict] | None = None) -> dict:
    """Return the content of a COCO file. Image ids start at 0. By default, each image has one box."""
    if annotations is None:
        annotations = [dict(image_id=index, bbox=[40, 20, 40, 40]) for index in range(len(images))]
    return dict(
        images=[dict(image, id=index) for index, image in enumerate(images)],
        annotations=[dict(image_id=0, category_id=1) | annotation for annotation in annotations],
        categories=[dict(id=1, name='x')],
    )


def make_result(value: dict | None = None, **fields) -> dict:
    """Return a Label Studio result. The default value is the box 40, 20, 80, 60 of a 200x100 image."""
    value = value or dict(x=20, y=20, width=20, height=40, rectanglelabels=['x'])
    return dict(original_width=200, original_height=100, from_name='label', to_name='image', value=value) | fields


def make_task(data: dict, *results: dict, **fields) -> dict:
    """Return a Label Studio task with one annotation."""
    return dict(data=data, annotations=[dict(result=list(results))]) | fields


def make_cvat_image(name: str, shapes='<box label="x" xtl="40" ytl="20" xbr="80" ybr="60"/>', attributes='') -> str:
    return f'<image name="{name}" width="200" height="100" {attributes}>{shapes}</image>'


def make_cvat_track(frame=0, label='x', attributes='') -> str:
    box = f'<box frame="{frame}" outside="0" xtl="40" ytl="20" xbr="80" ybr="60"/>'
    return f'<track label="{label}" {attributes}>{box}</track>'


def make_cvat(*elements: str) -> str:
    return f'<annotations>{"".join(elements)}</annotations>'


def make_labelme(image_path: str, shapes: list[dict] | None = None, **fields) -> dict:
    shapes = shapes or [dict(label='x', shape_type='rectangle', points=[[40, 20], [80, 60]])]
    return dict(imagePath=image_path, shapes=shapes, **fields)
