"""A fake backend, input files for it, and readers for the outputs of ``predict``."""

import json
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.apis import predict
from cornernet_mmdet.inference.backends import Backend
from cornernet_mmdet.spec import ModelSpec
from cornernet_mmdet.utils.box_predictions import BoxPredictions


class FakeBackend(Backend):
    """Predicts one box in every image that is not black. ``on_image`` is called first, with the image's index."""

    spec = ModelSpec(('cell', 'dust'))

    def __init__(self, on_image=lambda index: None, batch_size=1):
        self.on_image = on_image
        self.batch_size = batch_size
        self.image_count = 0

    def get_batch_size(self, shape, scale_factor=None):
        return self.batch_size

    def detect(self, images, scale_factor, max_boxes, min_score):
        return [(self.detect_image(image), 0) for image in images]

    def detect_image(self, image):
        self.on_image(self.image_count)
        self.image_count += 1
        predictions = BoxPredictions(np.float32([[2, 2, 12, 12]]), np.float32([0.9]), np.zeros(1, int))
        return predictions.select([bool(image.any())])


def patch_backend(monkeypatch, backend):
    """Make every ``Detector`` use ``backend``, whatever model file it is given."""
    monkeypatch.setattr('cornernet_mmdet.inference.detector.load_backend', lambda path, device: backend)


def run_predict(monkeypatch, inputs, output_directory, on_image=lambda index: None, **options):
    patch_backend(monkeypatch, FakeBackend(on_image))
    return predict.predict_files('fake.pth', inputs, output_directory, predict.PredictOptions(**options))


def write_numbered_images(directory, count):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f'{index:02}.png' for index in range(count)]
    for index, path in enumerate(paths):
        cv2.imwrite(str(path), np.full((16, 16, 3), (255, index % 256, index // 256), np.uint8))
    return paths


def add_silence(container, audio_stream, seconds):
    samples = np.zeros((1, int(audio_stream.codec_context.sample_rate * seconds)), np.int16)
    silence = av.AudioFrame.from_ndarray(samples, 's16', 'mono')
    silence.sample_rate = audio_stream.codec_context.sample_rate
    silence.pts = 0
    container.mux(audio_stream.encode(silence) + audio_stream.encode(None))


def write_noise_video(path, timestamps, audio_seconds=0, size=(64, 48), codec='mpeg4', sample_aspect_ratio=1):
    with av.open(str(path), 'w') as container:
        stream = container.add_stream(codec, 25)
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.time_base = Fraction(1, 25)
        stream.codec_context.sample_aspect_ratio = Fraction(sample_aspect_ratio)
        audio_stream = container.add_stream('libopus', 48_000) if audio_seconds else None
        for index, seconds in enumerate(timestamps):
            pixels = np.random.default_rng(index).integers(0, 256, (*size[::-1], 3), np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, format='bgr24')
            frame.pts = round(25 * seconds)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio_stream:
            add_silence(container, audio_stream, audio_seconds)
    return path


def read_records(output_directory, file_name='predictions.json'):
    return json.loads((output_directory / file_name).read_text())


def read_dataset_boxes(root):
    """Return rows of class name, x1, y1, x2, y2 by image name, and assert that training uses the entire dataset."""
    reader = DatasetReader(root)
    table = reader.read_full_split('train')
    table.raise_errors()
    assert not table.skipped
    assert not [warning for warning in reader.collect_warnings() if 'Not used' in warning or 'other paths' in warning]
    rows_by_image = {}
    for index, path in enumerate(table.paths):
        mask = (table.image_indices == index) & ~table.crowd
        objects = zip(table.labels[mask], table.boxes[mask].tolist(), strict=True)
        rows_by_image[Path(path).name] = [(table.classes[label], *box) for label, box in objects]
    return rows_by_image
