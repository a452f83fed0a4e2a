"""A hook that collects the data for a run's report."""

import math
from typing import Any

import numpy as np
from mmdet.structures.bbox import get_box_tensor
from mmengine.hooks import Hook

from ...evaluation.coco_metric import CocoMetric
from ..report_data import TrainingSample, save_predictions, save_samples

_SAMPLE_COUNT = 12


class ReportDataHook(Hook):
    """Saves the first augmented samples, and the predictions of each validation that improves the AP."""

    def __init__(self) -> None:
        self._samples: list[TrainingSample] = []
        self._best_ap = -math.inf

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        missing_count = _SAMPLE_COUNT - len(self._samples)
        if not missing_count:
            return
        for image, data_sample in zip(data_batch['inputs'][:missing_count], data_batch['data_samples'], strict=False):
            instances = data_sample.gt_instances
            pixels = image.permute(1, 2, 0).clamp(0, 255).byte().numpy().copy()
            objects = np.column_stack([get_box_tensor(instances.bboxes), instances.labels])
            self._samples.append(TrainingSample(pixels, objects))
        save_samples(runner.work_dir, self._samples)

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        for metric in runner.val_evaluator.metrics:
            if not isinstance(metric, CocoMetric) or not metric.last_predictions:
                continue
            if (ap := metrics.get('coco/bbox_mAP', 0)) > self._best_ap:
                self._best_ap = ap
                save_predictions(runner.work_dir, runner.iter, metric.last_predictions)
