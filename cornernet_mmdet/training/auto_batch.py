"""Choose the batch size from the GPU's memory and the size of the dataset."""

import torch
from mmengine.config import Config

from ..data.size_config import get_crop_size
from ..models.backbones.dinov2 import estimate_training_memory
from ..utils.config_search import get_type_name
from .provenance import fill_defaults

# Without preset.bytes_per_pixel, the large batch size applies from this many training images, if the GPU has
# preset.large_batch_gib of memory.
_LARGE_BATCH_MIN_IMAGES = 5000
_LARGE_BATCH_SIZE = 16
_BATCH_SIZES = (2, 4, 8, 16, 32)
# A run plans for at most this much memory, so that it behaves the same on most GPUs.
_MAX_MEMORY_GIB = 8
# The remainder is for CUDA's context, temporary tensors and fragmentation.
_USABLE_MEMORY_FRACTION = 0.7
_MIN_STEPS_PER_EPOCH = 8


def _fit_batch_to_memory(cfg: Config, crop_size: int, memory_gib: float) -> int:
    """Return the largest of ``_BATCH_SIZES`` whose training step is estimated to fit in ``memory_gib``."""
    available_bytes = _USABLE_MEMORY_FRACTION * min(memory_gib, _MAX_MEMORY_GIB) * 2**30
    bytes_per_pixel = cfg.preset.bytes_per_pixel
    if get_type_name(cfg.model.backbone) == 'DinoV2':
        weight_bytes, transformer_bytes_per_pixel = estimate_training_memory(**cfg.model.backbone)
        available_bytes -= weight_bytes
        bytes_per_pixel += transformer_bytes_per_pixel
    max_batch_size = available_bytes / (bytes_per_pixel * crop_size**2)
    return max((size for size in _BATCH_SIZES if size <= max_batch_size), default=_BATCH_SIZES[0])


def fill_batch_size(cfg: Config, image_count: int, gpu_count: int) -> None:
    """Adapt the batch size, and the backbone's activation checkpointing, to the GPU memory and the dataset size."""
    gpu_memory_gib = torch.cuda.get_device_properties(0).total_memory / 2**30 if gpu_count else 0
    low_memory_cfg = cfg.preset.get('low_memory')
    if low_memory_cfg and gpu_memory_gib < low_memory_cfg.below_gib:
        fill_defaults(cfg.train_dataloader, batch_size=low_memory_cfg.batch_size)
        if str(cfg.model.backbone.type).endswith('HourglassNet'):
            fill_defaults(cfg.model.backbone, with_cp=gpu_count > 0)
    elif 'bytes_per_pixel' in cfg.preset:
        if gpu_count and (crop_size := get_crop_size(cfg)):
            # A small dataset does not raise the preset's batch size, because its images would repeat within a batch.
            max_useful_size = max(image_count // (_MIN_STEPS_PER_EPOCH * gpu_count), cfg.train_dataloader.batch_size)
            batch_size = min(_fit_batch_to_memory(cfg, crop_size, gpu_memory_gib), max_useful_size)
            fill_defaults(cfg.train_dataloader, batch_size=batch_size)
    elif image_count >= _LARGE_BATCH_MIN_IMAGES and gpu_memory_gib >= cfg.preset.large_batch_gib:
        fill_defaults(cfg.train_dataloader, batch_size=_LARGE_BATCH_SIZE)
