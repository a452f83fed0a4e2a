"""The AP of ``evaluate`` and of validation: equal to pycocotools, with a box limit that is derived from the data."""

import contextlib
import io
import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import METRICS, RUNNERS
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.data import LabelledImages
from cornernet_mmdet.data.config_overrides import apply_dataset_overrides
from cornernet_mmdet.evaluation.average_precision import (
    GroundTruthBoxes,
    average_valid_entries,
    compute_pr_curves,
    match_predictions,
    rank_predictions,
)
from cornernet_mmdet.evaluation.evaluator import evaluate_split
from cornernet_mmdet.utils.box_predictions import BoxPredictions

from ..dataset_writers import make_coco_dict, write_file, write_images
from ..helpers import load_config, make_detector
from ..runs import make_small_config
from ..scripted_model import build_scripted_model

GRID_BOXES = [(x, y, x + 8, y + 8) for x in range(4, 320, 16) for y in range(4, 240, 16)]  # 300 boxes
COCO_CLASSES = list(LabelledImages.METAINFO['classes'])
IMAGE_IDS = [139, 285, 632]


def find_white_squares(view):
    components = cv2.connectedComponentsWithStats((view[0] > 0.1).numpy().astype(np.uint8))[2][1:].tolist()
    return [
        [x, y, x + width, y + height, 0, 0.9 - index / 1e4] for index, (x, y, width, height, _) in enumerate(components)
    ]


@pytest.fixture
def crowded_dataset(tmp_path):
    """One image per split, with a white square at each of ``GRID_BOXES``."""
    for background_value, split in enumerate(('train', 'val')):
        image = np.full((240, 320, 3), background_value, np.uint8)
        for x1, y1, x2, y2 in GRID_BOXES:
            image[y1:y2, x1:x2] = 255
        write_file(tmp_path / f'data/{split}/a.png', cv2.imencode('.png', image)[1].tobytes())
        coco_dict = make_coco_dict({'a.png': ((320, 240), [('no', *box) for box in GRID_BOXES])}, ['no'])
        write_file(tmp_path / f'data/{split}.json', json.dumps(coco_dict))
    return tmp_path / 'data'


def test_evaluate_scores_all_objects_of_crowded_image(crowded_dataset):
    detector = make_detector(build_scripted_model(find_white_squares, 1), ['no'], None)
    summary = evaluate_split(detector, DatasetReader(crowded_dataset).read_split('val'))
    assert summary['AP'] == pytest.approx(1)
    assert not any(summary['errors'].values())
    assert len(detector(crowded_dataset / 'val/a.png', summary['best_score_thr']).boxes) == len(GRID_BOXES)


def test_box_limit_below_default_is_not_raised(crowded_dataset):
    detector = make_detector(build_scripted_model(find_white_squares, 1, max_per_img=10), ['no'], None)
    assert len(detector(crowded_dataset / 'val/a.png').boxes) == 10


@pytest.mark.parametrize('proposal_nums, expected_ap', [(None, 1), ((300, 500, 1000), 1), ((1, 10, 100), 0.337)])
def test_validation_box_limit_follows_data_or_proposal_nums(proposal_nums, expected_ap, crowded_dataset, tmp_path):
    cfg = make_small_config('cornernet_tiny', crowded_dataset, tmp_path / 'run')
    cfg.val_dataloader.dataset.update(indices=None, pipeline=load_config('cornernet_hg104').test_pipeline)
    if proposal_nums:
        cfg.val_evaluator.proposal_nums = proposal_nums
    runner = RUNNERS.build(cfg)
    runner.model = build_scripted_model(find_white_squares, 1)
    runner.hooks[:] = [hook for hook in runner.hooks if 'EMA' not in type(hook).__name__]
    assert runner.val()['coco/bbox_mAP'] == expected_ap


def to_category_id(label):
    return 3 * label + 7


def make_random_coco(seed, class_names):
    """Return a COCO dict, and detections near its boxes in COCO's result format.

    The dict has non-contiguous ids, crowd regions, mask areas, and boxes that extend past the image.
    """
    rng = np.random.default_rng(seed)
    annotations = []
    detections = []
    for annotation_id in range(1, 40):
        box = [*rng.uniform(0, 150, 2).tolist(), *rng.uniform(0.5, 120, 2).tolist()]
        ids = dict(image_id=int(rng.choice(IMAGE_IDS)), category_id=to_category_id(int(rng.integers(3))))
        is_crowd = annotation_id % 9 == 0
        annotations.append(dict(ids, id=annotation_id, bbox=box, area=box[2] * box[3] / 3, iscrowd=int(is_crowd)))
        for _ in range(rng.integers(1, 3)):
            jittered_box = np.float32(box * rng.uniform(0.9, 1.1, 4)).tolist()
            detections.append(dict(ids, bbox=jittered_box, score=float(np.float32(rng.uniform()))))
    categories = [dict(id=to_category_id(label), name=name) for label, name in enumerate(class_names)]
    images = [dict(id=image_id, file_name=f'{image_id}.jpg', width=200, height=200) for image_id in IMAGE_IDS]
    return dict(info={}, categories=categories, images=images, annotations=annotations), detections


