"""Training a list of configs with ``tools/train.py`` and tabulating their AP. The accuracy benchmarks share this."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from mmengine.config import Config, DictAction

from . import report

ROOT = Path(__file__).parents[1]


class TrainingRun(NamedTuple):
    """One config, trained on one dataset with one seed."""

    name: str
    build_config: Callable[[], Config]
    dataset: str  # a subdirectory of the DATA argument
    steps: int
    seed: int = 0
    long_side: int | None = None  # if set, the run uses a copy of the dataset whose images are resized to this
    distributed: bool = False

    @property
    def title(self) -> str:
        return f'{self.name} on {self.dataset}, seed {self.seed}'


def _write_resized_dataset(source_root: Path, long_side: int, output_root: Path) -> None:
    """Copy a COCO dataset with resized images, for pipelines that do not resize their input."""
    for directory in ('annotations', 'train', 'val'):
        (output_root / directory).mkdir(parents=True)
    for split in ('train', 'val'):
        content = json.loads((source_root / f'annotations/{split}.json').read_text())
        scales_by_image_id = {}
        for image in content['images']:
            pixels = np.asarray(cv2.imread(str(source_root / split / image['file_name'])), np.uint8)
            height, width = pixels.shape[:2]
            new_width, new_height = (round(side * long_side / max(height, width)) for side in (width, height))
            scales_by_image_id[image['id']] = [new_width / width, new_height / height] * 2
            image.update(width=new_width, height=new_height, file_name=f'{image["id"]}.png')
            resized_pixels = cv2.resize(pixels, (new_width, new_height), interpolation=cv2.INTER_AREA)
            cv2.imwrite(str(output_root / split / image['file_name']), resized_pixels)
        for annotation in content['annotations']:
            scales = scales_by_image_id[annotation['image_id']]
            box = [value * scale for value, scale in zip(annotation['bbox'], scales, strict=True)]
            annotation.update(bbox=box, area=box[2] * box[3])
        (output_root / f'annotations/{split}.json').write_text(json.dumps(content))


def _train_and_score(run: TrainingRun, datasets_root: Path, work_dir: Path, cfg_options: dict[str, Any]) -> float:
    """Train in a subprocess, and return the val AP of the final weights in percent."""
    work_dir.mkdir(parents=True)
    data_root = datasets_root / run.dataset
    if run.long_side:
        _write_resized_dataset(data_root, run.long_side, work_dir / 'data')
        data_root = work_dir / 'data'
    cfg = run.build_config()
    cfg.update(data_root=str(data_root), work_dir=str(work_dir), runner_type='cornernet_mmdet.engine.Runner')
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=run.steps, val_interval=run.steps)
    cfg.train_dataloader.sampler = dict(type='InfiniteSampler')
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=run.steps, save_optimizer=False)
    cfg.log_processor.by_epoch = False
    cfg.merge_from_dict({'randomness.seed': run.seed, **cfg_options})
    config_path = work_dir / 'run.py'
    cfg.dump(config_path)

    command: list[str | Path] = [sys.executable, ROOT / 'tools/train.py', config_path]
    if run.distributed:
        command = ['bash', ROOT / 'tools/dist_train.sh', config_path, '1']
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get('PYTHONPATH')]))
    environment = os.environ | dict(PYTHON=sys.executable, PYTHONPATH=python_path)
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise RuntimeError(f'{run.name} failed:\n{process.stderr[-2000:]}')
    (scalars_path,) = work_dir.glob('*/vis_data/scalars.json')
    return 100 * json.loads(scalars_path.read_text().splitlines()[-1])['coco/bbox_mAP']


def run_benchmark(name: str, description: str | None, runs: Iterable[TrainingRun]) -> None:
    """Parse the command line, train the selected ``runs``, and write ``name.json`` and ``name.md``."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument('data', type=Path, help='the directory that contains the datasets')
    report.add_output_argument(parser)
    parser.add_argument('--runs', type=Path, help="keep the runs' work directories in this new directory")
    parser.add_argument('--only', default='', help='a regular expression that selects runs by "NAME on DATA, seed N"')
    parser.add_argument('--jobs', type=int, default=1, help='the number of concurrent runs')
    parser.add_argument('--cfg-options', nargs='+', action=DictAction, default={}, help='overrides for every config')
    args = parser.parse_args()

    selected_runs = [run for run in runs if re.search(args.only, run.title)]
    aps_by_row: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(args.jobs) as executor:

        def execute_run(run: TrainingRun) -> float:
            work_dir = Path(args.runs or temporary_directory, re.sub(r'\W+', '_', run.title))
            ap = _train_and_score(run, args.data.absolute(), work_dir, args.cfg_options)
            print(f'{run.title}: {ap:.1f}', flush=True)
            return ap

        for run, ap in zip(selected_runs, executor.map(execute_run, selected_runs), strict=True):
            aps_by_row.setdefault(f'{run.name} | {run.dataset} | {run.steps:,}', []).append(ap)
    rows = [
        [row_name, f'{statistics.mean(aps):.1f}', ', '.join(f'{ap:.1f}' for ap in aps)]
        for row_name, aps in aps_by_row.items()
    ]
    table = report.format_table(['Model', 'Data', 'Steps', 'AP', 'By seed'], rows)
    report.save_results(args.out / name, aps_by_row, table)
