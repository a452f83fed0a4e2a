"""The order in which a run repeats its augmented images (data echoing, Choi et al., 2019).

On a CPU, a frozen backbone takes most of a step. So each *view*, which is one image under one augmentation, passes
through the backbone once, and its cached features train the other layers several times. A *sample* is one use of a
view.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from mmdet.structures.bbox import get_box_tensor

# The time of the frozen layers for one view, relative to the time of training on one sample.
_NEW_VIEW_COST = 3
# The time of the backward pass through those layers, in the same unit.
_BACKWARD_COST = 6


def flip_batch_randomly(batch: dict[str, Any]) -> None:
    """Flip each image of a training batch and its targets horizontally, in place, with probability 0.5."""
    for image, sample in zip(batch['inputs'], batch['data_samples'], strict=True):
        if np.random.rand() < 0.5:
            image.copy_(image.flip(2))
            if 'teacher_features' in sample:
                sample.teacher_features = sample.teacher_features.flip(2)
            for instances in (sample.gt_instances, sample.get('ignored_instances', ())):
                if 'bboxes' in instances:
                    boxes = get_box_tensor(instances.bboxes)
                    boxes[:, [0, 2]] = image.shape[2] - boxes[:, [2, 0]]


class ReplaySchedule:
    """Assigns a view to each sample of a run.

    New views come first, while the learning rate is high, until they fill a window. The run then makes shuffled passes
    over the window. In a long run, new views continue to replace the oldest ones.

    Args:
        repeats: The mean number of samples for each view.
        capacity: The maximum window size in views, which bounds the memory of the feature cache.
    """

    def __init__(self, repeats: float, capacity: int) -> None:
        if repeats < 1 or capacity < 1:
            raise ValueError(
                f'replay needs repeats >= 1 and megapixels for at least 1 crop, got {repeats=} and {capacity} crops.'
            )
        self.repeats = repeats
        self.capacity = capacity
        self.window_size = capacity
        self.sample_count = 0
        #: The index of the sample from which the backbone trains, so that every sample is a new view.
        self.end_index: int | None = None

    def fit_to_run(self, sample_count: int, image_count: float) -> None:
        """Size the window for a run of ``sample_count`` samples, and lower ``repeats`` until every image is used."""
        self.repeats = min(self.repeats, max(sample_count / image_count, 1))
        self.window_size = min(self.capacity, math.ceil(sample_count / self.repeats))

    def freeze_window(self) -> None:
        """Limit the window to the views so far. This replaces :meth:`fit_to_run` in a run of unknown length."""
        self.window_size = min(self.window_size, max(self.sample_count, 1))

    def _count_views(self, sample_count: int) -> int:
        """Return the number of distinct views in the first ``sample_count`` samples."""
        unfrozen_count = self._count_unfrozen_samples(sample_count)
        frozen_count = sample_count - unfrozen_count
        return min(frozen_count, max(self.window_size, math.ceil(frozen_count / self.repeats))) + unfrozen_count

    def _count_unfrozen_samples(self, sample_count: int) -> int:
        return 0 if self.end_index is None else max(sample_count - self.end_index, 0)

    def compute_cost(self, sample_count: int) -> float:
        """Return the cost of the first ``sample_count`` samples, where a sample with cached features costs 1."""
        backward_cost = _BACKWARD_COST * self._count_unfrozen_samples(sample_count)
        return sample_count + _NEW_VIEW_COST * self._count_views(sample_count) + backward_cost

    def iterate_views(self, start_index: int, seed: int) -> Iterator[int]:
        """Yield the view index of each sample, from the sample ``start_index`` on."""
        permuted_pass = None
        for sample_index in itertools.count(start_index):
            self.sample_count = sample_index + 1
            view_count = self._count_views(sample_index + 1)
            if view_count > self._count_views(sample_index):
                yield view_count - 1
                continue
            pass_index, offset = divmod(sample_index, self.window_size)
            if pass_index != permuted_pass:
                permuted_pass = pass_index
                permutation = np.random.default_rng([seed, pass_index]).permutation(self.window_size)
            yield view_count - self.window_size + int(permutation[offset])
