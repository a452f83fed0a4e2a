"""``predict --format`` writes datasets that training and the annotation tools' loaders can read."""

import functools
import itertools
import json
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cornernet_mmdet import Detector
from cornernet_mmdet.annotations.annotation_table import normalize_class_name
from cornernet_mmdet.annotations.formats import WRITERS
from cornernet_mmdet.annotations.formats.image_annotation import BoxAnnotation, ImageAnnotation
from cornernet_mmdet.cli.main import LabelFormat
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import snapshot_directory, write_file, write_images
from ..runs import invoke_cli
from .helpers import FakeBackend, patch_backend, read_dataset_boxes, write_noise_video

all_formats = pytest.mark.parametrize('label_format', WRITERS)
CLASS_NAMES = st.one_of(
    st.sampled_from(['no', '007', '~', 'a: b', '#', '<&">', '=1+1']),
    st.text(st.characters(categories=['L', 'N', 'P', 'S', 'Zs']), max_size=8),
)
CLASS_LISTS = st.lists(CLASS_NAMES.filter(str.strip).map(normalize_class_name), min_size=1, max_size=4, unique=True)
IMAGE_SIZES = st.tuples(st.integers(2, 3000), st.integers(2, 60))
FILE_STEMS = st.text(st.sampled_from('aé猫 .%&#+?<\'"-'), max_size=5)
EXAMPLE_CLASSES = ['hard hat', 'zèbre & <co>']
EXAMPLE_BOXES = [
    BoxAnnotation(EXAMPLE_CLASSES[1], (10.25, 20, 80.5, 60), 0.9),
    BoxAnnotation(EXAMPLE_CLASSES[0], (0, 0, 200, 9), 0.5),
]
EXAMPLE_ANNOTATIONS = [ImageAnnotation('a 1.jpg', (200, 100), EXAMPLE_BOXES), ImageAnnotation('empty.png', (40, 60))]


@pytest.fixture
def fake_model(monkeypatch):
    patch_backend(monkeypatch, FakeBackend(batch_size=8))


def invoke_predict(*arguments, out, label_format='yolo'):
    """Run the command with the backend that ``patch_backend`` has set."""
    return invoke_cli('predict', 'patched.pth', *arguments, '--out', out, '--format', label_format)


def write_blank_images(directory, annotations):
    write_images(directory, {annotation.image: (annotation.size, []) for annotation in annotations})


def write_dataset(root, label_format, annotations, classes):
    writer = WRITERS[label_format]
    write_blank_images(root / writer.IMAGE_DIRECTORY, annotations)
    for name, text in writer.serialize_annotations(annotations, classes):
        write_file(root / name, text)
    return root


def convert_to_rows(annotations):
    """Return ``annotations`` in the form of ``read_dataset_boxes``."""
    return {annotation.image: [(shape.name, *shape.box) for shape in annotation.shapes] for annotation in annotations}


@st.composite
def generate_interval(draw, side):
    """Generate a start and an end within ``side``, in steps of 0.01 pixels and at least 1 pixel apart."""
    start = draw(st.integers(0, 100 * (side - 1)))
    return start / 100, draw(st.integers(start + 100, 100 * side)) / 100


@st.composite
def generate_dataset(draw):
    classes = draw(CLASS_LISTS)
    annotations = []
    for index in range(draw(st.integers(1, 3))):
        size = draw(IMAGE_SIZES)
        objects = st.tuples(st.sampled_from(classes), *map(generate_interval, size))
        rows = draw(st.lists(objects, max_size=4, unique=True))
        boxes = [BoxAnnotation(name, (x1, y1, x2, y2), 0.5) for name, (x1, x2), (y1, y2) in rows]
        annotations.append(ImageAnnotation(f'{index}{draw(FILE_STEMS)}z.png', size, boxes))
    return annotations, classes


def test_format_option_offers_every_writer():
    assert list(LabelFormat) == list(WRITERS)


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(dataset=generate_dataset())
def test_boxes_round_trip_in_every_format(dataset, tmp_path_factory):
    annotations, classes = dataset
    for label_format in WRITERS:
        root = write_dataset(tmp_path_factory.mktemp('dataset'), label_format, annotations, classes)
        assert read_dataset_boxes(root) == convert_to_rows(annotations), label_format


