"""``cornernet predict`` replaces only its earlier outputs, and leaves complete files after a signal."""

import os
import shutil
import signal

import cv2
import numpy as np
import pytest
from PIL import Image

from cornernet_mmdet import Detector
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.inference.video.video_io import read_frames
from cornernet_mmdet.utils.errors import InputError, SignalExit
from cornernet_mmdet.utils.logging import handle_cli_errors

from ..dataset_writers import EXAMPLE_DATASET, LAYOUTS, snapshot_directory, write_file
from ..runs import invoke_cli
from .helpers import FakeBackend, patch_backend, read_records, write_noise_video


@pytest.fixture
def jpeg_bytes(scenes):
    return (scenes / 'val/00001.jpg').read_bytes()


@pytest.fixture
def fake_model(monkeypatch):
    patch_backend(monkeypatch, FakeBackend(batch_size=8))


@pytest.fixture
def small_model(small_detector, monkeypatch):
    patch_backend(monkeypatch, small_detector.backend)


def invoke_predict(*arguments, out):
    """Run the command with the backend of the ``fake_model`` or ``small_model`` fixture."""
    return invoke_cli('predict', 'patched.pth', *arguments, '--out', out)


def test_predict_writes_records_and_copies_of_images_and_videos(checkpoint, trained_detector, scenes, tmp_path):
    image_path = scenes / 'val/00001.jpg'
    input_directory = tmp_path / 'entrée'
    out = input_directory / 'out'
    for name in ('00001.jpg', 'sub/猫.JPG'):
        write_file(input_directory / name, image_path.read_bytes())
    write_file(input_directory / 'broken.jpg', image_path.read_bytes()[:2000])
    write_file(input_directory / 'broken.mp4', 'text')
    video = cv2.VideoWriter(str(input_directory / 'clip.avi'), cv2.VideoWriter.fourcc(*'MJPG'), 5, (320, 240))
    for _ in range(3):
        video.write(cv2.imread(str(image_path)))
    video.release()

    inputs = input_directory, image_path, tmp_path / 'missing.png'
    for _ in range(2):  # the second run must not read the outputs of the first
        result = invoke_cli('predict', checkpoint, *inputs, '--out', out, '--explain')
    assert result.exit_code == 1
    for name in ('broken.jpg', 'broken.mp4', 'missing.png'):
        assert name in result.stderr
    records = read_records(out)
    assert {record['file_name'] for record in records} == {'00001.jpg', 'sub/猫.JPG', 'clip.avi', str(image_path)}
    expected = trained_detector(image_path)
    image_records = [record for record in records if record['file_name'] == 'sub/猫.JPG']
    assert [record['label'] for record in image_records] == expected.names
    x1, y1, x2, y2 = expected.boxes[0]
    assert image_records[0]['bbox'] == pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=0.01)
    assert {record['frame'] for record in records if 'frame' in record} == {0, 1, 2}
    assert cv2.VideoCapture(str(out / 'clip.mp4')).get(cv2.CAP_PROP_FRAME_COUNT) == 3
    assert cv2.imread(str(out / '00001_2.explain.jpg')).shape == (240, 960, 3)


def test_input_in_output_directory_is_not_overwritten(fake_model, scenes, tmp_path):
    content = shutil.copy(scenes / 'val/00001.jpg', tmp_path / 'a.jpg').read_bytes()
    assert invoke_predict(tmp_path / 'a.jpg', '--score-thr', 1, out=tmp_path).exit_code == 0
    assert (tmp_path / 'a.jpg').read_bytes() == content
    assert cv2.imread(str(tmp_path / 'a_2.jpg')).shape == (240, 320, 3)
    assert read_records(tmp_path) == []


