"""Training with ``--teacher`` and ``--teacher-images``."""

import logging
import shutil

import cv2
import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS

import cornernet_mmdet
from cornernet_mmdet import Detector
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.data import teacher_targets
from cornernet_mmdet.data.synthetic import draw_scene
from cornernet_mmdet.engine.hooks.stop_hook import StopHook
from cornernet_mmdet.training import teacher_pass
from cornernet_mmdet.training.teacher_config import list_unlabeled_images
from cornernet_mmdet.utils.errors import InputError, SignalExit

from ..engine.helpers import SignalHook, assert_same_weights, cpu_only, read_logged_ap, run_tool
from ..models.comparison import assert_same_boxes
from ..processes import read_logged_records
from ..runs import invoke_cli
from .planning import plan_cpu_run, write_user_config

UNLABELED_COUNT = 4
SHORT_RUN = {
    'model.backbone.init_cfg': None,
    'train_cfg.max_iters': 4,
    'train_cfg.val_interval': 4,
    'default_hooks.checkpoint.interval': 4,
}


@pytest.fixture
def unlabeled(tmp_path):
    directory = tmp_path / 'unlabeled'
    (directory / 'nested').mkdir(parents=True)
    rng = np.random.default_rng(99)
    for index in range(UNLABELED_COUNT):
        cv2.imwrite(str(directory / 'nested' / f'{index}.png'), draw_scene(rng)[0])
    return directory


def train_student(scenes, run_directory, **options):
    defaults = dict(model='mobile', size=96, batch_size=2, seed=0, set=SHORT_RUN)
    return cornernet_mmdet.train(scenes, run_directory, **defaults | options)


def build_student_dataset(scenes, run_directory, start_time=0, **options):
    cfg = plan_cpu_run(scenes, **{name: value if name == 'minutes' else str(value) for name, value in options.items()})
    run_directory.mkdir(exist_ok=True)
    teacher_pass.link_teacher_outputs(cfg, run_directory)
    teacher_pass.prepare_teacher_outputs(cfg, DatasetReader(scenes), run_directory, start_time)
    return DATASETS.build(cfg.train_dataloader.dataset)


def test_unlabeled_images_get_teacher_boxes_under_dataset_labels(scenes, checkpoint, unlabeled, tmp_path, float32):
    dataset = build_student_dataset(scenes, tmp_path / 'run', teacher=checkpoint, teacher_images=unlabeled)
    teacher = Detector(checkpoint, 'cpu')
    classes = dataset.metainfo['classes']
    assert list(classes) != teacher.classes  # otherwise the labels would need no mapping
    infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    unlabeled_infos = [info for info in infos if 'scores' in info]
    assert (len(infos), len(unlabeled_infos)) == (12 + UNLABELED_COUNT, UNLABELED_COUNT)
    for info in unlabeled_infos:
        expected = teacher(info['img_path'], teacher.score_thr * teacher_targets.THRESHOLD_RATIOS[0])
        assert [classes[instance['bbox_label']] for instance in info['instances']] == list(expected.names) != []
        np.testing.assert_allclose([instance['bbox'] for instance in info['instances']], expected.boxes, atol=0.01)
    assert all('teacher_features' in dataset[index]['data_samples'] for index in range(len(dataset)))


def test_stored_features_align_with_teacher_on_same_image(checkpoint, scenes, float32):
    """The test-time padding of the teacher's input must not shift its features against the image."""
    teacher = teacher_pass.Teacher(checkpoint, 'cpu')
    image = cv2.resize(cv2.imread(str(scenes / 'val/00001.jpg')), (320, 208))
    output = teacher.compute_output(image)
    model = teacher.predictor.backend.model
    with torch.no_grad():
        inputs = model.data_preprocessor.normalize(torch.from_numpy(image).permute(2, 0, 1))[None]
        expected = torch.nn.functional.avg_pool2d(model.extract_feat(inputs)[-1], 4)[0]

    def compute_error(shift):
        sample_to_image = np.array([[1 / 320, 0, shift / 320], [0, 1 / 208, shift / 208], [0, 0, 1]])
        return (teacher_targets.warp_features(output, sample_to_image, (208, 320))[:-1] - expected).square().mean()

    assert compute_error(0) < 0.8 * min(compute_error(-8), compute_error(8))


