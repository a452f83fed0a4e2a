"""The transform that decodes images as ``Detector`` does."""

import os
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmengine import fileio
from numpy.typing import NDArray

from ...image_io.decoding import convert_to_bgr, read_image
from ...registry import TRANSFORMS
from ...spec import PixelRange


@TRANSFORMS.register_module()
class LoadImage(BaseTransform):
    """Replaces ``LoadImageFromFile``, ``LoadImageFromNDArray`` and ``InferencerLoader``.

    The input is a path, an array, or a dict with ``img_path`` or ``img``. The output's ``img`` is BGR ``[H, W, 3]``.

    Args:
        pixel_range: The values of black and white in high-bit-depth images, unless the input dict has that key.
        to_float32: Whether ``img`` is float32 instead of uint8.
        backend_args: The arguments of mmengine's file backend.
    """

    def __init__(
        self,
        pixel_range: PixelRange | None = None,
        to_float32: bool = False,
        backend_args: dict[str, Any] | None = None,
    ) -> None:
        self.pixel_range = pixel_range
        self.to_float32 = to_float32
        self.backend_args = backend_args

    def decode_content(self, content: bytes) -> NDArray[np.uint8]:
        """Decode the bytes of an image file, in place of ``mmcv.imfrombytes``."""
        return read_image('the image file', self.pixel_range, content)

    def transform(self, results: dict[str, Any] | str | NDArray[np.number]) -> dict[str, Any]:
        if isinstance(results, np.ndarray):
            results = dict(img=results)
        elif not isinstance(results, dict):
            results = dict(img_path=results)
        pixel_range = results.get('pixel_range', self.pixel_range)
        if (image := results.get('img')) is None:
            path = os.fspath(results['img_path'])
            image = read_image(path, pixel_range, fileio.get(path, backend_args=self.backend_args))
        elif image.dtype.kind == 'u':  # as in MMDetection, other dtypes pass through, with values from 0 to 255
            image = convert_to_bgr(image, pixel_range)
        if self.to_float32:
            image = image.astype(np.float32)
        return dict(img_path=None) | results | dict(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])