@pytest.mark.parametrize('conflict', ['subdirectory', 'numbered', 'hard link', 'symbolic link', 'edited copy'])
def test_user_file_is_not_replaced(conflict, fake_model, jpeg_bytes, tmp_path):
    image_path = tmp_path / 'photos/a.jpg'
    write_file(image_path, jpeg_bytes)
    source = tmp_path / 'photos'
    out = tmp_path / 'photos/day2'
    out.mkdir()
    if conflict == 'numbered':
        source, out = image_path, image_path.parent
        write_file(out / 'a_2.jpg', jpeg_bytes + b'edited')
    elif conflict == 'hard link':
        os.link(image_path, out / 'a.jpg')
    elif conflict == 'symbolic link':
        os.symlink(image_path, out / 'a.jpg')
    else:
        if conflict == 'edited copy':
            invoke_predict(source, out=out)
        write_file(out / 'a.jpg', jpeg_bytes + b'edited')
    user_images = {file: content for file, content in snapshot_directory(tmp_path).items() if file.suffix == '.jpg'}

    assert invoke_predict(source, out=out).exit_code == 0
    files_after_first_run = snapshot_directory(tmp_path).keys()
    assert len(files_after_first_run) > len(user_images) + 1
    assert invoke_predict(source, out=out).exit_code == 0
    assert snapshot_directory(tmp_path).keys() == files_after_first_run  # the first run's outputs were replaced
    assert user_images.items() <= snapshot_directory(tmp_path).items()
    was_read_as_input = 'day2/a.jpg' in {record['file_name'] for record in read_records(out)}
    assert was_read_as_input == (conflict in ('subdirectory', 'hard link', 'edited copy'))


def test_run_without_readable_input_keeps_earlier_outputs(fake_model, jpeg_bytes, tmp_path):
    write_file(tmp_path / 'photos/a.jpg', jpeg_bytes)
    write_file(tmp_path / 'broken.jpg', 'text')
    out = tmp_path / 'out'
    invoke_predict(tmp_path / 'photos', out=out)
    assert len(read_records(out)) == 1
    snapshot = snapshot_directory(tmp_path)
    for names in (['phtos'], ['photos', 'phtos'], ['b.jpg']):
        with pytest.raises(InputError, match='does not exist'):
            invoke_predict(*(tmp_path / name for name in names), out=out)
    assert invoke_predict(tmp_path / 'broken.jpg', out=out).exit_code == 1
    assert snapshot_directory(tmp_path) == snapshot


def test_edited_predictions_file_is_not_replaced(fake_model, scenes, tmp_path):
    invoke_predict(scenes / 'val/00001.jpg', out=tmp_path)
    write_file(tmp_path / 'predictions.json', '["edited"]')
    with pytest.raises(InputError, match='is kept'):
        invoke_predict(scenes / 'val/00001.jpg', out=tmp_path)
    assert read_records(tmp_path) == ['edited']


def test_dataset_reader_ignores_annotated_copies(fake_model, tmp_path):
    LAYOUTS['yolo'](tmp_path, EXAMPLE_DATASET)
    assert invoke_predict(tmp_path / 'images/val', out=tmp_path / 'images/train/predictions').exit_code == 0
    assert len(DatasetReader(tmp_path).read_split('train').paths) == 3


def test_no_pictures_writes_same_records_and_removes_outdated_copies(small_model, scenes, tmp_path):
    arguments = [scenes / 'val', '--score-thr', 0.1]
    invoke_predict(*arguments, out=tmp_path)
    records = read_records(tmp_path)
    assert records
    (tmp_path / '00002.jpg').write_bytes(b'edited')
    invoke_predict(*arguments, '--no-pictures', out=tmp_path)
    assert read_records(tmp_path) == records
    assert [file.name for file in tmp_path.glob('*.jpg')] == ['00002.jpg']
    with pytest.raises(InputError, match='--no-pictures'):
        invoke_predict(*arguments, '--no-pictures', '--explain', out=tmp_path)


def test_classes_and_max_boxes_filter_records(small_model, small_detector, scenes, tmp_path):
    image_path = scenes / 'val/00001.jpg'
    class_name = small_detector(image_path, 0).names[-1]
    invoke_predict(image_path, '--score-thr', 0, '--classes', class_name, '--max-boxes', 1, out=tmp_path)
    assert [record['label'] for record in read_records(tmp_path)] == [class_name]


def test_frames_file_lists_every_frame_and_is_removed_without_video(fake_model, scenes, tmp_path):
    timestamps = [0, 0.04, 0.08]
    out = tmp_path / 'out'
    invoke_predict(write_noise_video(tmp_path / 'a.mp4', timestamps), '--score-thr', 1, out=out)
    expected = [dict(file_name='a.mp4', frame=index, time=time, boxes=0) for index, time in enumerate(timestamps)]
    assert read_records(out, 'frames.json') == expected
    invoke_predict(scenes / 'val/00001.jpg', out=out)
    assert not (out / 'frames.json').exists()


