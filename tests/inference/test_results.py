"""The input types that ``Detector`` accepts, and the methods of its results."""

import gc
import io
import pickle
import re
import weakref

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from cornernet_mmdet import Detector
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.inference import image_cache
from cornernet_mmdet.inference.backends import Backend
from cornernet_mmdet.inference.video import video_io
from cornernet_mmdet.spec import ModelSpec
from cornernet_mmdet.utils.box_predictions import BoxPredictions
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import write_file
from ..helpers import ROOT
from .helpers import patch_backend


class ColorBlobBackend(Backend):
    """Predicts a box for each bright region of each color channel, so that a wrong channel order changes the labels."""

    spec = ModelSpec(('blue', 'green', 'red'), score_thr=0.3)

    def detect(self, images, scale_factor, max_boxes, min_score):
        return [(self.find_blobs(image), 0) for image in images]

    def find_blobs(self, image):
        rows = []
        for label, channel in enumerate(cv2.split(image)):
            mask = (channel > 127).astype(np.uint8)
            for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
                x, y, width, height = cv2.boundingRect(contour)
                if cv2.contourArea(contour) > 50:
                    rows.append((x, y, x + width, y + height, 0.9 - label / 5, label))
        table = np.array(rows, np.float32).reshape(-1, 6)
        return BoxPredictions(table[:, :4], table[:, 4], table[:, 5].astype(int))


@pytest.fixture
def detector():
    return Detector(ColorBlobBackend())


def make_image(blue_x=10):
    """Return a BGR image with a blue square at ``blue_x`` and a red rectangle."""
    image = np.zeros((96, 160, 3), np.uint8)
    image[10:30, blue_x : blue_x + 20, 0] = 255
    image[50:80, 100:140, 2] = 255
    return image


def save_video(path, frames):
    with video_io.open_video_writer(path) as writer:
        for index, pixels in enumerate(frames):
            writer.write(video_io.Frame(pixels, index / 10, 10))
    return path


def test_all_input_types_give_same_boxes(detector, tmp_path):
    bgr = make_image()
    tensor = torch.from_numpy(bgr[..., ::-1].copy()).permute(2, 0, 1)
    file = tmp_path / 'a.png'
    cv2.imwrite(str(file), bgr)
    images = [bgr, file, str(file), Image.open(file), tensor, (tensor / 255).requires_grad_(), tensor.bfloat16() / 255]
    sources = [images, torch.stack([tensor] * 2), np.stack([bgr] * 2), iter(images), tmp_path, [tmp_path, [bgr]]]
    results = [detector(image) for image in images]
    for source in sources:
        results += detector(source)
    assert len(results) == 28
    for boxes, _, labels, names in results:
        assert boxes.tolist() == [[10, 10, 30, 30], [100, 50, 140, 80]]
        assert labels.tolist() == [0, 2]
        assert names == ['blue', 'red']
    assert isinstance(detector(images), list)
    assert detector([]) == []


@pytest.mark.parametrize(
    'image, options, message',
    [
        (torch.zeros(96, 160, 3), {}, 'permute'),
        (torch.full((3, 9, 9), 200.0), {}, 'from 0 to 1, got 200'),
        (torch.full((3, 9, 9), torch.nan), {}, 'from 0 to 1'),
        (None, {}, 'An image must be'),
        (b'bytes', {}, 'An image must be'),
        (iter([]), dict(classes=['bleu']), "no class 'bleu'. It has 'blue'"),
        (iter([]), dict(classes=3), 'no class 3'),
        (iter([]), dict(max_boxes=0), 'max_boxes .* at least 1, got 0'),
        (iter([]), dict(score_thr=30), 'score_thr must be from 0 to 1, got 30'),
    ],
)
def test_invalid_argument_raises_at_call(image, options, message, detector):
    with pytest.raises(InputError, match=message):
        detector(image, **options)


def test_filters_select_expected_boxes(detector):
    image = make_image()
    detections = detector(image)
    assert detector(image, classes='Red', max_boxes=1).names == ['red']
    assert detector(image, max_boxes=1).names == ['blue']
    assert detections.filter(classes=[2]).names == ['red']
    assert detections.filter(score_thr=0.8).names == ['blue']
    assert detections.filter([True, False]).names == ['blue']
    assert detections.filter(classes=[]).filter([]).names == []
    masked = detections[detections.boxes[:, 0] > 50]
    assert masked.names == ['red']
    assert masked.size == (160, 96)


def test_invalid_mask_is_rejected(detector):
    detections = detector(make_image())
    with pytest.raises(InputError, match='2 booleans'):
        detections.filter([1, 0])
    with pytest.raises(InputError, match='classes='):
        detections[detections.names == 'red']


def test_stream_reads_lazily_and_results_do_not_retain_images(detector, monkeypatch):
    monkeypatch.setattr(image_cache, '_MAX_CACHE_BYTES', 3 * make_image().nbytes)
    frame_refs = []

    def generate_frames():
        for blue_x in range(20):
            frame = make_image(blue_x)
            frame_refs.append(weakref.ref(frame))
            yield frame

    stream = detector(generate_frames())
    assert not frame_refs
    assert next(stream).frame == 0
    assert len(frame_refs) == 1
    results = list(stream)
    gc.collect()
    assert all(frame_ref() is None for frame_ref in frame_refs)
    np.testing.assert_array_equal(results[-1].image, make_image(19))
    with pytest.raises(InputError, match=r'draw\(image\)'):
        results[0].draw()
    assert results[0].draw(make_image(1)).size == (160, 96)


