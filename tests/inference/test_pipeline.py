"""Batching and prefetching do not change the results."""

import threading

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet import Detector
from cornernet_mmdet.inference.backends import Backend
from cornernet_mmdet.inference.pipeline import PredictionPipeline
from cornernet_mmdet.inference.sources import InputImage
from cornernet_mmdet.spec import ModelSpec
from cornernet_mmdet.utils.box_predictions import BoxPredictions
from cornernet_mmdet.utils.errors import InputError

from ..stored import FORMAT_1

# An image is its height and its pixel value. A source is a list of images and whether it ends with an error.
IMAGES = st.tuples(st.integers(4, 5), st.integers(0, 255))
SOURCES = st.tuples(st.lists(IMAGES, max_size=7), st.booleans())


class EchoBackend(Backend):
    """Predicts one box whose x2 is the image's first pixel value, and records the image shapes of each batch."""

    spec = ModelSpec(('a',))

    def __init__(self, batch_size):
        self.batch_size = batch_size
        self.batch_shapes = []

    def get_batch_size(self, shape, scale_factor=None):
        return self.batch_size

    def detect(self, images, scale_factor, max_boxes, min_score):
        self.batch_shapes.append([image.shape for image in images])
        boxes = [np.array([[0, 0, image[0, 0, 0], 1]], np.float32) for image in images]
        return [(BoxPredictions(box, np.ones(1), np.zeros(1, int)), 0) for box in boxes]


@given(st.lists(SOURCES), st.integers(1, 5), st.booleans())
def test_each_source_yields_its_results_and_then_its_error(sources, batch_size, should_render):
    def read_source(images, has_error):
        for height, value in images:
            yield InputImage(np.full((height, 4, 3), value, np.uint8), None)
        if has_error:
            raise InputError('truncated')

    def negate_x2(image, detections):
        return -detections.boxes[0, 2]

    backend = EchoBackend(batch_size)
    pipeline = PredictionPipeline(Detector(backend))
    results_by_source = pipeline.predict_sources(
        (read_source(*source) for source in sources), negate_x2 if should_render else None
    )
    for (images, has_error), results in zip(sources, results_by_source, strict=True):
        for _, value in images:
            image, detections, rendered = next(results)
            assert image.pixels[0, 0, 0] == value
            assert detections.boxes[0, 2] == value
            assert rendered == (-value if should_render else None)
        with pytest.raises(InputError if has_error else StopIteration):
            next(results)
    for shapes in backend.batch_shapes:
        assert len(shapes) <= batch_size
        assert len(set(shapes)) == 1


def test_abandoned_directory_stream_runs_one_batch_and_stops_its_threads(tmp_path):
    for index in range(40):
        cv2.imwrite(str(tmp_path / f'{index:02}.png'), np.full((4, 4, 3), index, np.uint8))
    backend = EchoBackend(4)
    thread_count = threading.active_count()
    stream = Detector(backend)(tmp_path)
    assert next(stream).boxes[0, 2] == 0
    assert list(map(len, backend.batch_shapes)) == [4]
    del stream
    assert threading.active_count() == thread_count


def test_iterator_source_is_not_prefetched():
    frames = iter(np.zeros((9, 4, 4, 3), np.uint8))
    next(Detector(EchoBackend(4))(frames))
    assert len(list(frames)) == 8


def test_batching_and_score_thr_do_not_change_boxes(scenes, float32):
    detector = Detector(FORMAT_1, 'cpu')
    images = [cv2.imread(str(file)) for file in sorted(scenes.glob('val/*'))]
    images.insert(2, images[0][:200])
    for image, batched in zip(images, detector(images, 0.1), strict=True):
        expected = detector(image, 0).filter(score_thr=0.1)
        assert len(expected.boxes) > 0
        np.testing.assert_allclose(batched.boxes, expected.boxes, rtol=1e-5, atol=0.01)
        assert batched.names == expected.names
