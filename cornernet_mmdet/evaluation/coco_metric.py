"""COCO AP as an MMEngine metric."""

import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from mmdet import evaluation
from mmdet.datasets.api_wrappers import COCO
from mmengine import dump
from mmengine.logging import print_log

from ..annotations.annotation_table import compute_box_limit, describe_unscored_classes, match_classes
from ..annotations.formats.coco import is_official_coco_file
from ..annotations.formats.coco.records import is_crowd, read_area, read_box
from ..registry import METRICS
from ..utils.box_predictions import BoxPredictions
from ..utils.errors import InputError, format_items
from .average_precision import (
    AREA_RANGES,
    GroundTruthBoxes,
    average_valid_entries,
    compute_pr_curves,
    find_best_f1_threshold,
    match_predictions,
    rank_predictions,
)

_MMDET_PROPOSAL_NUMS = [100, 300, 1000]
# metric item -> (IoU threshold or None for all, area range)
_AP_ITEMS = dict(
    mAP=(None, 'all'),
    mAP_50=(0.5, 'all'),
    mAP_75=(0.75, 'all'),
    mAP_s=(None, 'small'),
    mAP_m=(None, 'medium'),
    mAP_l=(None, 'large'),
)
# metric item -> (index into proposal_nums, area range)
_AR_ITEMS = {f'AR@{box_limit}': (index, 'all') for index, box_limit in enumerate(_MMDET_PROPOSAL_NUMS)}
_AR_ITEMS |= {f'AR_{area_range[0]}@1000': (-1, area_range) for area_range in AREA_RANGES[1:]}


def _assign_category_ids(names: Sequence[str], known_ids: Mapping[str, Any], used_ids: Iterable[Any]) -> list[Any]:
    """Return each name's id in ``known_ids``, or else an integer above all ``used_ids``."""
    first_unused_id = max((used_id for used_id in used_ids if isinstance(used_id, int)), default=-1) + 1
    return [known_ids.get(name, first_unused_id + label) for label, name in enumerate(names)]


def _get_box_predictions(result: dict[str, Any]) -> BoxPredictions:
    return BoxPredictions(result['bboxes'], result['scores'], result['labels'])


