"""Selecting the validation images of a dataset that has no val split.

An image is *positive* if it has at least one object. All sizes and fractions here count positive images only.
"""

import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .annotation_table import AnnotationTable
from .duplicates import find_duplicate_pairs, find_duplicates, find_exact_duplicates
from .image_groups import Group, ImageGrouper

_HOLDOUT_FRACTION = 0.15
_MAX_VAL_IMAGES = 1000
# A group with a larger fraction of the images is not held out as a whole.
_MAX_GROUP_FRACTION = 0.3


class Holdout(NamedTuple):
    """Image indices in ascending order. An image in neither list is related to a val image, and is not used."""

    train: list[int]
    val: list[int]


class _RankedGroup(NamedTuple):
    """Images that are held out together or not at all."""

    image_indices: Group
    rank: float  # from 0 to 1; lower ranks are tried first


@dataclass
class _Candidate:
    """Groups that are connected by duplicate images, and so are selected together."""

    groups: list[_RankedGroup]
    size: int  # the number of positive images
    class_counts: Counter[int]  # label -> number of images with that class


def _hash_name(name: str) -> int:
    return zlib.crc32(name.encode(errors='replace'))


def _compute_target_size(positive_count: int) -> int:
    if positive_count < 2:
        return 0
    return min(max(round(positive_count * _HOLDOUT_FRACTION), 1), _MAX_VAL_IMAGES)


def _list_classes_by_image(table: AnnotationTable) -> list[set[int]]:
    classes_by_image: list[set[int]] = [set() for _ in table.paths]
    is_object = ~table.crowd
    for index, label in zip(table.image_indices[is_object].tolist(), table.labels[is_object].tolist(), strict=True):
        classes_by_image[index].add(label)
    return classes_by_image


