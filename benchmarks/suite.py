"""Train our models for the comparison with YOLO, and plot AP against prediction time.

``python -m benchmarks.suite DATA``, where DATA contains the five datasets in COCO's layout. A finished run in
``--runs`` is not repeated, so the same command continues after an interruption.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cornernet_mmdet import Detector
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.checkpoints.checkpoint import Checkpoint
from cornernet_mmdet.engine.hooks.checkpoint_hook import find_latest_checkpoint
from cornernet_mmdet.engine.hooks.spec_hook import VALIDATION_KEY
from cornernet_mmdet.evaluation.evaluator import compute_split_ap

from . import mosaics, report, tradeoff

_DATASETS = ('aquarium', 'bccd', 'construction', 'chess', 'tables')
_SHORT_MINUTES = 6
_MOSAIC_MINUTES = 4
_LONG_MINUTES = 30
_CEILING_MINUTES = 240
_SUBSET_IMAGE_COUNT = 30
_RESULT_FILE = 'result.json'


class _CommandRun(NamedTuple):
    """One invocation of ``cornernet train`` on one thread."""

    model: str
    dataset: str
    minutes: int  # including those of the teacher
    uses_subset: bool = False  # whether only _SUBSET_IMAGE_COUNT training images have labels
    teacher: '_CommandRun | None' = None
    uses_mosaics: bool = False  # whether both splits are composed into photos of 6x6 images

    @property
    def name(self) -> str:
        model = f'{self.model} with a teacher' if self.teacher else self.model
        subset = f', {_SUBSET_IMAGE_COUNT} labeled images' if self.uses_subset else ''
        return f'{model}, {self.minutes} minutes{subset}{", mosaics" if self.uses_mosaics else ""}'

    @property
    def title(self) -> str:
        return f'{self.name} on {self.dataset}'


def _generate_runs() -> Iterator[_CommandRun]:
    for dataset in _DATASETS:
        teacher = _CommandRun('dino', dataset, _SHORT_MINUTES)
        yield teacher
        for uses_mosaics in (False, True):
            yield _CommandRun('mobile', dataset, _MOSAIC_MINUTES, uses_mosaics=uses_mosaics)
        yield _CommandRun('mobile', dataset, _LONG_MINUTES, teacher=teacher)
        for model in ('dino', 'mobile', 'tiny', 'r18'):
            yield _CommandRun(model, dataset, _LONG_MINUTES)
    for dataset in ('aquarium', 'construction'):
        teacher = _CommandRun('dino', dataset, _SHORT_MINUTES, uses_subset=True)
        yield teacher
        yield _CommandRun('mobile', dataset, 2 * _LONG_MINUTES, uses_subset=True, teacher=teacher)
    yield _CommandRun('dino', 'aquarium', _CEILING_MINUTES)


def _write_subset(source_root: Path, image_count: int, output_root: Path) -> None:
    """Write a dataset with a seeded sample of the training images of ``source_root``, and its full val split."""
    content = json.loads((source_root / 'annotations/train.json').read_text())
    images = random.Random(0).sample(sorted(content['images'], key=lambda image: image['file_name']), image_count)
    image_ids = {image['id'] for image in images}
    annotations = [annotation for annotation in content['annotations'] if annotation['image_id'] in image_ids]
    for directory in ('annotations', 'train'):
        (output_root / directory).mkdir(parents=True)
    (output_root / 'annotations/train.json').write_text(
        json.dumps(dict(content, images=images, annotations=annotations))
    )
    for name in ['val', 'annotations/val.json', *(f'train/{image["file_name"]}' for image in images)]:
        (output_root / name).symlink_to(source_root / name)


def _compute_ap(checkpoint_path: Path, data_root: Path) -> float:
    """Return the AP in percent on the full val split."""
    return 100 * compute_split_ap(Detector(checkpoint_path, 'cpu'), DatasetReader(data_root).read_split('val'))


class _Suite:
    """Executes runs, each in a subdirectory of ``runs_root``."""

    def __init__(self, datasets_root: Path, runs_root: Path, seed: int) -> None:
        self.datasets_root = datasets_root.absolute()
        self.runs_root = runs_root.absolute()
        self.seed = seed

    def get_directory(self, run: _CommandRun) -> Path:
        return self.runs_root / re.sub(r'\W+', '_', f'{run.title} seed {self.seed}')

    def read_result(self, run: _CommandRun) -> dict[str, Any] | None:
        path = self.get_directory(run) / _RESULT_FILE
        return json.loads(path.read_text()) if path.exists() else None

    def _build_command(self, run: _CommandRun, data_root: Path, work_dir: Path) -> list[str]:
        minutes = run.minutes - (run.teacher.minutes if run.teacher else 0)
        command = [Path(sys.executable).with_name('cornernet'), 'train', data_root, '--out', work_dir, '--resume']
        command += ['--model', run.model, '--minutes', minutes, '--gpus', 0, '--seed', self.seed]
        if run.teacher:
            command += ['--teacher', self.get_directory(run.teacher) / 'run/best.pth']
            if run.uses_subset:
                command += ['--teacher-images', self.datasets_root / run.dataset / 'train']
        return list(map(str, command))

    def execute_run(self, run: _CommandRun) -> None:
        """Train and score ``run``, unless it has a result. The final weights count, because YOLO's do too."""
        if self.read_result(run):
            return
        directory = self.get_directory(run)
        data_root = self.datasets_root / run.dataset
        if run.uses_subset or run.uses_mosaics:
            shutil.rmtree(directory / 'data', ignore_errors=True)
            if run.uses_subset:
                _write_subset(data_root, _SUBSET_IMAGE_COUNT, directory / 'data')
            else:
                mosaics.write_mosaics(data_root, directory / 'data')
            data_root = directory / 'data'
        command = self._build_command(run, data_root, directory / 'run')
        start_time = time.monotonic()
        process = subprocess.run(command, env=os.environ | dict(OMP_NUM_THREADS='1'), capture_output=True, text=True)
        seconds = time.monotonic() - start_time
        if process.returncode:
            raise RuntimeError(f'{run.title} failed:\n{process.stderr[-2000:]}')
        final = Checkpoint.read(str(find_latest_checkpoint(directory / 'run')))
        best_meta = Checkpoint.read(directory / 'run/best.pth').content['meta']
        is_validated = best_meta['iter'] == final.content['meta']['iter']
        result = dict(
            run=run.name,
            data=run.dataset,
            seconds=seconds,
            steps=final.content['meta']['iter'],
            size=round(final.spec.magnification * final.spec.profile.usual_size[0]) if final.spec.profile else 0,
            ap=100 * best_meta[VALIDATION_KEY]['AP'] if is_validated else _compute_ap(final.path, data_root),
        )
        (directory / _RESULT_FILE).write_text(json.dumps(result))
        print(json.dumps(result), flush=True)


