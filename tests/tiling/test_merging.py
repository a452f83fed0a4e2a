"""Merging the boxes of overlapping views."""

import numpy as np
import torch

from cornernet_mmdet.ops import soft_nms
from cornernet_mmdet.tiling.merging import merge_views
from cornernet_mmdet.utils.box_predictions import BoxPredictions


def test_merge_views_applies_hard_nms_between_views_only():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 300, (900, 2))
    boxes = np.float32(np.hstack([corners, corners + rng.uniform(15, 30, (900, 2))]))
    predictions = BoxPredictions(boxes, rng.uniform(size=900).astype(np.float32), rng.integers(2, size=900))
    keep_indices = soft_nms(*map(torch.from_numpy, predictions), method='hard', min_score=0)[1]
    assert len(keep_indices) < 850
    merged = merge_views([predictions.select([index]) for index in range(900)])
    np.testing.assert_array_equal(merged.boxes, boxes[keep_indices])
    assert len(merge_views([predictions]).boxes) == 900