def _find_connected_components(
    groups: Sequence[_RankedGroup], duplicate_pairs: Iterable[tuple[int, int]]
) -> list[list[_RankedGroup]]:
    """Partition ``groups`` by union-find. Each pair of image indices connects the groups of its two images."""
    group_by_image = {image: index for index, group in enumerate(groups) for image in group.image_indices}
    parents = list(range(len(groups)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, second in duplicate_pairs:
        parents[find_root(group_by_image[first])] = find_root(group_by_image[second])
    components = defaultdict(list)
    for index, group in enumerate(groups):
        components[find_root(index)].append(group)
    return list(components.values())


class _HoldoutSelector:
    """Selects about ``target_size`` positive images, leaving at least half of each class's images in train."""

    def __init__(self, table: AnnotationTable) -> None:
        self.classes_by_image = _list_classes_by_image(table)
        self.stems = [Path(path).stem for path in table.paths]
        self.total_class_counts = self.count_classes(range(len(table.paths)))
        self.positive_count = sum(map(bool, self.classes_by_image))
        self.target_size = _compute_target_size(self.positive_count)

    def count_classes(self, image_indices: Iterable[int]) -> Counter[int]:
        """Return, for each label, how many of the images have an object of that class."""
        return Counter(label for index in image_indices for label in self.classes_by_image[index])

    def _rank_group(self, image_indices: Group) -> _RankedGroup:
        """Derive the rank from file names only, so that it is the same in every run, process and format."""
        return _RankedGroup(image_indices, _hash_name(min(self.stems[index] for index in image_indices)) / 2**32)

    def _build_candidates(
        self, groups: Sequence[_RankedGroup], duplicate_pairs: Sequence[tuple[int, int]]
    ) -> list[_Candidate]:
        """Return the candidates in the order in which they are tried."""
        candidates = []
        for component in _find_connected_components(groups, duplicate_pairs):
            component.sort(key=lambda group: self.stems[group.image_indices[0]])
            image_indices = [index for group in component for index in group.image_indices]
            size = sum(bool(self.classes_by_image[index]) for index in image_indices)
            candidates.append(_Candidate(component, size, self.count_classes(image_indices)))
        candidates.sort(key=lambda candidate: (candidate.groups[0].rank, candidate.groups[0].image_indices[0]))
        return candidates

    def _is_within_class_limits(self, candidate: _Candidate, held_out_counts: Counter[int]) -> bool:
        """Return whether at most half of each class's images are held out after adding ``candidate``."""
        return all(
            2 * (count + held_out_counts[label]) <= self.total_class_counts[label]
            for label, count in candidate.class_counts.items()
        )

    def _is_oversized(self, candidate: _Candidate) -> bool:
        return candidate.size > max(_MAX_GROUP_FRACTION * self.positive_count, 1)

    def _select_greedily(self, candidates: Sequence[_Candidate]) -> list[_Candidate]:
        """Select each candidate that brings the total size closer to ``target_size``."""
        selected = []
        held_out_counts = Counter[int]()
        remaining_size = self.target_size
        for candidate in candidates:
            if 0 < candidate.size < 2 * remaining_size and self._is_within_class_limits(candidate, held_out_counts):
                selected.append(candidate)
                held_out_counts.update(candidate.class_counts)
                remaining_size -= candidate.size
        return selected

    def _select_from_candidates(self, candidates: Sequence[_Candidate]) -> list[int]:
        """Return the image indices of a selection of at least half of ``target_size``, or an empty list."""
        selected = self._select_greedily(candidates)
        if 2 * sum(candidate.size for candidate in selected) < self.target_size:
            large_candidates = [candidate for candidate in candidates if 2 * candidate.size >= self.target_size]
            selected = sorted(large_candidates, key=lambda candidate: candidate.size)[:1]
        return [index for candidate in selected for group in candidate.groups for index in group.image_indices]

    def _split_group(self, group: _RankedGroup, grouper: ImageGrouper) -> list[_RankedGroup]:
        """Return subgroups with evenly spaced ranks, so that each split group yields the same fraction of its images.

        A video clip is cut into segments of consecutive frames, of which the last is tried first.
        """
        subgroups = grouper.split_group(group.image_indices)
        if len(subgroups) == 1:
            return [group]
        if grouper.is_clip(group.image_indices):
            segment_length = max(round(len(subgroups) * self.target_size / self.positive_count), 1)
            segments = itertools.batched(reversed(subgroups), segment_length)
            subgroups = [[index for frame in reversed(segment) for index in frame] for segment in segments]
        else:
            subgroups.sort(key=lambda subgroup: self._rank_group(subgroup).rank)
        return [_RankedGroup(subgroup, position / len(subgroups)) for position, subgroup in enumerate(subgroups)]

    def select_groups(self, grouper: ImageGrouper, duplicate_pairs: Sequence[tuple[int, int]]) -> list[int]:
        """Return the image indices of whole groups. Ineligible groups are split until the eligible ones suffice."""
        groups = [self._rank_group(group) for group in grouper.find_groups()]
        while True:
            eligible_candidates = []
            rejected_groups = []
            class_prefix_size = 0  # of the groups whose path prefix seems to be a class name
            for candidate in self._build_candidates(groups, duplicate_pairs):
                if self._is_oversized(candidate):
                    rejected_groups += candidate.groups
                elif self._is_within_class_limits(candidate, Counter()):
                    eligible_candidates.append(candidate)
                else:
                    rejected_groups += candidate.groups
                    if not grouper.is_clip(candidate.groups[0].image_indices):
                        class_prefix_size += candidate.size
            image_indices = self._select_from_candidates(eligible_candidates)
            # If most prefixes are class names, the remaining groups are not representative of the dataset.
            is_sufficient = image_indices and 2 * class_prefix_size <= self.positive_count
            if is_sufficient or not any(grouper.can_split(group.image_indices) for group in rejected_groups):
                return image_indices
            groups = [group for candidate in eligible_candidates for group in candidate.groups]
            groups += [subgroup for group in rejected_groups for subgroup in self._split_group(group, grouper)]

    def select_single_images(self) -> list[int]:
        """Return image indices regardless of groups.

        If the class limits admit no image, one is selected anyway, because training needs a val split.
        """
        groups = [self._rank_group([index]) for index in range(len(self.stems))]
        candidates = [candidate for candidate in self._build_candidates(groups, []) if candidate.size]
        selected = self._select_greedily(candidates) or candidates[:1]
        return [candidate.groups[0].image_indices[0] for candidate in selected]


def _sample_evenly(indices: Sequence[int], max_count: int) -> list[int]:
    positions = np.linspace(0, len(indices) - 1, min(max_count, len(indices)), dtype=int)
    return [indices[position] for position in positions]


def hold_out_groups(table: AnnotationTable) -> Holdout:
    """Hold out whole groups of related images, with about 15% of the positive images in total."""
    paths = table.paths
    selector = _HoldoutSelector(table)
    if not selector.target_size:
        return Holdout(list(range(len(paths))), [])
    grouper = ImageGrouper(paths)
    index_by_path = {path: index for index, path in enumerate(paths)}
    duplicate_pairs = [(index_by_path[first], index_by_path[second]) for first, second in find_duplicate_pairs(paths)]
    # The fallbacks are needed because duplicates can connect nearly all images, as in a video of a static scene.
    held_out_indices = (
        selector.select_groups(grouper, duplicate_pairs)
        or selector.select_groups(grouper, [])
        or selector.select_single_images()
    )

    remaining_indices = sorted(set(range(len(paths))) - set(held_out_indices))
    leaked_paths: dict[str, str] = {}
    if duplicate_pairs:
        remaining_paths = [paths[index] for index in remaining_indices]
        leaked_paths = find_duplicates(remaining_paths, [paths[index] for index in held_out_indices])
    train_classes = set(selector.count_classes(i for i in remaining_indices if paths[i] not in leaked_paths))
    # A duplicate of a val image stays in train if one of its classes would otherwise have no training image.
    train_indices = [
        index
        for index in remaining_indices
        if paths[index] not in leaked_paths or selector.classes_by_image[index] - train_classes
    ]

    positive_indices = [index for index in held_out_indices if selector.classes_by_image[index]]
    background_indices = [index for index in held_out_indices if not selector.classes_by_image[index]]
    val_indices = _sample_evenly(positive_indices, _MAX_VAL_IMAGES)
    val_indices += _sample_evenly(background_indices, _MAX_VAL_IMAGES - len(val_indices))
    return Holdout(train_indices, sorted(val_indices))


def hold_out_images(table: AnnotationTable) -> Holdout:
    """Hold out 15% of the positive images individually, by the hash of their names.

    Only byte-for-byte copies of them are excluded from train, so no other image needs to be decoded.
    """
    paths = table.paths
    positive_indices = np.unique(table.image_indices[~table.crowd]).tolist()
    positive_indices.sort(key=lambda index: _hash_name(Path(paths[index]).stem))
    val_indices = sorted(positive_indices[: _compute_target_size(len(positive_indices))])
    val_paths = [paths[index] for index in val_indices]
    excluded_paths = {*val_paths, *find_exact_duplicates(paths, val_paths)}
    return Holdout([index for index, path in enumerate(paths) if path not in excluded_paths], val_indices)