def extract_boxes_and_labels(records):
    """Return the x1, y1, x2, y2 boxes and the labels of records from :func:`make_random_coco`."""
    boxes = np.array([record['bbox'] for record in records], float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    category_ids = np.array([record['category_id'] for record in records], int)
    return boxes, np.searchsorted(to_category_id(np.arange(3)), category_ids)


def get_image_predictions(detections, image_id):
    records = [detection for detection in detections if detection['image_id'] == image_id]
    boxes, labels = extract_boxes_and_labels(records)
    return BoxPredictions(boxes, np.array([record['score'] for record in records]), labels)


def compute_pycocotools_stats(coco_dict, detections):
    with contextlib.redirect_stdout(io.StringIO()):
        coco_api = COCO()
        coco_api.dataset = coco_dict
        coco_api.createIndex()
        coco_eval = COCOeval(coco_api, coco_api.loadRes([dict(detection) for detection in detections]), 'bbox')
        coco_eval.evaluate()
        coco_eval.accumulate()
        coco_eval.summarize()
    return coco_eval.stats


def run_config_metric(root, coco_dict, detections, config_name='cornernet_hg104_verified', **metric_options):
    """Write ``coco_dict`` under COCO's file names, and score ``detections`` with a shipped config's test evaluator."""
    for split in ('train', 'val'):
        write_file(root / f'annotations/instances_{split}2017.json', json.dumps(coco_dict))
        write_images(root / f'{split}2017', {image['file_name']: ((200, 200), []) for image in coco_dict['images']})
    cfg = load_config(config_name, data_root=str(root), class_names=COCO_CLASSES)
    apply_dataset_overrides(cfg)
    dataset = LabelledImages(**{key: value for key, value in cfg.test_dataloader.dataset.items() if key != 'type'})
    metric = METRICS.build(cfg.test_evaluator | metric_options)
    metric.dataset_meta = dataset.metainfo
    for index in range(len(dataset)):
        sample = dataset[index]['data_samples'].to_dict()
        boxes, scores, labels = map(torch.from_numpy, get_image_predictions(detections, sample['img_id']))
        sample['pred_instances'] = dict(bboxes=boxes, scores=scores.float(), labels=labels)
        metric.process({}, [sample])
    return metric.evaluate(len(dataset))


@pytest.mark.parametrize('uses_ann_file', [False, True])
def test_metric_on_official_coco_files_matches_pycocotools(uses_ann_file, tmp_path):
    coco_dict, detections = make_random_coco(0, COCO_CLASSES)
    # More objects of one class in one image than COCO's limit of 100 detections.
    extra_objects = [dict(coco_dict['annotations'][0], id=100 + x, bbox=[x, x, 9, 9]) for x in range(150)]
    coco_dict['annotations'] += extra_objects
    detections += [dict(annotation, score=1 - annotation['id'] / 1024) for annotation in extra_objects]
    ann_file = str(tmp_path / 'annotations/instances_val2017.json') if uses_ann_file else None
    metrics = run_config_metric(tmp_path, coco_dict, detections, ann_file=ann_file)
    assert list(metrics.values()) == pytest.approx(compute_pycocotools_stats(coco_dict, detections)[:6], abs=6e-4)


@pytest.mark.parametrize('config_name', ['cornernet_hg104', 'cornernet_hg104_verified'])
def test_result_file_uses_ids_of_annotation_file(config_name, tmp_path):
    def list_ids_and_scores(records):
        return sorted((record['image_id'], record['category_id'], record['score']) for record in records)

    coco_dict, detections = make_random_coco(1, COCO_CLASSES)
    metric_options = dict(format_only=True, outfile_prefix=str(tmp_path / 'results'))
    assert run_config_metric(tmp_path, coco_dict, detections, config_name, **metric_options) == {}
    written_detections = json.loads((tmp_path / 'results.bbox.json').read_text())
    assert list_ids_and_scores(written_detections) == list_ids_and_scores(detections)


@given(st.integers(0, 999))
def test_ap_and_true_positives_match_pycocotools(seed):
    coco_dict, detections = make_random_coco(seed, 'abc')
    annotations = coco_dict['annotations']
    ground_truth = GroundTruthBoxes(
        np.array([IMAGE_IDS.index(annotation['image_id']) for annotation in annotations]),
        *extract_boxes_and_labels(annotations),
        np.array([annotation['iscrowd'] for annotation in annotations], bool),
        np.array([annotation['area'] for annotation in annotations]),
    )
    predictions = [get_image_predictions(detections, image_id) for image_id in IMAGE_IDS]
    curves = compute_pr_curves(ground_truth, predictions, 3, 100)
    aps_by_area = [average_valid_entries(curves.precision[..., index]) for index in range(4)]
    assert aps_by_area == pytest.approx(compute_pycocotools_stats(coco_dict, detections)[[0, 3, 4, 5]])

    matched_rows = match_predictions(ground_truth, predictions, 3, 100)
    _, is_true_positive = rank_predictions(ground_truth, predictions, matched_rows)
    object_counts = np.bincount(ground_truth.labels[~ground_truth.is_crowd], minlength=3)
    assert is_true_positive.sum() == pytest.approx(curves.recall[0, :, 0] @ object_counts)
