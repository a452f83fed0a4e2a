"""``LabelledImages``: the MMDetection dataset for every supported annotation format."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.datasets import BaseDetDataset, CocoDataset
from mmengine.logging import print_log
from numpy.typing import NDArray

from .. import compat
from ..annotations.annotation_table import AnnotationTable, describe_unscored_classes
from ..annotations.data_profile import compute_data_profile
from ..annotations.dataset_reader import DatasetReader
from ..annotations.formats import coco
from ..annotations.validation import validate_images
from ..image_io.decoding import read_image
from ..registry import DATASETS
from ..spec import SPLIT_VERSION, DataProfile, PixelRange, Tiling
from ..utils.config_search import find_configs
from ..utils.errors import InputError, format_items
from .loader_config import substitute_image_loaders
from .teacher_targets import TeacherTargets, count_labeled_repeats

_MAX_CONSECUTIVE_READ_ERRORS = 20
# The columns of a packed instance: x1, y1, x2, y2, label, crowd flag and area.
_INSTANCE_COLUMN_COUNT = 7
# An epoch of a tiled model has one sample for each area of this many network input pixels.
_PIXELS_PER_SAMPLE = 512**2


def count_tiled_samples(sizes: NDArray[np.integer], tiling: Tiling) -> NDArray[np.int64]:
    """Return the number of samples in an epoch for each image of ``sizes`` ``[N, 2]``."""
    pixel_counts = sizes.prod(1) * tiling.magnification**2
    return np.maximum(np.round(pixel_counts / _PIXELS_PER_SAMPLE), 1).astype(np.int64)


@DATASETS.register_module()
class LabelledImages(BaseDetDataset):
    """One split of the dataset at ``data_root``, in any format. Label ``i`` is the class ``metainfo['classes'][i]``.

    If the pipeline crops for a tiled model, each image occurs in proportion to its area.

    Args:
        split: ``'train'``, ``'val'`` or ``'test'``. Ignored if ``ann_file`` names a COCO file, whose images are then
            in ``data_prefix['img']``.
        unlabelled: How to treat images without a label file: ``'background'`` or ``'skip'``.
        cache_gib: The memory for decoded images. Used only if the pipeline's third transform is a
            ``RandomScaledCrop`` with ``long_side``.
        more_roots: Further datasets, whose splits are merged with those of ``data_root``.
        split_version: The version of the rules for duplicates and for the holdout; see ``spec.SPLIT_VERSION``.
        teacher_targets: The arguments of :class:`TeacherTargets`. ``cornernet train --teacher`` sets them.
        block_directory: The directory for the images of a tiled model, in blocks. The Runner sets it.
        pipeline: The transforms. ``LoadImage`` is substituted for ``LoadImageFromFile``.
        kwargs: The other arguments of MMDetection's ``BaseDetDataset``.
    """

    METAINFO: dict[str, Any] = dict(classes=CocoDataset.METAINFO['classes'])

    #: The statistics of the split; ``None`` in test mode.
    profile: DataProfile | None = None
    #: The value range of high-bit-depth images. For val and test, the Runner sets it to that of training.
    pixel_range: PixelRange | None = None
    #: The split's annotations, without the classes that ``metainfo`` lacks; ``None`` unless in test mode.
    table: AnnotationTable | None = None

    def __init__(
        self,
        split: str = 'train',
        unlabelled: str | None = None,
        cache_gib: float = 0,
        more_roots: Sequence[str] = (),
        split_version: int = SPLIT_VERSION,
        pipeline: Sequence[Any] | None = None,
        teacher_targets: dict[str, Any] | None = None,
        block_directory: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.split_version = split_version
        self.split = split
        self.more_roots = more_roots
        self.unlabelled = unlabelled
        self._consecutive_read_errors = 0
        self.teacher_targets = TeacherTargets(**teacher_targets) if teacher_targets else None
        tiling_cfg = next((crop.get('tiling') for crop in find_configs(pipeline, 'RandomScaledCrop')), None)
        self._tiling = Tiling.from_dict(tiling_cfg) if tiling_cfg else None
        self._sample_ends: NDArray[np.int64] | None = None  # the cumulative number of samples of each image
        super().__init__(pipeline=substitute_image_loaders(pipeline or (), cache_gib, block_directory), **kwargs)
        if self.teacher_targets:
            packer = self.pipeline.transforms[-1]
            packer.meta_keys = (*packer.meta_keys, 'ori_shape', 'homography_matrix')

    @classmethod
    def _load_metainfo(cls, metainfo: Any = None) -> dict[str, Any]:
        return compat.complete_metainfo(super()._load_metainfo(metainfo))

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        super().full_init()
        if self._tiling:
            sizes = [(info['width'], info['height']) for info in map(super().get_data_info, range(len(self)))]
            self._sample_ends = count_tiled_samples(np.array(sizes).reshape(-1, 2), self._tiling).cumsum()

    def __len__(self) -> int:
        image_count = super().__len__()
        return image_count if self._sample_ends is None or not image_count else int(self._sample_ends[-1])

    def list_image_indices(self) -> list[int]:
        """Return one sample index for each image."""
        return list(range(len(self))) if self._sample_ends is None else (self._sample_ends - 1).tolist()

    def read_annotations(self) -> AnnotationTable:
        """Read the annotations of ``ann_file`` if it is set, or else those of ``split``."""
        if self.ann_file:
            image_directories = [Path(self.data_prefix.get('img', self.data_root) or '.')]
            table = validate_images(coco.read_coco_file(Path(self.ann_file), image_directories)).drop_invalid_boxes()
            self._check_class_names(table, table)
            return table
        reader = DatasetReader([self.data_root, *self.more_roots], False, self.unlabelled, self.split_version)
        table = reader.read_split(self.split)
        self._check_class_names(table, reader)
        warnings = table.warnings if self.test_mode else reader.collect_warnings()
        for warning in warnings:
            print_log(warning, 'current', logging.WARNING)
        return table

    def _check_class_names(self, table: AnnotationTable, dataset: AnnotationTable | DatasetReader) -> None:
        """Reject a configured name that no class of ``dataset`` has, if ``table`` also has classes without a name.

        That combination indicates a typo. In test mode it is allowed, because a model may be evaluated on any data.
        """
        names = self.metainfo['classes']
        if self.test_mode or table.errors:
            return
        unselected_classes = table.find_classes_outside(names)
        if unselected_classes and (unmatched_names := dataset.find_unmatched_names(names)):
            raise InputError(
                f'{table.source} has the classes {format_items(unselected_classes, 10)}, which class_names lacks, and '
                f'has no {format_items(unmatched_names, 10)}. Correct class_names, or omit it to train on all classes.'
            )

    def load_data_list(self) -> list[dict[str, Any]]:
        table = self.read_annotations()
        table.raise_errors()
        names = self.metainfo['classes']
        if self.test_mode and (unscored_classes := table.find_classes_outside(names)):
            print_log(describe_unscored_classes(unscored_classes), 'current', logging.WARNING)
        table = table.remap_classes(names)
        may_be_empty = self.test_mode and (self.ann_file or self.split == 'test')
        if not table.count_objects_by_class() and not may_be_empty:
            raise InputError(
                f'{table.source} has no usable boxes for the {self.split} split; '
                f'expected boxes of {format_items(names, 10)}.'
            )
        if table.skipped:
            print_log(f'Skipped {table.skipped.total()} boxes, such as {next(iter(table.skipped))}', 'current')
        if self.test_mode:
            self.table = table
        else:
            self.profile = compute_data_profile(table)
            self.pixel_range = self.profile.pixel_range
        self._label_file_info = dict(official=table.is_official, class_ids=table.class_ids)

        # Instances stay packed until get_data_info. On COCO, one dict each would take most of the time and memory.
        instances = np.column_stack([table.boxes, table.labels, table.crowd, table.areas])
        offsets = table.get_image_offsets()
        images = zip(table.paths, table.ids, table.sizes.tolist(), offsets, offsets[1:], strict=False)
        data_list = [
            dict(img_path=path, img_id=image_id, width=width, height=height, rows=instances[start:end].tobytes())
            for path, image_id, (width, height), start, end in images
        ]
        if not self.teacher_targets:
            return data_list
        if self.teacher_targets.has_features and not self.teacher_targets.image_digests:
            message = "The teacher's features were deleted when its run finished, so only its boxes are used."
            print_log(message, 'current', logging.WARNING)
        unlabeled_list = [
            info | dict(rows=np.pad(boxes[:, :5], [(0, 0), (0, 2)]).tobytes(), scores=boxes[:, 5].tolist())
            for info, boxes in self.teacher_targets.list_unlabeled_images(names)
        ]
        return data_list * count_labeled_repeats(len(data_list), len(unlabeled_list)) + unlabeled_list

    def filter_data(self) -> list[dict[str, Any]]:
        if self.test_mode or not self.filter_cfg:
            return self.data_list
        min_size = self.filter_cfg.get('min_size', 0)
        keeps_empty_images = not self.filter_cfg.get('filter_empty_gt')
        return [
            info
            for info in self.data_list
            if min(info['width'], info['height']) >= min_size and (info['rows'] or keeps_empty_images)
        ]

    def get_data_info(self, idx: int) -> dict[str, Any]:
        if self._sample_ends is not None:
            idx = int(np.searchsorted(self._sample_ends, range(len(self))[idx], 'right'))
        info = super().get_data_info(idx)
        rows = np.frombuffer(info.pop('rows')).reshape(-1, _INSTANCE_COLUMN_COUNT).tolist()
        instances = [dict(bbox=row[:4], bbox_label=int(row[4]), ignore_flag=int(row[5]), area=row[6]) for row in rows]
        return info | dict(instances=instances, pixel_range=self.pixel_range)

    def prepare_data(self, idx: int) -> Any:
        """Run the pipeline on one image. An unreadable training image gives ``None``, so mmengine samples another."""
        info = self.get_data_info(idx)
        if self.teacher_targets and 'scores' in info:
            info['instances'] = self.teacher_targets.sample_instances(info['instances'], info.pop('scores'))
        instances = info['instances']
        path = info['img_path']
        try:
            result = self.pipeline(info)
        except Exception:
            try:
                read_image(path)
            except InputError as read_error:
                self._handle_read_error(read_error)
                return None
            raise
        self._consecutive_read_errors = 0
        if self.teacher_targets and self.teacher_targets.has_features and result is not None:
            self.teacher_targets.attach_features(path, result)
        if self.test_mode and 'data_samples' in result:
            self._attach_ground_truth(result['data_samples'], instances)
        return result

    def _attach_ground_truth(self, data_samples: Any, instances: list[dict[str, Any]]) -> None:
        """Store what ``CocoMetric`` needs in a data sample, or in each one of a list from test-time augmentation."""
        if not isinstance(data_samples, list):
            data_samples = [data_samples]
        for data_sample in data_samples:
            data_sample.set_field(instances, 'instances', field_type='metainfo')
            data_sample.set_field(self._label_file_info, 'label_file', field_type='metainfo')

    def _handle_read_error(self, error: InputError) -> None:
        # Skipping a test image would falsify the AP, and many consecutive errors indicate a disk fault.
        self._consecutive_read_errors += 1
        if self.test_mode or self._consecutive_read_errors >= _MAX_CONSECUTIVE_READ_ERRORS:
            raise error from None
        print_log(f'{error}. Another image is used instead.', 'current', logging.ERROR)


def find_labelled_datasets(dataset: Any) -> list[LabelledImages]:
    """Return the ``LabelledImages`` inside any of mmengine's dataset wrappers."""
    if isinstance(dataset, LabelledImages):
        return [dataset]
    if hasattr(dataset, 'datasets'):
        return [leaf for child in dataset.datasets for leaf in find_labelled_datasets(child)]
    if hasattr(dataset, 'dataset'):
        return find_labelled_datasets(dataset.dataset)
    return []
