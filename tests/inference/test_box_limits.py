"""Crowded images with an ONNX file whose box limit is fixed."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from cornernet_mmdet import Detector
from cornernet_mmdet.inference.backends.onnx import OnnxBackend
from cornernet_mmdet.spec import ModelSpec


class FakeSession:
    """Detects white squares. Of more than 100, it returns only 47, as if the other top-k corners were unpaired."""

    run_count = 0

    def get_inputs(self):
        return [SimpleNamespace(shape=['batch', 'height', 'width', 3])]

    def get_modelmeta(self):
        return SimpleNamespace(custom_metadata_map={})

    def run(self, output_names, inputs):
        self.run_count += 1
        mask = (inputs['images'][0, ..., 0] == 255).astype(np.uint8)
        boxes = cv2.connectedComponentsWithStats(mask)[2][1:, :4].astype(np.float32)
        boxes[:, 2:] += boxes[:, :2]
        if len(boxes) > 100:
            boxes = boxes[:47]
        return boxes[None], np.full((1, len(boxes)), 0.9, np.float32), np.zeros((1, len(boxes)), int)


@pytest.mark.parametrize('object_count, max_run_count', [(0, 1), (30, 1), (60, 5), (176, 17), (500, 52)])
def test_every_object_is_detected_once(object_count, max_run_count):
    image = np.zeros((480, 640, 3), np.uint8)
    cells = np.random.default_rng(0).permutation(32 * 24)[:object_count].tolist()
    origins = [(5 + 20 * (cell % 32), 5 + 20 * (cell // 32)) for cell in cells]
    for x, y in origins:
        image[y : y + 10, x : x + 10] = 255
    session = FakeSession()
    detections = Detector(OnnxBackend(session, ModelSpec(('square',))))(image)
    assert sorted(detections.boxes.tolist()) == sorted([x, y, x + 10, y + 10] for x, y in origins)
    assert session.run_count <= max_run_count
