"""Run a detector on NumPy images. ``Detector`` and the validation of a tiled model share these functions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.structures import SampleList
from mmengine.structures import InstanceData
from numpy.typing import NDArray

from ...spec import Tiling
from ...tiling.pyramid import detect_in_tiles
from ...utils.box_predictions import BoxPredictions
from ..utils.data_samples import make_data_sample

# Batching amortizes the overhead per call. On a CPU, cache misses cancel that gain in larger batches.
_MAX_BATCH_SIZE = 8
_MAX_CPU_BATCH_PIXELS = 700_000
_MAX_GPU_BATCH_PIXELS = 2_500_000


def choose_batch_size(model: Any, pixel_count: float) -> int:
    """Return the number of images with ``pixel_count`` network input pixels to run at once."""
    max_pixel_count = _MAX_GPU_BATCH_PIXELS if model.data_preprocessor.mean.is_cuda else _MAX_CPU_BATCH_PIXELS
    return int(min(max(max_pixel_count // pixel_count, 1), _MAX_BATCH_SIZE))


def preprocess_arrays(model: Any, images: Sequence[NDArray[np.uint8]], original_size: Sequence[int]) -> dict[str, Any]:
    """Normalize and pad BGR ``images`` ``[H, W, 3]`` that were resized from ``original_size`` (height, width)."""
    samples = [make_data_sample(original_size, pixels.shape[:2]) for pixels in images]
    # Normalization is three times as fast in contiguous NCHW layout.
    inputs = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()
    return model.data_preprocessor(dict(inputs=inputs, data_samples=samples))


def detect_batch(model: Any, batch: dict[str, Any], **options: Any) -> tuple[list[BoxPredictions], list[float]]:
    """Return each image's boxes and corner cutoff. ``options`` are those of ``CornerNet.detect``."""
    padded = model.detect(batch['inputs'], batch['data_samples'], **options)
    padded_views = map(BoxPredictions, *(field.cpu().numpy() for field in padded[:3]))
    return [view.select(view.scores >= 0) for view in padded_views], padded.cutoff[:, 0].tolist()


def predict_in_tiles(model: Any, data: dict[str, Any], tiling: Tiling) -> SampleList:
    """Predict a batch from a test pipeline, and return its data samples with ``pred_instances``."""

    def detect_tiles(tiles: Sequence[NDArray[np.uint8]]) -> list[BoxPredictions]:
        size = tiles[0].shape[:2]
        chunks = itertools.batched(tiles, choose_batch_size(model, math.prod(size)))
        return [view for chunk in chunks for view in detect_batch(model, preprocess_arrays(model, chunk, size))[0]]

    instances = []
    for image, sample in zip(data['inputs'], data['data_samples'], strict=True):
        if tuple(image.shape[1:]) != tuple(sample.get('ori_shape', image.shape[1:])[:2]):
            raise ValueError(
                f'With model.tiling, the test pipeline must keep the image size {sample.ori_shape}, got '
                f'{tuple(image.shape[1:])}. Remove its Resize, or set model.tiling=None.'
            )
        pixels = image.expand(3, -1, -1).permute(1, 2, 0).to('cpu', torch.uint8).contiguous().numpy()
        boxes, scores, labels = map(torch.from_numpy, detect_in_tiles(pixels, tiling, detect_tiles))
        instances.append(InstanceData(bboxes=boxes, scores=scores, labels=labels))
    return model.add_pred_to_datasample(data['data_samples'], instances)