@METRICS.register_module()
class CocoMetric(evaluation.CocoMetric):
    """MMDetection's ``CocoMetric``, with the box AP of ``cornernet evaluate`` and classes matched by name.

    The number of boxes scored per class and image is derived from the data, or is ``max(proposal_nums)`` if that
    argument is set. A model without any prediction scores 0.

    Args:
        ann_file: A COCO annotation file. By default, the ground truth is what the dataset loaded, in any format. The
            ids and areas of a COCO file are preserved.
        best_score_thr: Also return ``score_thr``, the threshold with the best F1 (0 if there is no true positive), and
            ``images``, the image count; and store the predictions in ``last_predictions``, by image id.
        **kwargs: The other arguments of MMDetection's ``CocoMetric``.
    """

    _coco_api: Any
    metrics: list[str]

    def __init__(self, ann_file: str | None = None, best_score_thr: bool = False, **kwargs: Any) -> None:
        super().__init__(ann_file, **kwargs)
        supported_items = [*_AP_ITEMS, *_AR_ITEMS]
        if unknown_items := [item for item in self.metric_items or () if item not in supported_items]:
            raise InputError(f'metric_items has the unknown names {unknown_items}; expected any of {supported_items}.')
        is_official = bool(ann_file) and is_official_coco_file(str(ann_file), len(self._coco_api.cats))
        self.ann_file = ann_file
        self.best_score_thr = best_score_thr
        self.last_predictions: dict[Any, BoxPredictions] = {}
        self._annotation_meta: dict[str, Any] = {'official': is_official, 'class_ids': {}}

    def process(self, data_batch: dict[str, Any], data_samples: Sequence[dict[str, Any]]) -> None:
        if not self.ann_file:
            self._coco_api = None  # otherwise the base class omits the ground truth after the first evaluation
            self._annotation_meta = data_samples[0].get('label_file', self._annotation_meta)
        super().process(data_batch, data_samples)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        image_infos, image_results = zip(*results, strict=True)
        if not self.ann_file:
            self._coco_api = self._build_coco_api(image_infos)
        delegated_metrics = [metric for metric in self.metrics if metric != 'bbox']
        metrics = {}
        if delegated_metrics or self.outfile_prefix:  # the base class also writes the result files
            delegate = copy.copy(self)
            delegate.metrics = delegated_metrics
            metrics = super(CocoMetric, delegate).compute_metrics(results)
        if 'bbox' in self.metrics and not self.format_only:
            return self._compute_bbox_metrics(image_infos, image_results) | metrics
        return metrics

    def results2json(self, results: Sequence[dict[str, Any]], outfile_prefix: str) -> dict[str, str]:
        category_ids = self._get_category_ids()
        # pycocotools reports the classes in the order of their ids.
        self.cat_ids = sorted(category_ids, key=lambda category_id: (isinstance(category_id, str), category_id))
        label_map = np.array([self.cat_ids.index(category_id) for category_id in category_ids])
        remapped_results = [result | dict(labels=label_map[result['labels']]) for result in results]
        return super().results2json(remapped_results, outfile_prefix)

    def _build_coco_api(self, image_infos: Sequence[dict[str, Any]]) -> COCO:
        """Build the ground truth from the annotations that the dataset loaded."""
        class_names = self.dataset_meta['classes']
        known_ids = self._annotation_meta['class_ids']
        category_ids = _assign_category_ids(class_names, known_ids, known_ids.values())
        annotations: list[dict[str, Any]] = []
        for image_info in image_infos:
            for instance in image_info['anns']:
                x1, y1, x2, y2 = instance['bbox']
                annotations.append(
                    dict(
                        id=len(annotations) + 1,
                        image_id=image_info['img_id'],
                        category_id=category_ids[instance['bbox_label']],
                        bbox=[x1, y1, x2 - x1, y2 - y1],
                        area=instance.get('area') or (x2 - x1) * (y2 - y1),
                        iscrowd=instance.get('ignore_flag', 0),
                    )
                )
        coco_api = COCO()
        coco_api.dataset = dict(
            info={},
            images=[dict(id=info['img_id'], width=info['width'], height=info['height']) for info in image_infos],
            categories=[dict(id=category_ids[label], name=name) for label, name in enumerate(class_names)],
            annotations=annotations,
        )
        coco_api.createIndex()
        if self.outfile_prefix:
            dump(coco_api.dataset, f'{self.outfile_prefix}.gt.json')
        return coco_api

    def _get_category_ids(self) -> list[Any]:
        """Return the category id of each of the model's classes. A class without a category gets an unused id."""
        class_names = self.dataset_meta['classes']
        categories = self._coco_api.cats
        category_names = [str(category['name']) for category in categories.values()]
        matches = zip(categories, match_classes(category_names, class_names), strict=True)
        known_ids = {class_names[label]: category_id for category_id, label in matches if label >= 0}
        if not known_ids:
            raise InputError(
                f"The evaluator's ann_file has the classes {format_items(category_names, 10)}; "
                f'expected at least one of {format_items(class_names, 10)}.'
            )
        return _assign_category_ids(class_names, known_ids, categories)

    def _build_ground_truth(self, image_infos: Sequence[dict[str, Any]]) -> GroundTruthBoxes:
        """Convert ``_coco_api`` to arrays, omitting annotations of unknown images or of classes the model lacks."""
        label_by_id = {category_id: label for label, category_id in enumerate(self._get_category_ids())}
        annotations = self._coco_api.dataset.get('annotations', ())
        if self.ann_file:
            index_by_id = {image_id: index for index, image_id in enumerate(self._coco_api.imgs)}
            image_indices = [index_by_id.get(annotation['image_id'], -1) for annotation in annotations]
        else:  # by position, because the datasets of a ConcatDataset may use the same image ids
            image_indices = [index for index, image_info in enumerate(image_infos) for _ in image_info['anns']]

        unscored_ids = {annotation['category_id'] for annotation in annotations} - label_by_id.keys()
        unscored_classes = [
            category['name'] for category_id, category in self._coco_api.cats.items() if category_id in unscored_ids
        ]
        if unscored_classes:
            print_log(describe_unscored_classes(unscored_classes), 'current', logging.WARNING)

        rows = []
        for image_index, annotation in zip(image_indices, annotations, strict=True):
            label = label_by_id.get(annotation['category_id'])
            if image_index >= 0 and label is not None:
                rows.append((image_index, *read_box(annotation), label, is_crowd(annotation), read_area(annotation)))
        table = np.array(rows, np.float64).reshape(-1, 8)
        return GroundTruthBoxes(
            image_indices=table[:, 0].astype(int),
            boxes=table[:, 1:5],
            labels=table[:, 5].astype(int),
            is_crowd=table[:, 6] > 0,
            areas=table[:, 7],
        )

    def _collect_predictions(self, results: Sequence[dict[str, Any]]) -> list[BoxPredictions]:
        """Return the predictions in the image order of :meth:`_build_ground_truth`."""
        if not self.ann_file:
            return [_get_box_predictions(result) for result in results]
        image_ids = self._coco_api.imgs
        if unknown_ids := [result['img_id'] for result in results if result['img_id'] not in image_ids]:
            raise InputError(f"The evaluator's ann_file has no images with the ids {format_items(unknown_ids)}.")
        predictions_by_id = {result['img_id']: _get_box_predictions(result) for result in results}
        empty_predictions = BoxPredictions(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
        return [predictions_by_id.get(image_id, empty_predictions) for image_id in image_ids]

    def _compute_bbox_metrics(
        self, image_infos: Sequence[dict[str, Any]], results: Sequence[dict[str, Any]]
    ) -> dict[str, float]:
        ground_truth = self._build_ground_truth(image_infos)
        predictions = self._collect_predictions(results)
        class_names = self.dataset_meta['classes']
        class_count = len(class_names)
        iou_thresholds = np.atleast_1d(self.iou_thrs).tolist()
        if self.proposal_nums == _MMDET_PROPOSAL_NUMS:
            box_limit = compute_box_limit(ground_truth.image_indices, self._annotation_meta['official'])
        else:
            box_limit = max(self.proposal_nums)
        precision = compute_pr_curves(ground_truth, predictions, class_count, box_limit, iou_thresholds).precision

        def compute_item(item: str) -> float:
            if item in _AP_ITEMS:
                iou_threshold, area_range = _AP_ITEMS[item]
                values = precision if iou_threshold is None else precision[np.isclose(iou_thresholds, iou_threshold)]
            else:
                index, area_range = _AR_ITEMS[item]
                recall_limit = self.proposal_nums[index]
                values = compute_pr_curves(ground_truth, predictions, class_count, recall_limit, iou_thresholds).recall
            return round(average_valid_entries(values[..., AREA_RANGES.index(area_range)]), 3)

        metrics = {f'bbox_{item}': compute_item(item) for item in self.metric_items or _AP_ITEMS}
        if self.classwise:
            for label, name in enumerate(class_names):
                metrics[f'{name}_precision'] = round(average_valid_entries(precision[:, :, label, 0], np.nan), 3)
        if self.best_score_thr:
            matched_rows = match_predictions(ground_truth, predictions, class_count, box_limit)
            scores, is_true_positive = rank_predictions(ground_truth, predictions, matched_rows)
            score_thr = find_best_f1_threshold(scores, is_true_positive, int((~ground_truth.is_crowd).sum()))
            metrics.update(score_thr=score_thr or 0, images=len(predictions))
            self.last_predictions = {result['img_id']: _get_box_predictions(result) for result in results}
        print_log(f'AP counts up to {box_limit} boxes of each class in an image.', 'current')
        return metrics
