"""``predict`` writes its output incrementally, and never replaces a file that the user saves meanwhile."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from cornernet_mmdet.annotations.formats import WRITERS
from cornernet_mmdet.annotations.formats.image_annotation import ImageAnnotation
from cornernet_mmdet.inference.video.video_io import read_frames
from cornernet_mmdet.inference.writers import dataset, schedule
from cornernet_mmdet.utils import fileio, ownership
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import write_file
from .helpers import read_dataset_boxes, run_predict, write_noise_video, write_numbered_images

all_formats = pytest.mark.parametrize('label_format', WRITERS)
INDEX_FILES = {'coco': 'annotations/instances_default.json', 'cvat': 'annotations.xml', 'label-studio': 'tasks.json'}
USER_CONTENT = b'saved by the user'


def list_images(directory):
    return sorted(path.name for path in directory.rglob('*.png'))


def assert_complete_dataset(directory):
    boxes_by_image = read_dataset_boxes(directory)
    assert sorted(boxes_by_image) == list_images(directory)
    assert all(len(boxes) == 1 for boxes in boxes_by_image.values())


def read_record_names(path):
    return [record['file_name'] for record in json.loads(path.read_text())]


def make_save_callback(image_index, path):
    """Return an ``on_image`` callback that saves a user's file at ``path`` before image ``image_index``."""

    def save_file(index):
        if index == image_index:
            write_file(path, USER_CONTENT)

    return save_file


def make_copy_callback(image_index, source, destination):
    """Return an ``on_image`` callback that copies the output directory in the state that SIGKILL would leave."""

    def copy_directory(index):
        if index == image_index:
            shutil.copytree(source, destination)

    return copy_directory


@all_formats
def test_kill_keeps_annotations_of_every_finished_image(label_format, tmp_path, monkeypatch):
    on_image = make_copy_callback(25, tmp_path / 'out', tmp_path / 'killed')
    run_predict(
        monkeypatch, write_numbered_images(tmp_path / 'in', 26), tmp_path / 'out', on_image, label_format=label_format
    )
    assert len(list_images(tmp_path / 'killed')) == 25
    assert_complete_dataset(tmp_path / 'killed')


@all_formats
def test_image_appears_only_after_its_annotations(label_format, tmp_path, monkeypatch):
    is_due = itertools.cycle([False, True])
    monkeypatch.setattr(schedule.RewriteSchedule, 'is_due', property(lambda _: next(is_due)))
    link = os.link
    checked_names = []

    def link_and_check(source, target):
        link(source, target)
        if target.suffix == '.png':
            label_files = [path for path in (tmp_path / 'out').rglob('[!.]*.*') if path.suffix != '.png']
            assert any(path.stem == target.stem or target.name in path.read_text() for path in label_files)
            checked_names.append(target.name)

    monkeypatch.setattr(os, 'link', link_and_check)
    run_predict(monkeypatch, write_numbered_images(tmp_path / 'in', 5), tmp_path / 'out', label_format=label_format)
    assert len(checked_names) == 5
    assert_complete_dataset(tmp_path / 'out')


@all_formats
@pytest.mark.parametrize('failing_call', ['fsync', 'link'])
@pytest.mark.parametrize('success_count', [7, 8, 9])
def test_full_disk_leaves_complete_dataset(label_format, failing_call, success_count, tmp_path, monkeypatch):
    inputs = write_numbered_images(tmp_path / 'in', 12)
    call_counter = itertools.count()
    module, name = dict(fsync=(os, 'fsync'), link=(ownership, 'rename_without_replacing'))[failing_call]
    function = getattr(module, name)

    def fail_when_full(*arguments):
        if next(call_counter) >= success_count:
            raise OSError(errno.ENOSPC, 'No space left on device')
        return function(*arguments)

    monkeypatch.setattr(module, name, fail_when_full)
    with pytest.raises(OSError, match='could not be written: No space'):
        run_predict(monkeypatch, inputs, tmp_path / 'out', label_format=label_format)
    assert_complete_dataset(tmp_path / 'out')
    assert not list(tmp_path.rglob(fileio.TEMPORARY_FILE_PATTERN))


@pytest.mark.parametrize(
    'label_format, name',
    [
        ('labelme', 'images/00.json'),
        ('labelme', 'images/03.json'),
        ('yolo', 'labels/00.txt'),
        ('yolo', 'labels/03.txt'),
        ('yolo', 'labels/classes.txt'),
        ('yolo', 'data.yaml'),
        ('voc', 'Annotations/03.xml'),
        ('voc', 'ImageSets/Main/default.txt'),
        ('label-studio', 'label_config.xml'),
    ],
)
@pytest.mark.parametrize('image_index', [0, 2])
def test_label_file_saved_during_run_is_kept(label_format, name, image_index, tmp_path, monkeypatch):
    on_image = make_save_callback(image_index, tmp_path / 'out' / name)
    run_predict(
        monkeypatch, write_numbered_images(tmp_path / 'in', 5), tmp_path / 'out', on_image, label_format=label_format
    )
    assert (tmp_path / 'out' / name).read_bytes() == USER_CONTENT
    assert list_images(tmp_path / 'out') == list_images(tmp_path / 'in')


@pytest.mark.parametrize('label_format', INDEX_FILES)
def test_index_file_saved_during_run_stops_run(label_format, tmp_path, monkeypatch):
    path = tmp_path / 'out' / INDEX_FILES[label_format]
    inputs = write_numbered_images(tmp_path / 'in', 5)
    with pytest.raises(InputError, match=r'is kept.*stopped after 2 images'):
        run_predict(monkeypatch, inputs, tmp_path / 'out', make_save_callback(2, path), label_format=label_format)
    assert path.read_bytes() == USER_CONTENT
    assert list_images(tmp_path / 'out') == ['00.png', '01.png']


