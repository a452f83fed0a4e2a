"""Primitives of the error analysis: box overlap, and the heatmap check for an object without a predicted box."""

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

from .average_precision import convert_to_xywh

MATCH_IOU = 0.5
# A corner is detected if its heatmap reaches _MIN_CORNER_SCORE within _CORNER_RADIUS_RATIO times the box's sides.
_MIN_CORNER_SCORE = 0.1
_CORNER_RADIUS_RATIO = 0.15


def box_iou(boxes1: NDArray[np.floating], boxes2: NDArray[np.floating], is_crowd: bool = False) -> NDArray[np.float64]:
    """Compute the IoU ``[M, N]`` of boxes ``[M, 4]`` and ``[N, 4]``, given as x1, y1, x2, y2.

    With ``is_crowd``, ``boxes2`` are crowd regions, and the intersection is divided by the area of ``boxes1``.
    """
    ious = mask.iou(convert_to_xywh(boxes1), convert_to_xywh(boxes2), [is_crowd] * len(boxes2))
    return np.reshape(ious, (len(boxes1), len(boxes2)))


def has_both_corners(heatmaps: NDArray[np.float32], box: NDArray[np.float64]) -> bool:
    """Return whether the corner ``heatmaps`` ``[2, H, W]`` detect both corners of ``box``, all in image pixels."""
    corners = box.reshape(2, 2)
    radius = (corners[1] - corners[0]) * _CORNER_RADIUS_RATIO + 2
    windows = np.hstack([corners - radius, corners + radius]).clip(0).astype(int).tolist()
    return all(
        heatmap[y1:y2, x1:x2].max(initial=0) >= _MIN_CORNER_SCORE
        for heatmap, (x1, y1, x2, y2) in zip(heatmaps, windows, strict=True)
    )
