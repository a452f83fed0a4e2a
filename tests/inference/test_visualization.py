"""Drawing boxes and class names."""

import numpy as np

from cornernet_mmdet.inference.visualization import draw_detections

BOXES = np.array([[0.0, 20, 30, 39]])


def test_non_ascii_class_names_are_drawn_distinctly():
    image = np.zeros((40, 200, 3), np.uint8)
    names = ['猫', '犬', 'é', 'è', 'ж', 'щ']
    drawings = {draw_detections(image, BOXES, [0.5], [0], [name]).tobytes() for name in names}
    assert len(drawings) == len(names)
    assert not image.any()


def test_caption_is_cropped_to_small_image():
    image = np.zeros((3, 3, 3), np.uint8)
    assert draw_detections(image, BOXES / 20, [0.5], [0], ['猫']).shape == (3, 3, 3)
