"""The speed benchmark's comparison of ``CocoMetric`` with pycocotools, from boxes in memory to the AP."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cornernet_mmdet.evaluation.coco_metric import CocoMetric

from .timing import Comparison, Measurement
from .workload import read_coco_objects

_IMAGE_COUNT = 5000
_PREDICTIONS_PER_IMAGE = 100
_NEAR_OBJECT_COUNT = _PREDICTIONS_PER_IMAGE // 3


def _convert_to_xyxy(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])


class ValidationBenchmark:
    """Scores simulated predictions on the objects of random images of the COCO file ``coco_path``.

    Attributes:
        objects: For each image, ``[N, 5]`` x, y, width, height and label.
        predictions: For each image, ``[100, 6]`` with the score as the last column. A third lie near an object.
    """

    def __init__(self, coco_path: Path) -> None:
        rng = np.random.default_rng(0)
        self.classes, coco_objects = read_coco_objects(coco_path)
        all_objects = np.concatenate(coco_objects)
        self.objects = [coco_objects[index] for index in rng.integers(len(coco_objects), size=_IMAGE_COUNT)]
        self.predictions = []
        score_scales = np.where(np.arange(_PREDICTIONS_PER_IMAGE) < _NEAR_OBJECT_COUNT, 1, 0.5)
        for objects in self.objects:
            near_rows = rng.choice(objects, _NEAR_OBJECT_COUNT)
            rows = np.concatenate([near_rows, rng.choice(all_objects, _PREDICTIONS_PER_IMAGE - _NEAR_OBJECT_COUNT)])
            rows[:, :4] += rng.normal(0, 0.06, (len(rows), 4)) * rows[:, [2, 3, 2, 3]]
            self.predictions.append(np.column_stack([rows, rng.random(len(rows)) * score_scales]))
        self._previous_ap: float | None = None

    def build_comparison(self) -> Comparison:
        name = f'validation of {_IMAGE_COUNT:,} images, against pycocotools'
        return Comparison(name, self._measure_pycocotools, self._measure_coco_metric)

    def _finish_measurement(self, start: float, ap: float) -> Measurement:
        """Return the time since ``start``, after checking that both implementations give the same AP."""
        if self._previous_ap is not None and round(ap, 3) != round(self._previous_ap, 3):
            raise RuntimeError(f'The two implementations give different APs: {self._previous_ap} and {ap}.')
        self._previous_ap = ap
        return dict(ms=1000 * (time.perf_counter() - start), ap=ap)

    def _measure_pycocotools(self) -> Measurement:
        rows = [(image_id, row) for image_id, objects in enumerate(self.objects) for row in objects.tolist()]
        annotations = [
            dict(id=index, image_id=image_id, bbox=row[:4], category_id=int(row[4]), area=row[2] * row[3], iscrowd=0)
            for index, (image_id, row) in enumerate(rows, 1)
        ]
        images = [dict(id=image_id) for image_id in range(_IMAGE_COUNT)]
        categories = [dict(id=label) for label in range(len(self.classes))]
        # loadRes takes rows of image id, x, y, width, height, score and label.
        results = np.concatenate(
            [
                np.insert(predictions[:, [0, 1, 2, 3, 5, 4]], 0, image_id, 1)
                for image_id, predictions in enumerate(self.predictions)
            ]
        )
        start = time.perf_counter()
        ground_truth: Any = COCO()
        ground_truth.dataset = dict(info={}, images=images, categories=categories, annotations=annotations)
        ground_truth.createIndex()
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), 'bbox')
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        return self._finish_measurement(start, evaluator.stats[0])

    def _measure_coco_metric(self) -> Measurement:
        results = []
        for image_id, (objects, predictions) in enumerate(zip(self.objects, self.predictions, strict=True)):
            annotations = [
                dict(bbox=box, bbox_label=int(label))
                for box, label in zip(_convert_to_xyxy(objects).tolist(), objects[:, 4].tolist(), strict=True)
            ]
            ground_truth = dict(img_id=image_id, width=640, height=640, anns=annotations)
            detections = dict(
                img_id=image_id,
                bboxes=_convert_to_xyxy(predictions),
                scores=predictions[:, 5],
                labels=predictions[:, 4].astype(int),
            )
            results.append((ground_truth, detections))
        metric = CocoMetric()
        metric.dataset_meta = dict(classes=self.classes)
        start = time.perf_counter()
        return self._finish_measurement(start, metric.compute_metrics(results)['bbox_mAP'])
