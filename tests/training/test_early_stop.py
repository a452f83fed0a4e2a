"""``--early-stop``, and what a run prints about its validation and its end."""

import pytest

from cornernet_mmdet import train
from cornernet_mmdet.evaluation.coco_metric import CocoMetric
from cornernet_mmdet.utils import logging

from .planning import plan_cpu_run


def test_early_stop_validates_often_enough_to_take_effect(scenes):
    train_cfg = plan_cpu_run(scenes, early_stop=3).train_cfg
    assert train_cfg.max_iters // train_cfg.val_interval >= 12
    assert plan_cpu_run(scenes, early_stop=3, minutes=5).train_cfg.val_interval > 0


@pytest.mark.slow
def test_run_ends_after_validations_without_better_ap_and_stays_ended(scenes, tmp_path, monkeypatch, capsys):
    aps = iter([0.1, 0.3, 0.3, 0.2])
    compute_metrics = CocoMetric.compute_metrics
    monkeypatch.setattr(
        CocoMetric, 'compute_metrics', lambda *args: compute_metrics(*args) | dict(bbox_mAP=next(aps, 0.2))
    )
    monkeypatch.setattr(logging, '_PROGRESS_LINE_SECONDS', 0)
    overrides = {'train_cfg.max_iters': 50, 'train_cfg.val_interval': 1}
    for _ in range(2):
        train(scenes, tmp_path, model='tiny', size=64, gpus=0, early_stop=2, set=overrides, resume=True)
        output = capsys.readouterr().err
        assert 'Training ended after step 4, because 2 validations gave no better AP' in output
        assert 'val AP 30.0%, AP50' in output
        assert 'Validating: 3 of 5' in output
    assert not list(tmp_path.glob('best_*.pth'))
