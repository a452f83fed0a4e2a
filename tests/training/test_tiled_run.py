"""Large photos with small objects: the plan, and one AP through validation and every interface."""

import json
import shutil

import cv2
import numpy as np
import pytest
from mmengine.config import Config

from benchmarks.mosaics import write_mosaics
from cornernet_mmdet import Detector, evaluate, train
from cornernet_mmdet.apis.export import export_onnx
from cornernet_mmdet.checkpoints.checkpoint import Checkpoint
from cornernet_mmdet.data.block_cache import BLOCK_DIRECTORY
from cornernet_mmdet.data.size_config import apply_size, get_test_size, get_tiling
from cornernet_mmdet.engine import Runner
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import LAYOUTS
from .planning import plan_cpu_run


def write_photos(root, size, boxes):
    LAYOUTS['plain'](root, dict(train={'a.jpg': (size, boxes)}, val={'b.jpg': (size, boxes)}))
    return root


def list_small_boxes(side):
    return [('no', 45 * index, 100, 45 * index + side, 100 + side) for index in range(100)]


@pytest.fixture(scope='module')
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp('photos'), (5120, 700), list_small_boxes(25))


@pytest.mark.parametrize('model', ['dino', 'mobile', 'tiny', 'r18', 'hg104'])
def test_every_preset_keeps_small_objects_of_large_photos_visible(model, photos):
    cfg = plan_cpu_run(photos, model)
    tiling = get_tiling(cfg)
    assert 20 <= 25 * tiling.magnification <= 25
    assert tiling.levels == 1
    assert cfg.train_dataloader.dataset.pipeline[2].tiling == cfg.model.tiling
    assert get_test_size(cfg) is None
    assert cfg.model.test_cfg.max_per_img == 100  # for each tile


def test_objects_larger_than_tile_add_levels(tmp_path):
    root = write_photos(tmp_path, (5120, 700), [*list_small_boxes(25), ('no', 100, 200, 3100, 600)])
    tiling = get_tiling(plan_cpu_run(root, 'dino'))
    assert 3000 * tiling.level_magnifications[-1] <= tiling.max_object_side


def test_large_photos_with_large_objects_are_not_tiled(tmp_path):
    cfg = plan_cpu_run(write_photos(tmp_path, (5120, 700), [('no', 100, 100, 900, 600)]), 'dino')
    assert (get_tiling(cfg), get_test_size(cfg)) == (None, 320)


def test_size_sets_magnification_or_turns_tiles_off(photos):
    assert get_tiling(plan_cpu_run(photos, 'dino', size=10_240)).magnification == 2
    assert get_tiling(plan_cpu_run(photos, 'dino', set=['model.tiling.magnification=0.5'])).magnification == 0.5
    assert get_tiling(plan_cpu_run(photos, 'dino', size=1024)) is None
    assert get_test_size(plan_cpu_run(photos, 'dino', set=['model.tiling=None'])) == 1024
    cfg = plan_cpu_run(photos, 'dino')
    cfg.size = 640
    apply_size(cfg)
    assert (get_tiling(cfg), get_test_size(cfg)) == (None, 640)
    assert 'tiling' not in cfg.train_dataloader.dataset.pipeline[2]


@pytest.mark.parametrize(
    'setting, message',
    [
        ('magnification=0', r'tiling.magnification must be float >= 0.01, got 0'),
        ('overlap=400', 'tiling.overlap must be at most half'),
        ('side=400', r"unknown keys \['side'\]"),
    ],
)
def test_invalid_tiling_is_rejected(setting, message, photos):
    with pytest.raises(InputError, match=message):
        plan_cpu_run(photos, set=[f'model.tiling.{setting}'])


@pytest.fixture(scope='module')
def tiled_run(checkpoint, scenes, tmp_path_factory):
    """Mosaics of scenes, and a run that fine-tunes ``checkpoint`` on them for two steps, in small tiles."""
    directory = tmp_path_factory.mktemp('tiled')
    write_mosaics(scenes, directory / 'data', grid_side=3)
    tiling = dict(magnification=1, size=448, overlap=96)
    overrides = {'train_cfg.max_iters': 2, 'model.tiling': tiling}
    train(directory / 'data', directory / 'run', weights=checkpoint, lr=1e-6, gpus=0, seed=0, set=overrides)
    return directory / 'data', directory / 'run'


@pytest.mark.slow
def test_validation_evaluate_and_test_loop_give_one_ap(tiled_run, tmp_path, float32):
    data, run = tiled_run
    assert not (run / BLOCK_DIRECTORY).exists()
    ap = evaluate(run / 'best.pth', data)['AP']
    assert ap > 0.3
    assert Checkpoint.read(run / 'best.pth').content['meta']['validation']['AP'] == pytest.approx(ap, abs=0.02)
    cfg = Config.fromfile(run / 'config.py')
    cfg.update(work_dir=str(tmp_path), load_from=str(run / 'best.pth'))
    assert Runner.from_cfg(cfg).test()['coco/bbox_mAP'] == pytest.approx(ap, abs=1e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_onnx_file_tiles_as_checkpoint_does(tiled_run, tmp_path, float32):
    data, run = tiled_run
    export_onnx(run / 'best.pth', tmp_path / 'a.onnx')
    expected_ap = evaluate(run / 'best.pth', data)['AP']
    assert evaluate(tmp_path / 'a.onnx', data)['AP'] == pytest.approx(expected_ap, abs=1e-3)


@pytest.mark.slow
def test_magnification_does_not_depend_on_image_size(tiled_run, scenes):
    detector = Detector(tiled_run[1] / 'best.pth')
    scene = cv2.imread(str(scenes / 'val/00001.jpg'))
    expected = detector(scene)
    photo = np.full((400, 2600, 3), 114, np.uint8)
    photo[100:340, 2000:2320] = scene
    distances = np.abs(detector(photo).boxes[:, None] - [2000, 100, 2000, 100] - expected.boxes).max(2)
    assert (distances.min(0) < 5).mean() >= 0.75


@pytest.mark.slow
@pytest.mark.thorough
def test_tiled_teacher_labels_images(tiled_run, scenes, tmp_path):
    data, run = tiled_run
    options = dict(model='tiny', teacher=run / 'best.pth', gpus=0, set={'train_cfg.max_iters': 2})
    with pytest.raises(InputError, match='needs --teacher-images'):
        train(scenes, tmp_path / 'run', **options)
    (tmp_path / 'images').mkdir()
    shutil.copy(data / 'val/val_0.jpg', tmp_path / 'images')
    train(scenes, tmp_path / 'run', teacher_images=tmp_path / 'images', **options)
    [(*_, boxes)] = json.loads((tmp_path / 'run/teacher/manifest.json').read_text())['unlabeled_images']
    teacher = Detector(run / 'best.pth')
    expected = teacher(data / 'val/val_0.jpg', score_thr=teacher.score_thr / 2)
    assert len(boxes) == pytest.approx(len(expected.boxes), abs=2)


def test_wide_view_of_many_large_objects_keeps_their_detail(tmp_path):
    boxes = [('no', 240 * index, 100, 240 * index + 230, 500) for index in range(20)]
    assert get_tiling(plan_cpu_run(write_photos(tmp_path, (5120, 700), boxes), 'dino')).magnification == 0.5
