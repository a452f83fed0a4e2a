"""Merge the boxes of overlapping views."""

from collections.abc import Sequence

import numpy as np

from ..utils.box_predictions import BoxPredictions

_DUPLICATE_IOU_THR = 0.5


def merge_views(views: Sequence[BoxPredictions]) -> BoxPredictions:
    """Concatenate ``views`` in descending order of score, with class-wise NMS between boxes of different views.

    A spatial index finds the intersecting pairs, so the time is not quadratic in the number of boxes.
    """
    import shapely  # slow to import, and only tiling needs it

    view_indices = np.repeat(np.arange(len(views)), [len(view.scores) for view in views])
    predictions = BoxPredictions(*map(np.concatenate, zip(*views, strict=True)))
    order = np.argsort(-predictions.scores, kind='stable')
    predictions = predictions.select(order)
    view_indices = view_indices[order]
    boxes, _, labels = predictions

    polygons = shapely.box(*boxes.T)
    higher, lower = shapely.STRtree(polygons).query(polygons)  # the indices of the higher- and lower-scoring box
    is_candidate = (higher < lower) & (view_indices[higher] != view_indices[lower]) & (labels[higher] == labels[lower])
    higher = higher[is_candidate]
    lower = lower[is_candidate]

    top_left = np.maximum(boxes[higher, :2], boxes[lower, :2])
    bottom_right = np.minimum(boxes[higher, 2:], boxes[lower, 2:])
    intersections = (bottom_right - top_left).prod(1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    is_duplicate = intersections > _DUPLICATE_IOU_THR * (areas[higher] + areas[lower] - intersections)
    keep_mask = np.ones(len(boxes), bool)
    duplicate_pairs = zip(higher[is_duplicate].tolist(), lower[is_duplicate].tolist(), strict=True)
    for higher_index, lower_index in sorted(duplicate_pairs):
        if keep_mask[higher_index]:
            keep_mask[lower_index] = False
    return predictions.select(keep_mask)