@pytest.mark.parametrize('signal_number', [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
@pytest.mark.parametrize('input_name', ['photos', 'clip.mp4'])
def test_signal_keeps_outputs_of_finished_images(
    input_name, signal_number, fake_model, jpeg_bytes, tmp_path, monkeypatch
):
    for index in range(5):
        write_file(tmp_path / f'photos/{index}.jpg', jpeg_bytes)
    write_noise_video(tmp_path / 'clip.mp4', np.arange(9) / 25)
    out = tmp_path / 'out'
    detect = Detector.detect
    results = []

    def interrupt_fourth_image(*arguments):
        results.append(detect(*arguments))
        if len(results) == 4:  # in the middle of a batch
            signal.raise_signal(signal_number)
        return results[-1]

    monkeypatch.setattr(Detector, 'detect', interrupt_fourth_image)
    with handle_cli_errors():
        try:
            exit_code = invoke_predict(tmp_path / input_name, out=out).exit_code
        except SignalExit as error:
            exit_code = error.code
    assert exit_code == 128 + signal_number
    assert len(read_records(out)) == 3
    copies = out.glob('*.jpg') if input_name == 'photos' else read_frames(out / 'clip.mp4')
    assert len(list(copies)) == 3
    assert not list(out.glob('.partial*'))


@pytest.mark.parametrize('file_name, codec', [('a.mkv', 'mpeg4'), ('a.webm', 'libvpx')])
@pytest.mark.parametrize('audio_seconds', [0, 9])
def test_annotated_video_keeps_timestamps(file_name, codec, audio_seconds, fake_model, tmp_path):
    timestamps = [0, 0.04, 0.08, 1, 3, 3.04]
    video_path = write_noise_video(tmp_path / file_name, timestamps, audio_seconds, (65, 49), codec)
    assert invoke_predict(video_path, out=tmp_path / 'out').exit_code == 0
    assert [frame.time for frame in read_frames(tmp_path / 'out/a.mp4')] == pytest.approx(timestamps, abs=1e-3)


def test_unreadable_and_partly_read_inputs_are_reported(fake_model, jpeg_bytes, tmp_path, monkeypatch):
    directory = tmp_path / 'in'
    write_file(directory / 'locked/a.jpg', jpeg_bytes)
    write_file(directory / 'phone.heic', b'\0\0\0\x18ftypheic')
    write_file(directory / 'notes.docx', 'text')
    image = Image.new('RGB', (64, 48), 'red')
    for name in ('a.jfif', 'b.avif', 'c.gif'):
        image.save(directory / name)
    image.save(directory / 'stack.tif', save_all=True, append_images=[image])
    for name, size_fraction in (('truncated.avi', 0.95), ('short.mkv', 0.4)):
        video_path = write_noise_video(directory / name, np.arange(30) / 25)
        os.truncate(video_path, int(video_path.stat().st_size * size_fraction))
    scandir = os.scandir

    def scan_unless_locked(path):  # chmod would have no effect for root
        if str(path).endswith('locked'):
            raise PermissionError(13, 'Permission denied', path)
        return scandir(path)

    monkeypatch.setattr(os, 'scandir', scan_unless_locked)
    result = invoke_predict(directory, out=tmp_path / 'out')
    assert result.exit_code == 1
    for name in ('locked', 'phone.heic', 'notes.docx', 'stack.tif', 'truncated.avi', 'short.mkv'):
        assert name in result.stderr
    for stem in 'abc':
        assert cv2.imread(str(tmp_path / f'out/{stem}.jpg')).shape == (48, 64, 3)


def test_rerun_removes_temporary_files_and_outdated_explanation(small_model, scenes, tmp_path):
    image_path = scenes / 'val/00001.jpg'
    explanation_path = tmp_path / '00001.explain.jpg'
    invoke_predict(image_path, '--explain', out=tmp_path)
    assert cv2.imread(str(explanation_path)).shape == (240, 960, 3)
    write_file(tmp_path / '.partial.0123456789ab.json', '[')
    invoke_predict(image_path, out=tmp_path)
    assert not explanation_path.exists()
    assert not list(tmp_path.glob('.partial*'))


def test_input_named_like_explanation_is_not_removed(fake_model, jpeg_bytes, tmp_path):
    for name in ('a.jpg', 'a.explain.jpg'):
        write_file(tmp_path / 'in' / name, jpeg_bytes)
    out = tmp_path / 'out'
    invoke_predict(tmp_path / 'in', out=out)
    assert len(list(out.glob('*.jpg'))) == 2
    content = (out / 'a.explain.jpg').read_bytes()
    invoke_predict(tmp_path / 'in/a.jpg', out / 'a.explain.jpg', out=out)
    assert (out / 'a.explain.jpg').read_bytes() == content