def test_dataset_images_and_unreadable_files_are_skipped(scenes, unlabeled):
    shutil.copy(scenes / 'train/00001.jpg', unlabeled / 'train_copy.jpg')
    cv2.imwrite(str(unlabeled / 'val_copy.png'), cv2.imread(str(scenes / 'val/00001.jpg')))
    (unlabeled / 'broken.jpg').write_text('not an image')
    (unlabeled / 'notes.txt').touch()
    (unlabeled / 'earlier_run').mkdir()
    (unlabeled / 'earlier_run/last_checkpoint').touch()
    cv2.imwrite(str(unlabeled / 'earlier_run/loss.png'), np.eye(50, dtype=np.uint8) * 255)
    messages = []
    paths = list_unlabeled_images(str(unlabeled), DatasetReader(scenes), messages.append)
    assert paths == [str(unlabeled / 'nested' / f'{index}.png') for index in range(UNLABELED_COUNT)]
    assert 'broken.jpg' in messages[0]
    assert '2 images' in messages[1]


def test_timed_run_limits_teacher_and_reuses_its_outputs(scenes, checkpoint, unlabeled, tmp_path, caplog):
    options = dict(teacher=checkpoint, teacher_images=unlabeled)
    with caplog.at_level(logging.WARNING, 'cornernet_mmdet'):
        dataset = build_student_dataset(scenes, tmp_path / 'run', minutes=1, **options)  # it started at time 0
    assert len(dataset) == 12 + 1
    assert 'stops after 1 of 16 images' in caplog.text
    assert 'teacher_features' not in dataset[0]['data_samples']
    (output_path,) = (tmp_path / 'run/teacher').glob('*.npz')
    modification_time = output_path.stat().st_mtime_ns
    assert len(build_student_dataset(scenes, tmp_path / 'run', **options)) == 12 + UNLABELED_COUNT
    assert output_path.stat().st_mtime_ns == modification_time


def test_invalid_teacher_options_are_rejected_before_any_file_is_written(scenes, checkpoint, unlabeled, tmp_path):
    (tmp_path / 'empty').mkdir()
    shifting_config = write_user_config(
        tmp_path / 'shift.py',
        "train_dataloader = dict(dataset=dict(pipeline=[dict(type='RandomShift'), dict(type='PackDetInputs')]))",
    )
    other_teacher = torch.load(checkpoint)
    other_teacher['meta']['spec']['classes'] = ['star', 'a', 'b', 'c']
    torch.save(other_teacher, tmp_path / 'other.pth')
    cases = {
        'needs --teacher': dict(teacher=None, teacher_images=unlabeled),
        "teacher must be one path, got ''": dict(teacher=''),
        'teacher_images must be one path': dict(teacher_images=[unlabeled, unlabeled]),
        'cannot use the ONNX file': dict(teacher='model.onnx'),
        'missing.pth': dict(teacher='missing.pth'),
        'must be a directory': dict(teacher_images=checkpoint),
        'contains no images': dict(teacher_images=tmp_path / 'empty'),
        'adds no image: 5 of its 5': dict(teacher_images=scenes / 'val'),
        'other.pth lacks .*box': dict(teacher=tmp_path / 'other.pth', teacher_images=unlabeled),
        'cannot apply the transform RandomShift': dict(model=shifting_config),
    }
    for message, options in cases.items():
        with pytest.raises(InputError, match=message):
            cornernet_mmdet.train(scenes, tmp_path / 'run', **dict(model='tiny', teacher=checkpoint) | options)
    with pytest.raises(InputError, match='takes one directory'):
        invoke_cli('train', scenes, '--out', tmp_path / 'run', '--teacher-images', 'a', '--teacher-images', 'b')
    assert not (tmp_path / 'run').exists()
    assert plan_cpu_run(scenes, teacher=str(tmp_path / 'other.pth')).model.distillation.channels == 32


