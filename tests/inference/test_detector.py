"""``Detector`` with a trained model."""

import cv2
import numpy as np
import pytest
import torch

from cornernet_mmdet import Detector
from cornernet_mmdet.ops import box_iou
from cornernet_mmdet.utils.errors import InputError

from ..stored import FORMAT_1


@pytest.fixture(scope='module')
def image(scenes):
    return cv2.imread(str(scenes / 'val/00001.jpg'))


@pytest.fixture(scope='module')
def top_boxes(trained_detector, image):
    boxes = trained_detector(image).boxes[:2]
    assert len(boxes) == 2
    return boxes


def compute_max_ious(expected_boxes, actual_boxes):
    return box_iou(torch.as_tensor(expected_boxes), torch.as_tensor(actual_boxes)).amax(1)


def test_16_bit_and_4_channel_arrays_give_same_boxes(trained_detector, image, top_boxes):
    # The images are passed separately, because a batch has different rounding errors.
    for variant in (image.astype(np.uint16) * 257, np.dstack([image, image[..., 0]])):
        np.testing.assert_array_equal(trained_detector(variant).boxes[:2], top_boxes)


def test_float64_array_is_rejected(trained_detector, image):
    with pytest.raises(InputError, match='float64'):
        trained_detector(image / 255)


def test_upscaled_image_gives_scaled_boxes(trained_detector, image, top_boxes):
    detections = trained_detector(cv2.resize(image, (4000, 3000)))
    assert compute_max_ious(top_boxes * 12.5, detections.boxes).min() > 0.8


def test_padded_image_gives_shifted_boxes_with_tiles(trained_detector, image, top_boxes):
    padded = cv2.copyMakeBorder(image, 500, 220, 700, 260, cv2.BORDER_CONSTANT, value=(90, 90, 90))
    detections = trained_detector(padded, tile=True)
    assert compute_max_ious(top_boxes + np.float32([700, 500] * 2), detections.boxes).min() > 0.7


def test_heatmaps_peak_at_corners_of_top_box(trained_detector, image):
    image = cv2.resize(image, (640, 480))
    corners = trained_detector(image).boxes[0].reshape(2, 2).astype(int).clip(0, (639, 479))
    for heatmap, (x, y) in zip(trained_detector.compute_heatmaps(image), corners, strict=True):
        assert heatmap[y, x] > 0.4 * heatmap.max()


def test_edited_max_per_img_takes_effect(image):
    detector = Detector(FORMAT_1)
    assert len(detector(image, 0).boxes) > 2
    detector.model.test_cfg.max_per_img = 2
    assert len(detector(image, 0).boxes) == 2
