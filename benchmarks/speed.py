"""Measure every speed figure, each as a ratio within one run: ``python -m benchmarks.speed COCO_BOXES.json``.

The baseline is MMDetection's CornerNet, unless a row names another.
"""

import argparse
import contextlib
import functools
import io
import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cornernet_mmdet  # isort: split

import torch
from mmcv.ops import CornerPool as MmcvCornerPool
from mmengine.config import Config
from mmengine.registry import init_default_scope

from cornernet_mmdet.checkpoints.checkpoint import Checkpoint

from . import fast_paths, report, timing
from .prediction import PredictionBenchmark
from .timing import HAS_GPU, Comparison, InferenceTimer, Measurement
from .validation import ValidationBenchmark
from .workload import build_mmdet_cornernet_config, build_plugin_config, replace_crop_with_resize, write_dataset

# The (width, height) of each batch.
type _ImageSizes = tuple[tuple[int, int], ...]

_SQUARE_SIZES = ((511, 511),)
_LARGE_SIZES = ((1023, 1023),)
_MIXED_SIZES = ((640, 480), (427, 640), (500, 375), (612, 612))
_HEADER = ('Work', 'Baseline, ms', 'Ours, ms', 'Ratio', 'Warm-up, s', 'Peak GiB')

# Below, `variant` is 'ours', 'mmdet', or 'tuned' for MMDetection's model with bf16, channels-last and cuDNN autotuning.


def _build_config(variant: str, preset: str) -> Config:
    return build_plugin_config(preset) if variant == 'ours' else build_mmdet_cornernet_config(preset)


def _measure_loading(variant: str, data_root: Path) -> Measurement:
    return timing.measure_loading(_build_config(variant, 'hg104'), data_root)


def _measure_pooling(variant: str, memory_format: torch.memory_format, use_cuda_graph: bool) -> Measurement:
    pool_class = cornernet_mmdet.ops.CornerPool if variant == 'ours' else MmcvCornerPool
    return timing.measure_pooling(pool_class, memory_format, use_cuda_graph)


@functools.lru_cache(maxsize=2)
def _get_inference_timer(variant: str, preset: str) -> InferenceTimer:
    return InferenceTimer(_build_config(variant, preset), tuned=variant == 'tuned')


@functools.cache
def _measure_inference(variant: str, preset: str, sizes: _ImageSizes, batch_size: int) -> Measurement:
    repeat_count = 15 if HAS_GPU or preset == 'tiny' else 3
    return _get_inference_timer(variant, preset).measure_batches(sizes, batch_size, repeat_count)


@functools.cache
def _measure_training(variant: str, preset: str, data_root: Path, is_crowded: bool = False) -> Measurement:
    cfg = _build_config(variant, preset)
    if is_crowded:
        replace_crop_with_resize(cfg)
    if not HAS_GPU:
        steps, warm_up_steps = (10, 3) if preset == 'tiny' else (2, 1)
        cfg.train_dataloader.update(num_workers=0, persistent_workers=False, batch_size=6 if preset == 'tiny' else 1)
    elif variant == 'ours':
        steps, warm_up_steps = 60, 12
    elif is_crowded:
        steps, warm_up_steps = 8, 2
    else:
        steps, warm_up_steps = 15, 4
    return timing.measure_training(cfg, data_root, steps, warm_up_steps, tuned=variant == 'tuned')


def _compare_variants(
    name: str, measure: Callable[..., Measurement], *args: object, baseline: str = 'mmdet'
) -> Comparison:
    """Compare ``measure(baseline, *args)`` with ``measure('ours', *args)``."""
    return Comparison(name, functools.partial(measure, baseline, *args), functools.partial(measure, 'ours', *args))


def _compare_presets(name: str, measure: Callable[..., Measurement], preset: str, *args: object) -> Comparison:
    """Compare our ``hg104`` preset, as the baseline, with our ``preset``."""
    return Comparison(
        name, functools.partial(measure, 'ours', 'hg104', *args), functools.partial(measure, 'ours', preset, *args)
    )


