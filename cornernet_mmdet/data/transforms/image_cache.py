"""Cache training images in memory or on disk, at the resolution that their crops need."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from ...image_io.decoding import read_image
from ...registry import TRANSFORMS
from ...spec import PixelRange, compute_resized_shape
from ..block_cache import BlockImage


@TRANSFORMS.register_module()
class LoadCachedImage(BaseTransform):
    """Loads images through a cache, because decoding a large image takes longer than training on a crop of it.

    An image is downscaled whether or not it is cached, so ``max_gib`` has no effect on the trained weights.

    Args:
        max_gib: The total capacity of all workers' caches. Images are added until it is reached, and never evicted.
        long_side: Larger images are downscaled to this long side, together with the boxes in ``instances``.
    """

    def __init__(self, max_gib: float, long_side: int) -> None:
        self.max_bytes = max_gib * 2**30
        self.long_side = long_side
        self._images: dict[str, NDArray[np.uint8]] = {}
        self._cached_bytes = 0

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = self._get_image(results['img_path'], results.get('pixel_range'))
        x_scale = image.shape[1] / results['width']
        y_scale = image.shape[0] / results['height']
        instances = []
        for instance in results['instances']:
            x1, y1, x2, y2 = instance['bbox']
            instances.append(instance | dict(bbox=[x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale]))
        return results | dict(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2], instances=instances)

    def _get_image(self, path: str, pixel_range: PixelRange | None) -> NDArray[np.uint8]:
        if path in self._images:
            return self._images[path]
        image = read_image(path, pixel_range)
        if max(image.shape[:2]) > self.long_side:
            height, width = compute_resized_shape(image.shape[:2], (self.long_side, self.long_side))
            image = np.asarray(cv2.resize(image, (width, height)), np.uint8)
        worker_info = get_worker_info()
        worker_count = worker_info.num_workers if worker_info else 1
        if (self._cached_bytes + image.nbytes) * worker_count <= self.max_bytes:
            self._images[path] = image
            self._cached_bytes += image.nbytes
        return image


@TRANSFORMS.register_module()
class LoadBlockImage(BaseTransform):
    """Sets ``img`` to a :class:`BlockImage`, which only a ``RandomScaledCrop`` with ``tiling`` can read.

    Args:
        directory: The directory of the block files.
        scales: The result of ``get_level_scales`` for that crop.
    """

    def __init__(self, directory: str, scales: Sequence[float]) -> None:
        self.directory = Path(directory)
        self.scales = list(scales)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = BlockImage(self.directory, results['img_path'], results.get('pixel_range'), self.scales)
        return results | dict(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])