@pytest.fixture(scope='module')
def expected_detections(small_detector, scenes):
    """The detections of four scenes, by the content of the image file."""
    files = sorted(scenes.glob('val/*'))[:4]
    return {file.read_bytes(): small_detector(file, 0.05, max_boxes=3) for file in files}


@all_formats
def test_dataset_has_copy_and_boxes_of_every_readable_image(
    label_format, small_detector, expected_detections, tmp_path, monkeypatch
):
    patch_backend(monkeypatch, small_detector.backend)
    names = ['a.jpg', 'test/A.jpg', 'val/classes.jpg', 'b.jpg.jpg']
    for name, content in zip(names, expected_detections, strict=True):
        write_file(tmp_path / 'in' / name, content)
    write_file(tmp_path / 'in/broken.jpg', 'text')
    out = tmp_path / 'out'
    result = invoke_predict(tmp_path / 'in', '--score-thr', 0.05, '--max-boxes', 3, out=out, label_format=label_format)
    assert result.exit_code == 1
    assert 'broken.jpg' in result.stderr
    rows_by_image = read_dataset_boxes(out)
    names_by_content = {file.read_bytes(): file.name for file in out.glob('*/*.jpg')}
    assert len(rows_by_image) == len(names_by_content) == 4
    for content, expected in expected_detections.items():
        assert expected.names
        rows = rows_by_image[names_by_content[content]]
        assert [row[0] for row in rows] == expected.names
        np.testing.assert_allclose([row[1:] for row in rows], expected.boxes, atol=0.011)


@all_formats
def test_dataset_includes_images_without_boxes(label_format, fake_model, scenes, tmp_path):
    invoke_predict(scenes / 'val', '--score-thr', 1, out=tmp_path, label_format=label_format)
    assert list(read_dataset_boxes(tmp_path).values()) == [[]] * 5


def test_existing_dataset_is_not_overwritten(fake_model, scenes, tmp_path):
    invoke_predict(scenes / 'val', out=tmp_path)
    snapshot = snapshot_directory(tmp_path)
    with pytest.raises(InputError, match='not empty'):
        invoke_predict(scenes / 'train', out=tmp_path)
    assert snapshot_directory(tmp_path) == snapshot


def test_predict_skips_dataset_in_subdirectory_of_input(fake_model, scenes, tmp_path):
    write_file(tmp_path / 'a.jpg', (scenes / 'val/00001.jpg').read_bytes())
    for source, output_name in ((tmp_path, 'first'), (tmp_path, 'second'), (tmp_path / 'second', 'third')):
        invoke_predict(source, out=tmp_path / output_name)
        assert list(read_dataset_boxes(tmp_path / output_name)) == ['a.jpg']


def test_detector_skips_dataset_in_subdirectory_of_input(fake_model, scenes, tmp_path):
    write_file(tmp_path / 'a.jpg', (scenes / 'val/00001.jpg').read_bytes())
    invoke_predict(tmp_path, out=tmp_path / 'dataset')
    detector = Detector(FakeBackend())
    assert [detections.file for detections in detector(tmp_path)] == [str(tmp_path / 'a.jpg')]
    assert len(list(detector(tmp_path / 'dataset'))) == 1


def test_signal_leaves_complete_dataset_of_sampled_frames(fake_model, tmp_path, monkeypatch):
    video_path = write_noise_video(tmp_path / 'clip.mp4', np.arange(9) / 25)
    out = tmp_path / 'out'
    detect = Detector.detect
    call_counter = itertools.count(1)

    def interrupt_third_frame(*arguments):
        if next(call_counter) == 3:
            signal.raise_signal(signal.SIGINT)
        return detect(*arguments)

    monkeypatch.setattr(Detector, 'detect', interrupt_third_frame)
    assert invoke_predict(video_path, '--every', 4, out=out, label_format='coco').exit_code == 130
    assert list(read_dataset_boxes(out)) == ['clip_000000.jpg', 'clip_000004.jpg']
    assert cv2.imread(str(out / 'images/clip_000004.jpg')).shape == (48, 64, 3)


