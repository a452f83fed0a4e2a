"""``cornernet evaluate``."""

import json

import numpy as np
import pytest
from mmdet.registry import RUNNERS

from cornernet_mmdet.data.synthetic import CLASSES

from ..helpers import load_config
from ..runs import invoke_cli
from ..stored import write_edited_checkpoint


def test_evaluate_ap_matches_runner_test(checkpoint, scenes, tmp_path):
    summary = json.loads(invoke_cli('evaluate', checkpoint, scenes, '--json').stdout)
    cfg = load_config('cornernet_tiny', data_root=str(scenes), class_names=list(CLASSES), log_level='WARNING')
    cfg.merge_from_dict(dict(work_dir=str(tmp_path), load_from=str(checkpoint)))
    metrics = RUNNERS.build(cfg).test()
    assert summary['AP'] > 0.2
    assert summary['AP'] == pytest.approx(metrics['coco/bbox_mAP'], abs=1e-3)
    assert summary['AP50'] == pytest.approx(metrics['coco/bbox_mAP_50'], abs=1e-3)
    class_aps = [class_metrics['AP'] for class_metrics in summary['classes'].values()]
    assert np.mean(class_aps) == pytest.approx(summary['AP'])


def test_evaluate_scores_model_classes_and_warns_about_remaining_classes(scenes, tmp_path):
    def rename_classes(content):
        content['meta']['dataset_meta'].update(classes=['disc', 'box', 'x', 'y'])

    result = invoke_cli('evaluate', write_edited_checkpoint(tmp_path / 'a.pth', rename_classes), scenes, '--json')
    assert list(json.loads(result.stdout)['classes']) == ['disc', 'box']
    assert "'triangle', 'star'" in result.stderr
