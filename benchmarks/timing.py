"""Timing training, inference, corner pooling and data loading, for the speed benchmark."""

import copy
import gc
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from mmdet.registry import DATASETS, MODELS, RUNNERS
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.hooks import Hook
from torch import nn

from cornernet_mmdet.models import CornerNet

from .workload import CLASSES, generate_photo

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device('cuda' if HAS_GPU else 'cpu')
#: The time in milliseconds (``ms``), and optionally ``warm_up_s``, ``start_s``, peak GPU memory (``gib``) or ``ap``.
type Measurement = dict[str, float]


class Comparison(NamedTuple):
    """One row of the speed table: two measurements whose ratio is reported."""

    name: str
    measure_baseline: Callable[[], Measurement]
    measure_ours: Callable[[], Measurement]
    round_count: int = 1

    def measure_both(self) -> dict[str, Measurement]:
        """Return each side's fastest measurement. The sides alternate, so that background load affects both."""
        rounds = [(self.measure_baseline(), self.measure_ours()) for _ in range(self.round_count)]
        return {
            side: min(measurements, key=lambda measurement: measurement['ms'])
            for side, measurements in zip(('baseline', 'ours'), zip(*rounds, strict=True), strict=True)
        }


def has_compiled_mmcv() -> bool:
    spec = importlib.util.find_spec('mmcv._ext')
    return spec is not None and spec.loader is not None


def _get_synchronized_time() -> float:
    """Return the time in seconds after all queued GPU work has finished."""
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_median_ms(function: Callable[[], object], repeat_count: int) -> float:
    durations = []
    for _ in range(repeat_count):
        start = _get_synchronized_time()
        function()
        durations.append(_get_synchronized_time() - start)
    return 1000 * statistics.median(durations)


def _reset_gpu_memory() -> None:
    if HAS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _prepare_measurement(cudnn_benchmark: bool) -> None:
    gc.collect()
    torch.backends.cudnn.benchmark = cudnn_benchmark
    _reset_gpu_memory()


class _TimestampHook(Hook):
    """Records the start, the end of warm-up and the end. It synchronizes only then, so steps overlap as usual."""

    def __init__(self, warm_up_steps: int) -> None:
        self.warm_up_steps = warm_up_steps
        self.timestamps: list[float] = []

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if runner.iter == 0:
            self.timestamps.append(_get_synchronized_time())

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if runner.iter + 1 in (self.warm_up_steps, runner.max_iters):
            self.timestamps.append(_get_synchronized_time())
        if runner.iter + 1 == self.warm_up_steps:
            # cuDNN's autotuner tries workspaces as large as the free memory, which training does not require.
            _reset_gpu_memory()


def _copy_config_for_dataset(cfg: Config, data_root: Path) -> Config:
    cfg = copy.deepcopy(cfg)
    cfg.train_dataloader.dataset.update(
        data_root=str(data_root), ann_file='annotations/train.json', data_prefix=dict(img='train/')
    )
    cfg.train_dataloader.dataset.update(metainfo=dict(classes=CLASSES))
    return cfg


def measure_training(cfg: Config, data_root: Path, steps: int, warm_up_steps: int, tuned: bool = False) -> Measurement:
    """Measure the mean time of a training step in the Runner, including JPEG loading.

    Args:
        cfg: The config to train. It is not modified.
        data_root: A dataset from :func:`.workload.write_dataset`.
        steps: The number of timed steps.
        warm_up_steps: The number of steps before those.
        tuned: Whether to enable bf16, channels-last and cuDNN autotuning, for an MMDetection model.
    """
    cfg = _copy_config_for_dataset(cfg, data_root)
    _prepare_measurement(cudnn_benchmark=tuned)
    for split in ('val', 'test'):
        cfg.update({f'{split}_{section}': None for section in ('cfg', 'dataloader', 'evaluator')})
    cfg.default_hooks.checkpoint = None
    cfg.train_dataloader.sampler = dict(type='InfiniteSampler')
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=warm_up_steps + steps)
    cfg.update(log_level='ERROR', randomness=dict(seed=0))
    if tuned:
        cfg.optim_wrapper.update(type='AmpOptimWrapper', dtype='bfloat16', loss_scale=dict(enabled=False))
    hook = _TimestampHook(warm_up_steps)
    with tempfile.TemporaryDirectory() as work_dir:
        cfg.work_dir = work_dir
        cfg.visualizer.name = work_dir  # mmengine reuses a visualizer of the same name
        runner = RUNNERS.build(cfg)
        if tuned:
            runner.model.to(memory_format=torch.channels_last)
        runner.register_hook(hook, 'LOWEST')
        runner.train()
    start, warm_up_end, end = hook.timestamps
    measurement = dict(ms=1000 * (end - warm_up_end) / steps, warm_up_s=warm_up_end - start)
    if HAS_GPU:
        measurement['gib'] = torch.cuda.max_memory_reserved() / 2**30
    return measurement


