"""``CocoMetric`` for a model without predictions."""

import json

import pytest
import torch
from mmdet.registry import METRICS

from cornernet_mmdet.data.synthetic import CLASSES

OBJECT_BOXES = torch.tensor([[10.0, 10, 60, 60]])
NO_BOXES = torch.zeros(0, 4)


def compute_metrics(boxes, **metric_options):
    """Evaluate ``boxes`` as the predictions for one image with one medium-sized object."""
    metric = METRICS.build(dict(type='cornernet_mmdet.CocoMetric', **metric_options))
    metric.dataset_meta = dict(classes=CLASSES)
    predictions = dict(bboxes=boxes, scores=torch.ones(len(boxes)), labels=torch.zeros(len(boxes), dtype=torch.long))
    instances = [dict(bbox=OBJECT_BOXES[0].tolist(), bbox_label=0)]
    metric.process({}, [dict(img_id=1, ori_shape=(240, 320), instances=instances, pred_instances=predictions)])
    return metric.evaluate(1)


@pytest.mark.parametrize('classwise', [False, True])
@pytest.mark.parametrize('uses_ann_file', [False, True])
def test_no_predictions_score_like_only_false_positives(classwise, uses_ann_file, scenes):
    ann_file = str(scenes / 'annotations/val.json') if uses_ann_file else None
    metrics = compute_metrics(NO_BOXES, classwise=classwise, ann_file=ann_file)
    expected = compute_metrics(OBJECT_BOXES + 999, classwise=classwise, ann_file=ann_file)
    assert metrics['coco/bbox_mAP'] == 0
    assert metrics == pytest.approx(expected, nan_ok=True)


def test_no_predictions_write_empty_result_file_without_affecting_next_evaluation(tmp_path):
    compute_metrics(NO_BOXES, outfile_prefix=str(tmp_path / 'results'))
    assert json.loads((tmp_path / 'results.bbox.json').read_text()) == []
    assert compute_metrics(OBJECT_BOXES)['coco/bbox_mAP'] == 1