@cpu_only
@pytest.mark.slow
def test_student_resumes_exactly_after_moving_and_without_teacher(scenes, checkpoint, unlabeled, tmp_path, monkeypatch):
    teacher = shutil.copy(checkpoint, tmp_path / 'teacher.pth')
    options = dict(teacher=teacher, teacher_images=unlabeled)
    train_student(scenes, tmp_path / 'uninterrupted', **options)
    assert [path.name for path in (tmp_path / 'uninterrupted/teacher').iterdir()] == ['manifest.json']

    with monkeypatch.context() as patch:
        patch.setattr(StopHook, 'before_train_iter', SignalHook(2).before_train_iter, raising=False)
        with pytest.raises(SignalExit):
            train_student(scenes, tmp_path / 'interrupted', **options)
    teacher.unlink()
    run_directory = (tmp_path / 'interrupted').rename(tmp_path / 'moved')
    moved_images = unlabeled.rename(tmp_path / 'moved_images')
    with pytest.raises(InputError, match='pass their path as --teacher-images'):
        cornernet_mmdet.train(scenes, run_directory, resume=True)
    for path in (next(run_directory.glob('teacher/*.npz')), moved_images / 'nested/1.png'):
        content = path.read_bytes()
        path.write_bytes(content[:-100])
        with pytest.raises(InputError, match=f'{path.name} .*is missing or'):
            cornernet_mmdet.train(scenes, run_directory, resume=True, teacher_images=moved_images)
        path.write_bytes(content)
    (run_directory / 'teacher/user_file.npz').touch()
    for _ in range(2):  # the second call resumes a finished run
        cornernet_mmdet.train(scenes, run_directory, resume=True, teacher_images=moved_images)
    assert_same_weights(tmp_path / 'uninterrupted', run_directory)
    assert [path.name for path in run_directory.glob('teacher/*.npz')] == ['user_file.npz']


@pytest.mark.slow
@pytest.mark.thorough
def test_student_finetunes_tiles_and_exports_without_teacher(scenes, checkpoint, tmp_path, float32):
    run_directory = tmp_path / 'student'
    best_path = train_student(scenes, run_directory, teacher=checkpoint, set=SHORT_RUN | {'train_cfg.max_iters': 8})
    assert all(record['distill_loss'] > 0 for record in read_logged_records(run_directory) if 'loss' in record)
    last_weights = torch.load(run_directory / 'iter_8.pth')['state_dict']
    assert last_weights.keys() - torch.load(best_path)['state_dict'].keys() == {'distillation.projection.weight'}
    assert Detector(run_directory / 'iter_8.pth').spec.preset == 'mobile'
    run_tool('test', run_directory / 'config.py', best_path, '--work-dir', tmp_path / 'test')
    assert read_logged_ap(tmp_path / 'test') >= 0
    reused_cfg = plan_cpu_run(scenes, str(run_directory / 'config.py'))
    assert 'distillation' not in reused_cfg.model
    assert 'teacher_targets' not in reused_cfg.train_dataloader.dataset

    finetuned_path = cornernet_mmdet.train(
        scenes, tmp_path / 'finetuned', weights=best_path, epochs=1, seed=0, set=['model.test_cfg.score_thr=0']
    )
    detector = Detector(finetuned_path, 'cpu')
    image = cv2.imread(str(scenes / 'val/00001.jpg'))
    assert detector(cv2.repeat(image, 3, 3), 0, tile=True).boxes[:, 0].max() > 2 * image.shape[1]
    invoke_cli('export', finetuned_path, '--out', tmp_path / 'model.onnx')
    assert b'Loop' not in (tmp_path / 'model.onnx').read_bytes()
    assert_same_boxes(detector, Detector(tmp_path / 'model.onnx'), image)
