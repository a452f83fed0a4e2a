"""Tiling of images that are much larger than the training images."""

import cv2
import numpy as np
import pytest
import torch

from cornernet_mmdet import Detector
from cornernet_mmdet.ops import box_iou

from ..stored import write_edited_checkpoint


@pytest.fixture(scope='module')
def scene_results(trained_detector, scenes):
    """Each scene's image, with its detections."""
    images = [cv2.imread(str(file)) for file in sorted(scenes.glob('*/*.jpg'))]
    return list(zip(images, trained_detector(images), strict=True))


def build_mosaic(scene_results, column_count, row_count, scale_factor=1):
    """Return a grid of scenes, and the boxes and labels that the scenes give separately."""
    mosaic = np.zeros((240 * row_count, 320 * column_count, 3), np.uint8)
    boxes = []
    labels = []
    for index in range(column_count * row_count):
        image, detections = scene_results[index % len(scene_results)]
        x = 320 * (index % column_count)
        y = 240 * (index // column_count)
        mosaic[y : y + 240, x : x + 320] = image
        boxes.append(detections.boxes + np.float32([x, y, x, y]))
        labels.append(detections.labels)
    mosaic = cv2.resize(mosaic, None, fx=scale_factor, fy=scale_factor)
    return mosaic, scale_factor * np.concatenate(boxes), np.concatenate(labels)


def assert_detections_match(expected_boxes, expected_labels, detections):
    ious = box_iou(torch.from_numpy(expected_boxes), torch.from_numpy(detections.boxes)).numpy()
    is_match = (ious > 0.5) & (expected_labels[:, None] == detections.labels)
    assert is_match.any(1).mean() > 0.8  # recall
    assert is_match.any(0).mean() > 0.8  # precision


def test_tiles_use_scale_of_training(checkpoint, scene_results, tmp_path):
    def triple_training_image_size(content):
        content['meta']['spec']['profile'].update(usual_size=[960, 720], longest_side=960)

    detector = Detector(write_edited_checkpoint(tmp_path / 'a.pth', triple_training_image_size, checkpoint))
    image, boxes, labels = build_mosaic(scene_results, 3, 3, scale_factor=3)
    assert_detections_match(boxes, labels, detector(image, tile=True))


@pytest.mark.parametrize('column_count, row_count', [(16, 1), (1, 20), (6, 6), (3, 3)])
def test_mosaic_is_tiled_by_default(column_count, row_count, trained_detector, scene_results):
    image, boxes, labels = build_mosaic(scene_results, column_count, row_count)
    assert_detections_match(boxes, labels, trained_detector(image))
    assert len(trained_detector(image, tile=False).boxes) < 0.7 * len(boxes)


def test_model_without_profile_tiles_strip_but_not_regular_photo(small_detector, scenes):
    image = cv2.imread(str(scenes / 'val/00001.jpg'))
    assert small_detector(np.hstack([image] * 12)).origin.tiled
    for size in ((640, 480), (1920, 1080)):
        assert not small_detector(cv2.resize(image, size)).origin.tiled
