"""Writing a tiled run's training images as blocks before its first step, and deleting them after its last."""

import contextlib
import math
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mmengine import dist
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...data import LabelledImages, LoadBlockImage
from ...data.block_cache import BLOCK_DIRECTORY
from ...data.dataset import find_labelled_datasets
from ...utils.cpu_count import count_usable_cores
from ...utils.errors import InputError
from ...utils.logging import track_progress

# Each thread holds one decoded image.
_MAX_THREADS = 4
# A timed run spends at most this fraction of its time here. The remaining images are written when a crop needs them.
_MAX_TIME_FRACTION = 0.15


class BlockCacheHook(Hook):
    """Fills the directory of ``LoadBlockImage``, so that no step decodes a whole image."""

    def before_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        if loop.iter >= loop.max_iters:
            return
        deadline = time.monotonic() + _MAX_TIME_FRACTION * getattr(loop, 'total_seconds', math.inf)
        for dataset in find_labelled_datasets(runner.train_dataloader.dataset):
            if any(isinstance(transform, LoadBlockImage) for transform in dataset.pipeline.transforms):
                _write_blocks(dataset, dataset.list_image_indices()[runner.rank :: runner.world_size], deadline)

    def after_train(self, runner: Runner) -> None:
        if dist.is_main_process():
            shutil.rmtree(Path(runner.work_dir, BLOCK_DIRECTORY), ignore_errors=True)


def _write_blocks(dataset: LabelledImages, indices: list[int], deadline: float) -> None:
    def write_image(index: int) -> None:
        if time.monotonic() < deadline:
            with contextlib.suppress(InputError, FileNotFoundError):  # the step that needs this image reports it
                dataset.pipeline.transforms[0](dataset.get_data_info(index))

    with ThreadPoolExecutor(min(count_usable_cores(), _MAX_THREADS)) as executor:
        for _ in zip(track_progress(indices, 'Preparing images'), executor.map(write_image, indices), strict=True):
            pass