@pytest.mark.parametrize('label_format', ['yolo', 'coco'])
@pytest.mark.parametrize('is_racing', [False, True])
def test_image_saved_during_run_is_kept_and_gets_no_annotations(label_format, is_racing, tmp_path, monkeypatch):
    path = tmp_path / 'out/images/01.png'
    save_file = make_save_callback(1, path)
    indices = itertools.count()

    def sync_and_save(file):
        fileio.sync_file(file)
        save_file(next(indices))

    if is_racing:  # the user's file appears after the image's name is chosen
        monkeypatch.setattr(dataset, 'sync_file', sync_and_save)
    on_image = make_save_callback(None if is_racing else 1, path)
    run_predict(
        monkeypatch, write_numbered_images(tmp_path / 'in', 3), tmp_path / 'out', on_image, label_format=label_format
    )
    assert path.read_bytes() == USER_CONTENT
    path.unlink()
    assert list_images(tmp_path / 'out') == ['00.png', '01_2.png', '02.png']
    assert_complete_dataset(tmp_path / 'out')


def test_index_rewrites_are_linear_in_image_count(tmp_path, monkeypatch):
    """On a simulated clock, an image takes 20 ticks to predict and 1 tick to serialize."""
    ticks = dict(predicting=0, serializing=0)
    write = WRITERS['coco'].serialize_annotations

    def write_and_count(annotations, classes):
        ticks['serializing'] += len(annotations)
        return write(annotations, classes)

    monkeypatch.setattr(WRITERS['coco'], 'serialize_annotations', write_and_count)
    monkeypatch.setattr(schedule, 'time', SimpleNamespace(monotonic=lambda: sum(ticks.values())))
    writer = dataset.DatasetWriter(tmp_path, 'coco', ['cell'])
    for index in range(600):
        ticks['predicting'] += 20
        writer.add_image(ImageAnnotation(f'{index}.png', (1, 1)), Path.touch)
    writer.flush()
    assert len(list_images(tmp_path)) == 600
    assert ticks['serializing'] < 8 * 600  # a rewrite after every image takes 300 * 600


def test_directories_with_equal_file_names_prefix_their_files(tmp_path, monkeypatch):
    inputs = [tmp_path / name / 'video.mp4' for name in ('cam1', 'cam2')]
    for path in inputs:
        path.parent.mkdir()
        write_noise_video(path, [0])
    run_predict(monkeypatch, inputs, tmp_path / 'out', label_format='yolo')
    assert sorted(read_dataset_boxes(tmp_path / 'out')) == ['cam1_video_000000.jpg', 'cam2_video_000000.jpg']


def test_videos_with_equal_stems_keep_frame_index_last(tmp_path, monkeypatch):
    inputs = [tmp_path / 'clip.mp4', tmp_path / 'clip.mkv']
    for path in inputs:
        write_noise_video(path, [0])
    run_predict(monkeypatch, inputs, tmp_path / 'out', label_format='yolo')
    assert sorted(read_dataset_boxes(tmp_path / 'out')) == ['clip_000000.jpg', 'clip_2_000000.jpg']


def test_kill_keeps_records_of_every_copy_and_of_earlier_run(tmp_path, monkeypatch):
    inputs = write_numbered_images(tmp_path / 'in', 8)
    output_directory = tmp_path / 'out'
    for name in ('first', 'second'):
        run_predict(monkeypatch, inputs, output_directory, make_copy_callback(5, output_directory, tmp_path / name))
    finished_names = list_images(tmp_path / 'first')
    assert finished_names
    assert read_record_names(tmp_path / 'first/predictions.json') == finished_names
    assert read_record_names(tmp_path / 'second/predictions.incomplete.json') == finished_names
    assert len(read_record_names(tmp_path / 'second/predictions.json')) == 8
    assert [path.name for path in output_directory.glob('*.json')] == ['predictions.json']


@pytest.mark.parametrize('name', ['predictions.json', 'frames.json', '03.png', 'clip.mp4'])
@pytest.mark.parametrize('is_rerun', [False, True])
def test_output_is_redirected_if_user_saves_its_path(name, is_rerun, tmp_path, monkeypatch):
    inputs = [*write_numbered_images(tmp_path / 'in', 4), tmp_path / 'clip.mp4']
    write_noise_video(inputs[-1], np.arange(2) / 25)
    path = tmp_path / 'out' / name
    if is_rerun:
        run_predict(monkeypatch, inputs, path.parent)
    assert run_predict(monkeypatch, inputs, path.parent, make_save_callback(3, path))
    assert path.read_bytes() == USER_CONTENT
    redirected_path = path.with_stem(f'{path.stem}_2')
    if name == '03.png':
        assert cv2.imread(str(redirected_path)).shape == (16, 16, 3)
    elif name == 'clip.mp4':
        assert len(list(read_frames(redirected_path))) == 2
    else:
        assert read_record_names(redirected_path)[-2:] == ['clip.mp4'] * 2
    assert len(read_record_names(max(path.parent.glob('predictions*.json')))) == 6


def test_rerun_deletes_no_user_file(tmp_path, monkeypatch):
    inputs = write_numbered_images(tmp_path / 'in', 3)
    run_predict(monkeypatch, inputs, tmp_path / 'out')
    write_file(tmp_path / 'out/.partial.notes.json', USER_CONTENT)
    run_predict(
        monkeypatch, inputs, tmp_path / 'out', make_save_callback(0, tmp_path / 'out/02.png'), write_copies=False
    )
    assert list_images(tmp_path / 'out') == ['02.png']
    assert (tmp_path / 'out/.partial.notes.json').read_bytes() == USER_CONTENT
