"""Resize an image by a factor, without aliasing."""

import cv2
import numpy as np
from numpy.typing import NDArray


def rescale_image(pixels: NDArray[np.uint8], factor: float) -> NDArray[np.uint8]:
    """Resize ``pixels`` ``[H, W, C]`` by ``factor``. The result may be ``pixels`` itself."""
    height, width = pixels.shape[:2]
    size = max(round(width * factor), 1), max(round(height * factor), 1)
    # Bilinear interpolation skips pixels below a factor of 0.5. Halving first is several times faster than INTER_AREA.
    while pixels.shape[1] > 2 * size[0]:
        pixels = np.asarray(cv2.resize(pixels, ((pixels.shape[1] + 1) // 2, (pixels.shape[0] + 1) // 2)), np.uint8)
    return pixels if pixels.shape[1::-1] == size else np.asarray(cv2.resize(pixels, size), np.uint8)
