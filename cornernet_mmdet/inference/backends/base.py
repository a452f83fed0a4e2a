"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from ...spec import ModelSpec, Tiling, compute_resized_shape
from ...utils.box_predictions import BoxPredictions
from ...utils.errors import InputError

#: The score threshold of a model whose spec has none.
DEFAULT_SCORE_THR = 0.35
# The tile side, in network input pixels, of a model that does not resize images.
_DEFAULT_TILE_SIDE = 640


class Backend(ABC):
    """A model that is loaded in one runtime. All images are BGR arrays ``[H, W, 3]``."""

    spec: ModelSpec
    #: Whether a crowded image should be passed to :meth:`detect` again with a higher ``max_boxes``.
    can_raise_box_limit = False
    #: Whether :meth:`compute_heatmaps` is supported.
    has_heatmaps = False

    @abstractmethod
    def detect(
        self, images: Sequence[NDArray[np.uint8]], scale_factor: float | None, max_boxes: int, min_score: float
    ) -> list[tuple[BoxPredictions, float]]:
        """Detect objects in a batch of images.

        Args:
            images: Images of equal size.
            scale_factor: The factor by which to resize the images, or ``None`` to resize them to the model's size.
            max_boxes: The maximum number of boxes per image.
            min_score: Boxes with a lower score may be omitted.

        Returns:
            For each image, its boxes in the image's pixels, and its corner cutoff: the lowest score among the top-k
            corners, or 0 if the backend does not report it.
        """

    def apply_settings(self, size: int | None, flip: bool | None) -> None:
        """Change the long side to which images are resized, and flip testing. ``None`` keeps a setting."""
        if size is not None and self.spec.copy_with_size(size) != self.spec:
            raise InputError(
                f'An ONNX file has its size built in, so size cannot be {size}. Export it with --long-side {size}.'
            )
        if flip is not None and flip != self.spec.decoding.get('flip', False):
            option = '--flip' if flip else '--no-flip'
            raise InputError(
                f'An ONNX file has flip testing built in, so flip cannot be {flip}. Export it with {option}.'
            )

    def get_batch_size(self, shape: Sequence[int], scale_factor: float | None = None) -> int:
        """Return the number of images of ``shape`` to pass to :meth:`detect` at once."""
        return 1

    def compute_heatmaps(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the top-left and bottom-right corner scores ``[2, H, W]`` per image pixel, maximized over classes."""
        raise InputError('This model file outputs only boxes. To compute heatmaps, load its checkpoint instead.')

    @property
    def tiling(self) -> Tiling | None:
        """The spec's ``tiling``, with tiles that this backend accepts."""
        return self.spec.tiling

    @property
    def tile_side(self) -> int:
        """The side of a tile, in network input pixels."""
        preprocessing = self.spec.preprocessing
        return min(preprocessing.size[1] if preprocessing.size else _DEFAULT_TILE_SIDE, preprocessing.max_side)

    def get_box_limit(self, box_count: int | None = None) -> int:
        """Return a ``max_boxes`` that is sufficient for ``box_count`` objects, or by default for the training data."""
        return self.spec.get_box_limit(box_count)

    def resize_image(self, pixels: NDArray[np.uint8], scale_factor: float | None) -> NDArray[np.uint8]:
        """Resize an image as :meth:`detect` does, with the same interpolation as in training."""
        height, width = pixels.shape[:2]
        if scale_factor == 1:
            return pixels
        if scale_factor:
            size = max(round(width * scale_factor), 1), max(round(height * scale_factor), 1)
        elif self.spec.preprocessing.size:
            size = self.spec.preprocessing.size
            if self.spec.preprocessing.keep_ratio:
                size = compute_resized_shape((height, width), size)[::-1]
        else:
            return pixels
        return np.asarray(cv2.resize(pixels, size), np.uint8)
