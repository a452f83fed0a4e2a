"""Compare the loading of a COCO-sized annotation file with ``CocoDataset``: ``python -m benchmarks.reading``."""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np

import cornernet_mmdet  # noqa: F401  (makes mmdet.datasets importable with mmcv-lite)

from . import report

_IMAGE_COUNT = 118_000
_BOX_COUNT = 860_000
_CLASSES = [f'class {label}' for label in range(80)]
# File systems limit the number of hard links to one file.
_LINKS_PER_FILE = 10_000


def _write_dataset(root: Path) -> None:
    """Write boxes with a 24-point polygon each, as in COCO. The images are hard links to a few small files."""
    rng = np.random.default_rng(0)
    (root / 'train').mkdir()
    for image_id in range(_IMAGE_COUNT):
        link_target = root / f'{image_id // _LINKS_PER_FILE}.jpg'
        if image_id % _LINKS_PER_FILE == 0:
            cv2.imwrite(str(link_target), np.zeros((480, 640, 3), np.uint8))
        os.link(link_target, root / 'train' / f'{image_id}.jpg')
    segmentation = [rng.uniform(0, 480, 48).round(2).tolist()]
    image_ids = rng.integers(_IMAGE_COUNT, size=_BOX_COUNT).tolist()
    boxes = rng.uniform(2, 240, (_BOX_COUNT, 4)).round(2).tolist()
    annotations = [
        dict(
            id=index,
            image_id=image_id,
            category_id=index % len(_CLASSES),
            bbox=box,
            area=box[2] * box[3],
            iscrowd=0,
            segmentation=segmentation,
        )
        for index, (image_id, box) in enumerate(zip(image_ids, boxes, strict=True))
    ]
    images = [dict(id=image_id, file_name=f'{image_id}.jpg', width=640, height=480) for image_id in range(_IMAGE_COUNT)]
    categories = [dict(id=label, name=name) for label, name in enumerate(_CLASSES)]
    (root / 'train.json').write_text(json.dumps(dict(images=images, annotations=annotations, categories=categories)))


def _measure_loading(root: Path, implementation: str) -> list[float]:
    """Return the seconds that it takes to build the dataset, and the peak memory of the process in GiB."""
    from mmdet.datasets import CocoDataset

    from cornernet_mmdet.data import LabelledImages

    dataset_class = LabelledImages if implementation == 'ours' else CocoDataset
    start = time.perf_counter()
    dataset = dataset_class(
        data_root=str(root), ann_file='train.json', data_prefix=dict(img='train'), metainfo=dict(classes=_CLASSES)
    )
    assert len(dataset) == _IMAGE_COUNT
    return [time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # Each task gets a new process, so that its peak memory is its own.
    executor = ProcessPoolExecutor(1, multiprocessing.get_context('spawn'), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as directory, executor:
        root = Path(directory)
        executor.submit(_write_dataset, root).result()
        results = {name: executor.submit(_measure_loading, root, name).result() for name in ('mmdet', 'ours')}
    rows = [[name, *(f'{value:.1f}' for value in values)] for name, values in results.items()]
    table = report.format_table(['Reader', 'Seconds', 'Peak GiB'], rows)
    print(table)
    report.save_results(report.DEFAULT_OUTPUT_DIRECTORY / 'reading', results, table)


if __name__ == '__main__':
    main()
