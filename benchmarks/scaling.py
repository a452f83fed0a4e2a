"""Measure time and memory at ten times the boxes, classes, pixels and images: ``python -m benchmarks.scaling``."""

import argparse
import contextlib
import ctypes
import io
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from cornernet_mmdet.engine import Runner  # isort: split

import cv2
import numpy as np
import psutil
import torch
from mmengine.config import Config

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.evaluation.evaluator import evaluate_split
from cornernet_mmdet.inference.detector import Detector

from . import report
from .workload import build_plugin_config, generate_photo

_STEPS = 4


class _Workload(NamedTuple):
    """The defaults are COCO's typical box and class counts, at the tiny model's image size."""

    boxes_per_image: int = 8
    class_count: int = 80
    pixel_count: int = 256**2
    image_count: int = 20

    @property
    def image_side(self) -> int:
        return round(self.pixel_count**0.5)

    @property
    def class_names(self) -> list[str]:
        return [f'c{label}' for label in range(self.class_count)]


_WORKLOADS = {
    'baseline': _Workload(),
    'boxes': _Workload(boxes_per_image=80),
    'boxes, 100x': _Workload(boxes_per_image=800),
    'classes': _Workload(class_count=800),
    'pixels': _Workload(pixel_count=10 * 256**2),
    'images': _Workload(image_count=200),
}


def _write_dataset(root: Path, workload: _Workload) -> None:
    rng = np.random.default_rng(0)
    side = workload.image_side
    images = [dict(id=index, file_name=f'{index}.jpg') for index in range(workload.image_count)]
    box_count = workload.image_count * workload.boxes_per_image
    boxes = rng.uniform((0, 0, 0.05, 0.05), (0.7, 0.7, 0.3, 0.3), (box_count, 4)) * side
    annotations = [
        dict(image_id=index // workload.boxes_per_image, category_id=index % workload.class_count, bbox=box)
        for index, box in enumerate(boxes.tolist())
    ]
    categories = [dict(id=label, name=name) for label, name in enumerate(workload.class_names)]
    annotation_text = json.dumps(dict(images=images, annotations=annotations, categories=categories))
    for split in ('train', 'val'):
        (root / split).mkdir()
        # Each image is different, because a val split that duplicates train would be replaced by a holdout.
        for index in range(workload.image_count):
            cv2.imwrite(str(root / split / f'{index}.jpg'), generate_photo(side, side, rng))
        (root / split / 'labels.json').write_text(annotation_text)


def _build_config(root: Path, workload: _Workload, grouping: str) -> Config:
    max_per_img = max(100, workload.boxes_per_image)
    cfg = build_plugin_config('tiny', **{'model.test_cfg.score_thr': 0, 'model.test_cfg.max_per_img': max_per_img})
    cfg.model.bbox_head.grouping = dict(type=f'cornernet_mmdet.{grouping}Grouping')
    cfg.update(data_root=str(root), class_names=workload.class_names, log_level='ERROR')
    cfg.update(work_dir=str(root / 'run'), randomness=dict(seed=0))
    cfg.env_cfg.mp_cfg.mp_start_method = 'spawn'
    size = (workload.image_side, workload.image_side)
    cfg.train_dataloader.dataset.pipeline[2] = dict(type='Resize', scale=size)  # a crop would drop boxes
    cfg.val_dataloader.dataset.pipeline[1].scale = size
    cfg.test_dataloader.dataset.pipeline[1].scale = size
    cfg.train_dataloader.batch_size = 2
    cfg.train_cfg.update(max_iters=_STEPS, val_begin=_STEPS + 1)
    return cfg


def _measure_cost(function: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU seconds of ``function``, and its peak memory in MiB above that at the start. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)  # otherwise the reuse of freed memory would not be counted
    Path('/proc/self/clear_refs').write_text('5')  # resets the peak
    initial_mib = psutil.Process().memory_info().rss / 2**20
    start = time.process_time()
    function()
    seconds = time.process_time() - start
    (peak_kib,) = re.findall(r'VmHWM:\s*(\d+)', Path('/proc/self/status').read_text())
    return seconds, int(peak_kib) / 2**10 - initial_mib


def _measure_workload(workload: _Workload, grouping: str) -> dict[str, tuple[float, float]]:
    """Return :func:`_measure_cost` of training, prediction, validation and ``evaluate``."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        root = Path(directory)
        _write_dataset(root, workload)
        runner = Runner.from_cfg(_build_config(root, workload, grouping))
        runner.train()
        val_batch = next(iter(runner.val_dataloader))
        detector = Detector(root / 'run' / f'iter_{_STEPS}.pth', 'cpu')
        train_batch = runner.train_dataloader.collate_fn([runner.train_dataloader.dataset[index] for index in range(2)])

        def run_training() -> object:
            return [runner.model.train().train_step(train_batch, runner.optim_wrapper) for _ in range(_STEPS)]

        def run_prediction() -> object:
            return [detector.model.test_step(val_batch) for _ in range(_STEPS)]

        def run_evaluation() -> object:
            return evaluate_split(detector, DatasetReader(root, decode=True).read_split('val'))

        return dict(
            training=_measure_cost(run_training),
            prediction=_measure_cost(run_prediction),
            validation=_measure_cost(runner.val_loop.run),
            evaluate=_measure_cost(run_evaluation),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--grouping', choices=['Verifier', 'Embedding', 'Triplet'], default='Verifier')
    parser.add_argument('--only', default='', help='a regular expression that selects rows by name')
    report.add_output_argument(parser)
    args = parser.parse_args()
    results = {}
    rows = []
    for name, workload in _WORKLOADS.items():
        if name == 'baseline' or re.search(args.only, name):
            # Each workload gets a new process, so that it cannot reuse memory that another has freed.
            with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as executor:
                results[name] = executor.submit(_measure_workload, workload, args.grouping).result()
            rows.append([name, *(f'{seconds:.2f} s, {mib:.0f} MiB' for seconds, mib in results[name].values())])
            print(' | '.join(rows[-1]), flush=True)
    report.save_results(args.out / 'scaling', results, report.format_table(['10x', *results['baseline']], rows))


if __name__ == '__main__':
    main()