def test_evicted_image_is_available_while_user_holds_it(detector, monkeypatch):
    monkeypatch.setattr(image_cache, '_MAX_CACHE_BYTES', 3 * make_image().nbytes)
    frames = [make_image(blue_x) for blue_x in range(9)]
    np.testing.assert_array_equal(detector(frames)[0].image, frames[0])


def test_reused_buffer_is_not_returned_as_earlier_image(detector, monkeypatch):
    monkeypatch.setattr(image_cache, '_MAX_CACHE_BYTES', 0)
    buffer = make_image()
    first_result = detector(buffer)
    buffer[:] = make_image(60)
    np.testing.assert_array_equal(first_result.image, make_image())
    detector(buffer)
    with pytest.raises(InputError, match='has changed'):
        first_result.draw()


@pytest.fixture
def video_path(tmp_path):
    """Three frames, of which the second is black."""
    return save_video(tmp_path / 'a.mp4', [make_image(0), make_image() * 0, make_image(40)])


def test_pickled_video_results_reload_their_frames(detector, video_path, monkeypatch):
    monkeypatch.setattr(image_cache, '_MAX_CACHE_BYTES', 0)
    results = pickle.loads(pickle.dumps(list(detector(video_path))))
    assert [detections.frame for detections in results] == [0, 1, 2]
    assert [len(detections.boxes) for detections in results] == [2, 0, 2]
    assert {detections.file for detections in results} == {str(video_path)}
    assert [detector(results[index].image).boxes[0, 0] for index in (2, 0, 2)] == [40, 0, 40]


def test_stream_dataframe_has_every_frame(detector, video_path):
    stream = detector(video_path)
    table = stream.to_pandas()
    assert table.groupby('time')['score'].count().to_dict() == pytest.approx({0: 2, 0.1: 0, 0.2: 2})
    with pytest.raises(InputError, match='already been consumed'):
        stream.to_pandas()
    empty_table = list(detector(video_path))[1].to_pandas()
    assert empty_table.empty
    assert empty_table.dtypes.equals(table.dtypes)


def test_written_video_is_h264_with_index_first(video_path):
    content = video_path.read_bytes()
    assert b'avc1' in content
    assert content.index(b'moov') < content.index(b'mdat')


def test_corrupt_file_in_directory_raises_after_other_results(detector, tmp_path):
    write_file(tmp_path / 'a.jpg', 'text')
    cv2.imwrite(str(tmp_path / 'b.png'), make_image())
    stream = detector(tmp_path)
    assert next(stream).file == str(tmp_path / 'b.png')
    with pytest.raises(InputError, match=r'a\.jpg'):
        next(stream)


def test_draw_returns_annotated_rgb_copy(detector):
    image = make_image()
    detections = detector(image)
    annotated = np.asarray(detections.draw())
    assert annotated[65, 120].tolist() == [255, 0, 0]  # inside the red rectangle
    assert annotated[80, 120].any()  # on its box
    np.testing.assert_array_equal(image, make_image())
    assert Image.open(io.BytesIO(detections._repr_jpeg_())).size == (160, 96)


def test_to_supervision_keeps_boxes_and_names(detector):
    detections = detector(make_image())
    converted = detections.to_supervision()
    assert converted.area.tolist() == [400, 1200]
    assert converted['class_name'].tolist() == detections.names
    assert len(detections.filter(classes=[]).to_supervision()) == 0


def test_dataframe_saved_as_csv_is_valid_dataset(detector, tmp_path):
    cv2.imwrite(str(tmp_path / 'a.png'), make_image())
    detector(tmp_path).to_pandas().to_csv(tmp_path / 'labels.csv')
    table = DatasetReader(tmp_path).read_full_split('train')
    expected = detector(make_image())
    assert table.boxes.tolist() == expected.boxes.tolist()
    assert table.classes == expected.names


def test_documented_tracking_example_counts_line_crossings(tmp_path, monkeypatch, capsys):
    """Two squares cross the line from the left, and one from the right. The first is occluded for one frame."""
    frames = np.zeros((40, 480, 640, 3), np.uint8)
    for index, frame in enumerate(frames):
        for y, x in ((50, 200 + 6 * index), (200, 180 + 6 * index), (350, 400 - 6 * index)):
            frame[y : y + 60, x : x + 60, 0] = 255
    frames[7, 50:110] = 0
    save_video(tmp_path / 'traffic.mp4', frames)
    code_blocks = re.findall(r'```python\n(.*?)```', (ROOT / 'docs/deployment.md').read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    patch_backend(monkeypatch, ColorBlobBackend())
    exec(next(block for block in code_blocks if 'LineZone' in block), {})
    assert re.search(r"3 in view; went right: {'\w+': 2}\n$", capsys.readouterr().out)
