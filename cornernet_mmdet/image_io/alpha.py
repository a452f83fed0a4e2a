"""Removing the alpha channel of an image. Float samples range from 0 to 1."""

import numpy as np
from numpy.typing import NDArray


def _get_max_value(samples: NDArray[np.number]) -> float:
    return 1.0 if samples.dtype.kind == 'f' else float(np.iinfo(samples.dtype.name).max)


def _compute_opacity(alpha: NDArray[np.number]) -> NDArray[np.float32]:
    """Convert ``alpha`` ``[H, W]`` to ``[H, W, 1]`` values from 0 to 1."""
    return (alpha[..., None].astype(np.float32) / _get_max_value(alpha)).clip(0, 1)


def _cast_samples(values: NDArray[np.floating], template: NDArray[np.number]) -> NDArray[np.number]:
    if template.dtype.kind != 'f':
        values = values.round().clip(max=_get_max_value(template))
    return values.astype(template.dtype)


def unpremultiply_colors(colors: NDArray[np.number], alpha: NDArray[np.number]) -> NDArray[np.number]:
    """Divide ``colors`` ``[H, W, C]`` by the opacity in ``alpha`` ``[H, W]``."""
    opacity = _compute_opacity(alpha)
    return _cast_samples(colors / np.where(opacity > 0, opacity, 1), colors)


def remove_alpha(colors: NDArray[np.number], alpha: NDArray[np.number]) -> NDArray[np.number]:
    """Return ``colors`` ``[H, W, C]`` unchanged, unless they are uniform.

    In that case ``alpha`` ``[H, W]`` holds the image content, so the color is composited over white or black, whichever
    contrasts more.
    """
    color = colors[0, 0]
    if not all((row == color).all() for row in colors):
        return colors
    white = _get_max_value(colors)
    background = white if color.mean() < white / 2 else 0.0
    opacity = _compute_opacity(alpha)
    return _cast_samples(color * opacity + background * (1 - opacity), colors)
