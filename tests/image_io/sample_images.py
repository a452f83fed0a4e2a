"""Small test images, and functions that encode 8-bit pixels at other bit depths."""

import numpy as np

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
RGB[0, :2] = [[0], [255]]  # so that every channel spans the full range
BGR = RGB[..., ::-1]
GRAY = RGB[..., 0]
GRAY_BGR = np.dstack([GRAY] * 3)
ENCODINGS = dict(
    uint8=lambda image: image,
    uint12=lambda image: image.astype(np.uint16) << 4,
    uint16=lambda image: image.astype(np.uint16) * 257,
    float32=lambda image: image.astype(np.float32) / 255,
)