def _plot_tradeoff(suite: _Suite, yolo_python: Path | None, path: Path) -> list[tradeoff.Point]:
    """Time and plot each model that has a long run on every dataset."""
    entries_by_name: dict[str, dict[str, tradeoff.Entry]] = {}
    for run in _generate_runs():
        if run.minutes == _LONG_MINUTES and (result := suite.read_result(run)):
            entry = tradeoff.Entry(suite.get_directory(run) / 'run/best.pth', result['ap'])
            entries_by_name.setdefault(run.name.partition(',')[0], {})[run.dataset] = entry
    complete_entries = {name: entries for name, entries in entries_by_name.items() if len(entries) == len(_DATASETS)}
    if not complete_entries:
        return []
    points = tradeoff.measure_points(complete_entries, suite.datasets_root, yolo_python)
    tradeoff.draw_plot(points, _LONG_MINUTES, path)
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help='the directory that contains the datasets')
    report.add_output_argument(parser)
    parser.add_argument('--runs', type=Path, help='the directory for the runs; by default OUT/suite_runs')
    parser.add_argument('--only', default='', help='a regular expression that selects runs by "RUN on DATA"')
    parser.add_argument('--jobs', type=int, default=1, help='the number of concurrent runs; each needs an idle core')
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument('--peer', type=Path, metavar='PYTHON', help='an interpreter with ultralytics, to time YOLO')
    args = parser.parse_args()
    torch.set_num_threads(1)
    suite = _Suite(args.data, args.runs or args.out / 'suite_runs', args.seed)
    selected_runs = [run for run in _generate_runs() if re.search(args.only, run.title)]
    teachers = [run.teacher for run in selected_runs if run.teacher]
    with ThreadPoolExecutor(args.jobs) as executor:
        for runs in (teachers, selected_runs):
            list(executor.map(suite.execute_run, runs))

    results = list(filter(None, map(suite.read_result, _generate_runs())))
    row_format = '{run}|{data}|{seconds:.0f}|{steps:,}|{size}|{ap:.1f}'
    rows = [row_format.format(**result).split('|') for result in results]
    markdown = report.format_table(['Run', 'Data', 'Seconds', 'Steps', 'Size', 'AP'], rows)
    args.out.mkdir(parents=True, exist_ok=True)
    if points := _plot_tradeoff(suite, args.peer and args.peer.absolute(), args.out / 'tradeoff.svg'):
        point_rows = [[point.name, f'{point.ap:.1f}', f'{point.milliseconds or 0:.0f}'] for point in points]
        markdown += '\n\n' + report.format_table(['Model', 'Mean AP', 'Mean ms per image'], point_rows)
    report.save_results(args.out / 'suite', dict(runs=results, points=[point._asdict() for point in points]), markdown)


if __name__ == '__main__':
    main()
