"""Unreadable inputs, and the truth value of results."""

import copy
import os
import pickle

import numpy as np
import pytest

from cornernet_mmdet import Detector
from cornernet_mmdet.utils.errors import InputError

from .helpers import FakeBackend, write_noise_video, write_numbered_images

BLANK_IMAGE = np.zeros((16, 16, 3), np.uint8)


@pytest.fixture
def detector():
    return Detector(FakeBackend())


@pytest.fixture
def paths(tmp_path):
    """Three files, of which the second is corrupt."""
    paths = write_numbered_images(tmp_path / 'images', 3)
    paths[1].write_text('text')
    return paths


@pytest.mark.parametrize('source_type', ['directory', 'list', 'generator', 'truncated video', 'failing generator'])
def test_failed_stream_raises_for_every_consumer(source_type, detector, paths, tmp_path):
    video_path = tmp_path / 'clip.avi'
    write_noise_video(video_path, np.arange(10) / 25)
    os.truncate(video_path, video_path.stat().st_size * 3 // 4)
    sources = {
        'directory': paths[0].parent,
        'list': paths,
        'generator': iter(paths),
        'truncated video': video_path,
        'failing generator': (BLANK_IMAGE + int(text) for text in '1x'),
    }
    stream = detector.stream(sources[source_type])
    with pytest.raises(ValueError) as first_error:
        stream.to_pandas()
    for consume in (type(stream).to_pandas, list, next, any, bool):
        with pytest.raises(ValueError) as error:
            consume(stream)
        assert error.value is first_error.value


def test_interrupted_stream_raises_on_next_read(paths):
    def interrupt(index):
        raise KeyboardInterrupt

    stream = Detector(FakeBackend(interrupt))(paths[0].parent)
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    with pytest.raises(InputError, match='interrupted by KeyboardInterrupt'):
        list(stream)


def test_to_pandas_rejects_consumed_stream(detector):
    stream = detector.stream([BLANK_IMAGE])
    next(stream)
    with pytest.raises(InputError, match='already been consumed'):
        stream.to_pandas()


@pytest.mark.parametrize('container', [list, tuple, iter, lambda paths: [paths[:2], paths[2:]]])
def test_unreadable_paths_are_reported_after_all_other_results(container, detector, paths, tmp_path):
    stream = detector.stream(container([*paths, tmp_path / 'missing.png', paths[0].parent]))
    assert [next(stream).file for _ in range(4)] == [str(paths[0]), str(paths[2])] * 2
    with pytest.raises(InputError, match=r'3 inputs .*01\.png.*missing\.png.*01\.png'):
        next(stream)


def test_list_call_reads_every_path_before_raising(detector, paths):
    with pytest.raises(InputError, match=r'01\.png'):
        detector(paths)
    assert detector.backend.image_count == 2


def test_invalid_camera_frame_raises_immediately(detector):
    frames = iter([None, BLANK_IMAGE])
    with pytest.raises(InputError, match='An image must be'):
        next(detector(frames))
    assert len(list(frames)) == 1


@pytest.mark.parametrize('box_count', [0, 1])
def test_truth_value_follows_box_count(box_count, detector):
    detections = detector(BLANK_IMAGE + box_count)
    for result in (detections, pickle.loads(pickle.dumps(detections)), copy.copy(detections), detections._replace()):
        assert bool(result) is bool(box_count)
        assert len(result) == 4
        boxes, _, _, names = result
        assert boxes.shape == (box_count, 4)
        assert next(reversed(result)) == names
    assert not detections.filter(classes='dust')


def test_stream_has_no_truth_value(detector):
    stream = detector.stream([BLANK_IMAGE])
    with pytest.raises(TypeError, match=r'any\(stream\)'):
        bool(stream)
    assert not any(stream)