class InferenceTimer:
    """Times a model from the test pipeline's output in host memory to boxes.

    For MMDetection's CornerNet, NMS is included only if mmcv's compiled ops are installed.

    Args:
        cfg: The config of the model and its test pipeline.
        tuned: Whether to enable bf16, channels-last and cuDNN autotuning, for an MMDetection model.
    """

    def __init__(self, cfg: Config, tuned: bool = False) -> None:
        _prepare_measurement(cudnn_benchmark=tuned)
        self.model: Any = MODELS.build(cfg.model)
        self.model.init_weights()
        self.model.to(DEVICE).eval()
        self.tuned = tuned
        self.cudnn_benchmark = tuned or cfg.env_cfg.cudnn_benchmark
        if tuned:
            self.model.to(memory_format=torch.channels_last)
        load_transform, *transforms = cfg.test_dataloader.dataset.pipeline
        transforms = [transform for transform in transforms if transform['type'] not in ('LoadAnnotations', 'Resize')]
        self.pipeline = Compose([dict(load_transform, type='LoadImageFromNDArray'), *transforms])

    def _predict_batch(self, batch: dict[str, Any]) -> Any:
        if isinstance(self.model, CornerNet):
            return self.model.test_step(batch)
        data = self.model.data_preprocessor(batch)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.tuned):
            head_outputs = self.model(data['inputs'])
        last_level_maps = [[level.float().contiguous() for level in levels[-1:]] for levels in head_outputs]
        metas = [sample.metainfo for sample in data['data_samples']]
        return self.model.bbox_head.predict_by_feat(*last_level_maps, metas, rescale=True, with_nms=has_compiled_mmcv())

    @torch.no_grad()
    def measure_batches(self, sizes: Sequence[tuple[int, int]], batch_size: int, repeat_count: int) -> Measurement:
        """Measure the median time per batch of a pass over one batch for each (width, height) in ``sizes``."""
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        rng = np.random.default_rng(0)
        batches = [
            pseudo_collate([self.pipeline(dict(img=generate_photo(*size, rng), img_id=0)) for _ in range(batch_size)])
            for size in sizes
        ]

        def predict_all_batches() -> None:
            for batch in batches:
                self._predict_batch(batch)

        start = _get_synchronized_time()
        for _ in range(2 if HAS_GPU else 1):
            predict_all_batches()
        warm_up_seconds = _get_synchronized_time() - start
        return dict(warm_up_s=warm_up_seconds, ms=measure_median_ms(predict_all_batches, repeat_count) / len(batches))


def measure_pooling(
    build_pool: Callable[[str], nn.Module], memory_format: torch.memory_format, use_cuda_graph: bool
) -> Measurement:
    """Measure corner pooling, forward and backward in all four directions, on 6x128x128x128 maps; in bf16 on a GPU.

    Args:
        build_pool: Takes a direction and returns the pooling module.
        memory_format: The memory format of the input.
        use_cuda_graph: Whether to time a CUDA graph replay, as in training, which excludes Python overhead.
    """
    features = torch.randn(6, 128, 128, 128, device=DEVICE, dtype=torch.bfloat16 if HAS_GPU else torch.float32)
    features = features.contiguous(memory_format=memory_format)
    pools = [build_pool(direction) for direction in ('top', 'bottom', 'left', 'right')]
    output_grads = [torch.randn_like(features)] * 4

    def run_forward_backward() -> None:
        inputs = [features.detach().requires_grad_() for _ in pools]
        torch.autograd.grad([pool(x) for pool, x in zip(pools, inputs, strict=True)], inputs, output_grads)

    run_forward_backward()
    if not use_cuda_graph:
        return dict(ms=measure_median_ms(run_forward_backward, 30 if HAS_GPU else 3))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_forward_backward()
    return dict(ms=measure_median_ms(graph.replay, 30))


def measure_loading(cfg: Config, data_root: Path, image_count: int = 200) -> Measurement:
    """Measure the time per image of the training pipeline, on one core."""
    dataset = DATASETS.build(_copy_config_for_dataset(cfg, data_root).train_dataloader.dataset)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    total_ms = measure_median_ms(lambda: [dataset[index] for index in range(image_count)], 3)
    torch.set_num_threads(thread_count)
    return dict(ms=total_ms / image_count)
