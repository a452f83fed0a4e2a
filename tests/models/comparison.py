"""Compare the predictions of two detectors."""

import pytest
import torch

from cornernet_mmdet.ops import box_iou


def assert_same_boxes(reference, detector, image):
    expected = reference(image, 0)
    actual = detector(image, 0)
    iou = box_iou(torch.from_numpy(expected.boxes), torch.from_numpy(actual.boxes)).numpy()
    assert len(expected.boxes) > 10
    assert (iou.max(1) > 0.95).mean() > 0.8
    assert actual.scores[0] == pytest.approx(expected.scores[0], abs=2e-3)
