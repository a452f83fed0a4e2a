"""Cache the output of a frozen network for each training image."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..utils import TransientCache

_FeatureFunction = Callable[[Tensor], Tensor]


def _hash_image(image: Tensor) -> bytes:
    return hashlib.sha1(image.contiguous().numpy().data, usedforsecurity=False).digest()


class FeatureCache(TransientCache):
    """A FIFO cache of feature maps, keyed by a hash of the pixels. It is only active inside :meth:`enable_caching`.

    A hit and a miss return identical features, so an empty cache makes a resumed run slower but does not change it.
    """

    def __init__(self) -> None:
        self.capacity = 0
        self.flip_features: _FeatureFunction | None = None
        self.features: dict[bytes, Tensor] = {}

    @contextmanager
    def enable_caching(self, capacity: int, flip_features: _FeatureFunction | None = None) -> Iterator[None]:
        """Cache features inside the ``with`` block, and clear them afterward.

        Args:
            capacity: The maximum number of cached images.
            flip_features: Converts an image's features to those of its horizontal flip. If given, an image and its
                flip share one entry.
        """
        self.capacity = capacity
        self.flip_features = flip_features
        try:
            yield
        finally:
            self.capacity = 0
            self.features.clear()

    def __call__(self, compute_features: _FeatureFunction, images: Tensor) -> Tensor:
        """Return the features ``[B, C, h, w]`` of ``images [B, 3, H, W]``, rounded to float16 while caching."""
        if not self.capacity:
            return compute_features(images)
        return torch.cat([self._get_features(compute_features, image).to(images.dtype) for image in images.split(1)])

    def _get_features(self, compute_features: _FeatureFunction, image: Tensor) -> Tensor:
        key = _hash_image(image)
        # The orientation with the smaller hash is stored, so that the result does not depend on which came first.
        if self.flip_features and (flipped_key := _hash_image(image.flip(3))) < key:
            return self.flip_features(self._get_or_compute(compute_features, image.flip(3), flipped_key))
        return self._get_or_compute(compute_features, image, key)

    def _get_or_compute(self, compute_features: _FeatureFunction, image: Tensor, key: bytes) -> Tensor:
        if key not in self.features:
            if len(self.features) >= self.capacity:
                del self.features[next(iter(self.features))]
            # Images are processed one at a time, because a matrix product rounds differently for each batch size.
            self.features[key] = compute_features(image).half()
        return self.features[key]
