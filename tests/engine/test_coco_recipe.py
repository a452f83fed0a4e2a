"""The documented COCO commands, on a miniature with COCO's file names, id gaps, crowd regions and empty images."""

import json
import os
import re
import shlex
import shutil

import pytest
import torch
from mmdet.datasets import CocoDataset
from pycocotools.coco import COCO

from cornernet_mmdet.data.synthetic import write_scenes

from ..helpers import CONFIGS, ROOT
from .helpers import read_logged_ap, read_logged_steps, run_distributed_tool

pytestmark = pytest.mark.slow

# The documented run has eight ranks, which take minutes on two cores. test_distributed.py covers two and three.
RANK_COUNT = int(os.environ.get('CORNERNET_RANKS', 1))
BATCH_SIZE = 2
# COCO's 80 category ids range from 1 to 90.
CATEGORY_IDS = [value for value in range(1, 91) if value not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
SMALL_CONFIG = f"""
_base_ = [{str(CONFIGS / 'cornernet_hg104.py')!r}]
model = dict(
    backbone=dict(downsample_times=2, stage_channels=[16] * 3, stage_blocks=[1] * 3, feat_channel=16),
    bbox_head=dict(in_channels=16),
    test_cfg=dict(distance_threshold=100),
)
train_pipeline = _base_.train_pipeline
train_pipeline[2].update(size=127)
train_dataloader = dict(batch_size={BATCH_SIZE}, num_workers=1, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(num_workers=0)
test_dataloader = dict(num_workers=0)
randomness = dict(seed=0)
default_hooks = dict(logger=dict(interval=1))
"""


def convert_split(scenes, source_split, image_directory, first_id):
    """Copy the images of a split under COCO's file names, and return its annotations with COCO's ids."""
    content = json.loads((scenes / f'annotations/{source_split}.json').read_text())
    image_directory.mkdir()
    for image in content['images']:
        source_file = scenes / source_split / image['file_name']
        image['id'] = first_id + 37 * image['id']
        image['file_name'] = f'{image["id"]:012d}.jpg'
        shutil.copy(source_file, image_directory / image['file_name'])
    for annotation in content['annotations']:
        annotation['image_id'] = first_id + 37 * annotation['image_id']
        annotation['category_id'] = CATEGORY_IDS[19 * annotation['category_id']]
    empty_image_id = content['images'][0]['id']
    annotations = [annotation for annotation in content['annotations'] if annotation['image_id'] != empty_image_id]
    annotations.append(annotations[0] | dict(id=900_100_000_001, iscrowd=1, bbox=[0, 0, 200, 100]))
    categories = [
        dict(id=category_id, name=name)
        for category_id, name in zip(CATEGORY_IDS, CocoDataset.METAINFO['classes'], strict=True)
    ]
    return content | dict(info={}, categories=categories, annotations=annotations)


def write_miniature_coco(root):
    """Write a dataset in which each rank gets two full batches and one more image, as in COCO."""
    scenes = root / 'scenes'
    write_scenes(scenes, train=RANK_COUNT * (2 * BATCH_SIZE + 1) + 1, val=RANK_COUNT + 1)
    contents = {
        'instances_train2017': convert_split(scenes, 'train', root / 'train2017', first_id=9),
        'instances_val2017': convert_split(scenes, 'val', root / 'val2017', first_id=139),
        'image_info_test-dev2017': convert_split(scenes, 'val', root / 'test2017', first_id=500_001),
    }
    del contents['image_info_test-dev2017']['annotations']
    (root / 'annotations').mkdir()
    for name, content in contents.items():
        (root / f'annotations/{name}.json').write_text(json.dumps(content))
    shutil.rmtree(scenes)


def read_submission_arguments():
    """Return the options of the documented command that writes a test-dev submission."""
    manual = (ROOT / 'docs/mmdetection.md').read_text()
    (arguments,) = re.findall(r'tools/dist_test.sh \S+ \S+ 8 ([^`]*test-dev[^`]*?)\nzip', manual)
    return shlex.split(arguments.replace('\\\n', ''))


def test_coco_recipe_trains_resumes_tests_and_writes_submission(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    coco_root = tmp_path / 'data/coco'
    write_miniature_coco(coco_root)
    config = tmp_path / 'small.py'
    config.write_text(SMALL_CONFIG)
    work_dir = tmp_path / 'work_dirs/small'

    run_distributed_tool(RANK_COUNT, 'train', config, '--cfg-options', 'train_cfg.max_epochs=1')
    run_distributed_tool(RANK_COUNT, 'train', config, '--resume', '--cfg-options', 'train_cfg.max_epochs=2')
    assert read_logged_steps(work_dir) == [1, 2, 3, 4, 5, 6]
    checkpoint = work_dir / 'epoch_2.pth'
    content = torch.load(checkpoint)
    assert content['meta']['spec']['classes'] == list(CocoDataset.METAINFO['classes'])
    # After six steps no two corners have the same class, so suppress all classes but the last.
    for corner in ('top_left', 'bottom_right'):
        content['state_dict'][f'bbox_head.stacks.1.{corner}.heatmap.out.bias'][:-1] -= 50
    torch.save(content, checkpoint)

    tta_options = ['--tta', '--work-dir', 'tta', '--cfg-options', 'test_evaluator.outfile_prefix=val']
    run_distributed_tool(RANK_COUNT, 'test', config, checkpoint, *tta_options)
    ground_truth = COCO(coco_root / 'annotations/instances_val2017.json')
    detections = ground_truth.loadRes(str(tmp_path / 'val.bbox.json'))
    assert set(detections.imgToAnns) == set(ground_truth.imgs)
    assert read_logged_ap(tmp_path / 'tta') >= 0

    run_distributed_tool(RANK_COUNT, 'test', config, checkpoint, *read_submission_arguments())
    (submission,) = [json.loads(file.read_text()) for file in tmp_path.glob('detections_test-dev2017_*.json')]
    images = json.loads((coco_root / 'annotations/image_info_test-dev2017.json').read_text())['images']
    assert {detection['image_id'] for detection in submission} == {image['id'] for image in images}
    assert {detection['category_id'] for detection in submission} == {90}
    assert len(submission) <= 100 * len(images)
