"""The cost of large photos: a training step against the same content in small files, and tiles against the network.

``python -m benchmarks.large_photos DATASET``. Times are CPU seconds of one thread.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import torch
from mmengine.hooks import Hook

from cornernet_mmdet import Detector
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.engine import Runner
from cornernet_mmdet.image_io.decoding import read_image
from cornernet_mmdet.training.config_builder import build_training_config
from cornernet_mmdet.training.options import TrainOptions

from . import mosaics, report

# With images of 640x480, this gives photos of 20 megapixels.
_GRID_SIDE = 8
_STEP_COUNT = 60
_NETWORK_REPEATS = 8


class _StepTimer(Hook):
    """Records the time between steps, which includes loading their crops."""

    def __init__(self) -> None:
        self.end_times: list[float] = []

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.end_times.append(time.process_time())


def _measure_step_seconds(data_root: Path, model: str, work_dir: Path) -> float:
    """Return the mean time of the later steps of a short run, which starts with all images in its cache."""
    options = TrainOptions(model, gpus=0, seed=0, set=[f'train_cfg.max_iters={_STEP_COUNT}'])
    cfg = build_training_config(DatasetReader(data_root), options)
    cfg.update(work_dir=str(work_dir), log_level='ERROR', val_cfg=None, val_evaluator=None)
    cfg.update(test_dataloader=cfg.pop('val_dataloader'), visualizer=dict(cfg.visualizer, name=str(work_dir)))
    cfg.default_hooks.checkpoint.update(save_best=None, interval=_STEP_COUNT)
    runner = Runner.from_cfg(cfg)
    timer = _StepTimer()
    runner.register_hook(timer, 'HIGHEST')
    if not cfg.model.get('tiling'):
        list(runner.train_dataloader.dataset)
    runner.train()
    return (timer.end_times[-1] - timer.end_times[9]) / (_STEP_COUNT - 10)


def _measure_tile_overhead(checkpoint: Path, photo_path: str) -> float:
    """Return the time of tiled prediction, divided by that of single tiles with as many pixels as the photo."""
    detector = Detector(checkpoint, 'cpu')
    tiling = detector.spec.tiling
    assert tiling is not None
    photo = read_image(photo_path)
    tile = photo[: tiling.size, : tiling.size]
    durations = []
    for _ in range(_NETWORK_REPEATS):
        start_time = time.process_time()
        detector.predict_untiled([tile], None, 1)
        durations.append(time.process_time() - start_time)
    start_time = time.process_time()
    detector(photo)
    tiled_seconds = time.process_time() - start_time
    return tiled_seconds / (statistics.median(durations) * photo.size * tiling.magnification**2 / tile.size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help='a dataset of small images')
    parser.add_argument('--model', default='tiny', help='the preset; the fastest shows the overheads best')
    report.add_output_argument(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        mosaics.write_mosaics(args.data, directory / 'data', _GRID_SIDE)
        small_seconds = _measure_step_seconds(args.data, args.model, directory / 'small')
        large_seconds = _measure_step_seconds(directory / 'data', args.model, directory / 'large')
        photo_path = DatasetReader(directory / 'data').read_split('val').paths[0]
        tile_ratio = _measure_tile_overhead(directory / f'large/iter_{_STEP_COUNT}.pth', photo_path)
    ratios = {'Step, against small files': large_seconds / small_seconds, 'Tiles, against the network': tile_ratio}
    markdown = report.format_table(['Time', 'Ratio'], [[name, f'{ratio:.2f}'] for name, ratio in ratios.items()])
    print(markdown)
    report.save_results(args.out / 'large_photos', ratios, markdown)


if __name__ == '__main__':
    main()