def load_with_pycocotools(root):
    coco = pytest.importorskip('pycocotools.coco').COCO(str(root / 'annotations/instances_default.json'))

    def convert_record(record):
        x, y, width, height = record['bbox']
        return coco.cats[record['category_id']]['name'], x, y, x + width, y + height

    return {image['file_name']: list(map(convert_record, coco.imgToAnns[image['id']])) for image in coco.imgs.values()}


def load_with_supervision(root):
    paths = [str(root / name) for name in ('images', 'labels', 'data.yaml')]
    dataset = pytest.importorskip('supervision').DetectionDataset.from_yolo(*paths)
    rows_by_image = {}
    for path, detections in dataset.annotations.items():
        objects = zip(detections.class_id, detections.xyxy, strict=True)
        rows_by_image[Path(path).name] = [(dataset.classes[label], *box) for label, box in objects]
    return rows_by_image


def load_with_datumaro(datumaro_format, root):
    """Load the dataset with the library that CVAT uses to import COCO and VOC."""
    datumaro = pytest.importorskip('datumaro')
    dataset = datumaro.Dataset.import_from(str(root), datumaro_format)
    categories = dataset.categories()[datumaro.AnnotationType.label]
    assert all(item.media.has_data for item in dataset)
    return {
        Path(item.media.path).name: [(categories[box.label].name, *box.points) for box in item.annotations]
        for item in dataset
    }


def load_with_labelme(root):
    read_label_file = pytest.importorskip('labelme._label_file').read_label_file
    label_files = [read_label_file(str(path)) for path in root.glob('images/*.json')]
    return {
        file.image_path: [(shape['label'], *shape['points'][0], *shape['points'][1]) for shape in file.shapes]
        for file in label_files
    }


def load_with_label_studio(root):
    """Validate the tasks with Label Studio's SDK, accept their predictions, and export those with its converter."""
    config = (root / 'label_config.xml').read_text()
    interface = pytest.importorskip('label_studio_sdk.label_interface').LabelInterface(config)
    tasks = json.loads((root / 'tasks.json').read_text())
    assert all(interface.validate_prediction(task['predictions'][0]) for task in tasks)
    accepted = [dict(id=index, data=task['data'], annotations=task['predictions']) for index, task in enumerate(tasks)]
    write_file(root / 'export.json', json.dumps(accepted))
    converter = pytest.importorskip('label_studio_sdk.converter').Converter(config, None, download_resources=False)
    converter.convert_to_yolo(str(root / 'export.json'), str(root / 'export'), is_dir=False)
    write_blank_images(root / 'export/images', EXAMPLE_ANNOTATIONS)
    return read_dataset_boxes(root / 'export')


@pytest.mark.parametrize(
    'label_format, load_dataset',
    [
        ('coco', load_with_pycocotools),
        ('coco', functools.partial(load_with_datumaro, 'coco_instances')),
        ('yolo', load_with_supervision),
        ('voc', functools.partial(load_with_datumaro, 'voc_detection')),
        ('cvat', functools.partial(load_with_datumaro, 'cvat')),
        ('labelme', load_with_labelme),
        ('label-studio', load_with_label_studio),
    ],
)
def test_third_party_loader_reads_same_boxes(label_format, load_dataset, tmp_path):
    """Loaders that are not in the dev extra are skipped. docs/contributing.md says how to install them."""
    rows_by_image = load_dataset(write_dataset(tmp_path, label_format, EXAMPLE_ANNOTATIONS, EXAMPLE_CLASSES))
    expected = convert_to_rows(EXAMPLE_ANNOTATIONS)
    assert rows_by_image.keys() == expected.keys()
    for image_name, rows in rows_by_image.items():
        rounded_rows = [(name, *(round(float(value), 2) for value in box)) for name, *box in rows]
        assert sorted(rounded_rows) == sorted(expected[image_name])