def _generate_model_comparisons(data_root: Path, crowded_root: Path) -> Iterator[Comparison]:
    """Yield comparisons of the same model consecutively, so that each model is built only once."""
    yield _compare_variants('data pipeline, one image on one core', _measure_loading, data_root)
    for format_name, memory_format in (('channels-last', torch.channels_last), ('NCHW', torch.contiguous_format)):
        yield _compare_variants(f'pooling, {format_name}, called from Python', _measure_pooling, memory_format, False)
        if HAS_GPU:
            yield _compare_variants(f'pooling, {format_name}, in a CUDA graph', _measure_pooling, memory_format, True)

    batch_sizes = (1, 8) if HAS_GPU else (1,)
    for batch_size in batch_sizes:
        name = f'inference, batch {batch_size}'
        yield _compare_variants(name, _measure_inference, 'hg104', _SQUARE_SIZES, batch_size)
    if HAS_GPU:
        yield _compare_variants('inference, mixed sizes', _measure_inference, 'hg104', _MIXED_SIZES, 1)
        yield _compare_variants('inference, 1,023 px', _measure_inference, 'hg104', _LARGE_SIZES, 1)
    for batch_size in batch_sizes:
        name = f'inference, batch {batch_size}: verifier against embedding'
        yield _compare_presets(name, _measure_inference, 'hg104_verified', _SQUARE_SIZES, batch_size)
    yield _compare_variants('inference, tiny, 320x240', _measure_inference, 'tiny', ((320, 240),), 1)
    yield _compare_variants('inference, r18, 640x480', _measure_inference, 'r18', ((640, 480),), 1)
    _get_inference_timer.cache_clear()

    yield _compare_variants('training', _measure_training, 'hg104', data_root)
    yield _compare_presets('training: verifier against embedding', _measure_training, 'hg104_verified', data_root)
    if HAS_GPU:
        yield _compare_variants('training, 100 boxes an image', _measure_training, 'hg104', crowded_root, True)
        yield _compare_presets('training, 6 GiB config (a third of a step)', _measure_training, 'hg104_6gb', data_root)
        name = 'training: against tuned mmdet'
        yield _compare_variants(name, _measure_training, 'hg104', data_root, baseline='tuned')
        for batch_size in batch_sizes:
            name = f'inference, batch {batch_size}: against tuned mmdet'
            yield _compare_variants(name, _measure_inference, 'hg104', _SQUARE_SIZES, batch_size, baseline='tuned')
        _get_inference_timer.cache_clear()
    yield _compare_variants('training, tiny', _measure_training, 'tiny', data_root)
    yield _compare_variants('training, r18', _measure_training, 'r18', data_root)


def _prepare_comparisons(args: argparse.Namespace, directory: Path) -> Iterator[Comparison]:
    """Write the inputs to ``directory``, and return all comparisons that ``args`` and this machine allow."""
    data_root = directory / 'typical'
    crowded_root = directory / 'crowded'
    write_dataset(data_root, args.coco_boxes, 480)
    write_dataset(crowded_root, args.coco_boxes, 480, boxes_per_image=100)
    groups: list[Iterable[Comparison]] = [_generate_model_comparisons(data_root, crowded_root)]
    if HAS_GPU:
        groups.append(fast_paths.generate_gpu_comparisons(data_root))
    else:
        groups.append(fast_paths.generate_cpu_comparisons(data_root))
    groups.append([ValidationBenchmark(args.coco_boxes).build_comparison()])
    if args.trained:
        *checkpoint_paths, trained_data_root = args.trained
        checkpoints = {str(Checkpoint.read(path).spec.preset): path for path in checkpoint_paths}
        yolo_python = args.peer.absolute() if args.peer else None
        benchmark = PredictionBenchmark(checkpoints, trained_data_root, yolo_python, directory)
        groups.append(benchmark.generate_comparisons())
    return itertools.chain(*groups)


def _format_row(name: str, measurements: dict[str, Measurement]) -> list[str]:
    def format_both(key: str) -> str:
        if key not in measurements['ours']:
            return ''
        return f'{measurements["baseline"][key]:.1f} / {measurements["ours"][key]:.1f}'

    baseline_ms = measurements['baseline']['ms']
    our_ms = measurements['ours']['ms']
    start_seconds = measurements['ours'].get('start_s')
    warm_up = format_both('warm_up_s') if start_seconds is None else f'{start_seconds:.1f}'
    return [name, f'{baseline_ms:.2f}', f'{our_ms:.2f}', f'{baseline_ms / our_ms:.2f}x', warm_up, format_both('gib')]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('coco_boxes', type=Path, help='a COCO annotation file to sample box counts and shapes from')
    report.add_output_argument(parser)
    parser.add_argument('--only', default='', help='a regular expression that selects rows by name')
    parser.add_argument(
        '--trained',
        nargs='+',
        type=Path,
        metavar='PATH',
        help='checkpoints of mobile, tiny or dino, then their dataset',
    )
    parser.add_argument(
        '--peer', type=Path, metavar='PYTHON', help='the interpreter of an environment with ultralytics and onnxruntime'
    )
    args = parser.parse_args()
    if args.peer and not args.trained:
        parser.error('--peer requires --trained')
    init_default_scope('mmdet')
    cornernet_mmdet.compat.keep_freed_memory()  # as our commands do; it also speeds up MMDetection's model
    footnote = f"MMDetection's inference {'includes' if timing.has_compiled_mmcv() else 'excludes'} NMS."
    results: dict[str, dict[str, Measurement]] = {}
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for comparison in _prepare_comparisons(args, Path(directory)):
            if not re.search(args.only, comparison.name):
                continue
            with contextlib.redirect_stdout(io.StringIO()):
                results[comparison.name] = comparison.measure_both()
            rows.append(_format_row(comparison.name, results[comparison.name]))
            print(' | '.join(rows[-1]), flush=True)
            report.save_results(args.out / 'speed', results, f'{report.format_table(_HEADER, rows)}\n\n{footnote}')


if __name__ == '__main__':
    main()
