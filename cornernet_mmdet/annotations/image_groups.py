"""Grouping related images, such as the frames of a clip or the tiles of a photo, by their paths.

A path is a sequence of tokens: its directories, then the words and numbers of its name. A group is the images that
share a prefix of tokens.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from .fingerprints import get_fingerprints

#: Image indices, sorted by the tokens of their paths.
Group = list[int]

_TOKEN = re.compile(r'\d+|[^\W\d_]+')
_ROBOFLOW_SUFFIX = re.compile(r'(_(jpe?g|png|bmp|tiff?|webp))*\.rf\.\w+$')
_LABEL_STUDIO_PREFIX = re.compile(r'^[0-9a-f]{8}-')
# The frame names of `cornernet predict --format`, of CVAT and of Roboflow.
_FRAME_NAME = re.compile(r'(_\d{6}|frame[ _-]?\d+|(mp4|mov|avi|mkv|webm)-\d+)$')
# In a clip, consecutive thumbnails differ by less than this fraction of what arbitrary ones do.
_MAX_FRAME_DISTANCE_RATIO = 0.4
_SAMPLED_PAIR_COUNT = 64
# A prefix that covers at most this fraction of the images is a group.
_SMALL_GROUP_FRACTION = 0.15
# A larger prefix, of up to _MAX_PEER_FRACTION, is a group if at least _MIN_PEER_COUNT prefixes number their images with
# the same number of digits. Fewer prefixes are assumed to name cameras or classes.
_MIN_PEER_COUNT = 4
_MAX_PEER_FRACTION = 2 / 3


def _get_original_names(paths: Sequence[str]) -> list[str]:
    """Return lower-case stems, without the hashes that Roboflow and Label Studio add."""
    names = [_ROBOFLOW_SUFFIX.sub('', Path(path).stem.casefold()) for path in paths]
    # A prefix of eight digits may be a date, so prefixes are removed only if at least one contains a letter.
    if any(_LABEL_STUDIO_PREFIX.match(name) and not name[:8].isdigit() for name in names):
        return [_LABEL_STUDIO_PREFIX.sub('', name) for name in names]
    return names


class ImageGrouper:
    """Finds the groups among ``paths``, and splits them into subgroups."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._names = _get_original_names(paths)
        self._tokens = []
        for path, name in zip(paths, self._names, strict=True):
            directories = [f'{directory}/' for directory in os.path.abspath(path).split(os.sep)[:-1]]
            # Zero-padded, so that numbers sort by value.
            words = [token.zfill(20) if token.isdigit() else token for token in _TOKEN.findall(name)]
            self._tokens.append((*directories, *words))
        rng = np.random.RandomState(0)  # its sequence is the same in every NumPy version
        indices_by_name = sorted(range(len(paths)), key=self._names.__getitem__)
        pairs = rng.choice(indices_by_name, (_SAMPLED_PAIR_COUNT, 2)).tolist()
        distinct_pairs = [(first, second) for first, second in pairs if first != second]
        self._random_pair_distance = self._measure_distance(distinct_pairs)

    def _measure_distance(self, pairs: Sequence[tuple[int, int]]) -> float:
        """Return the median L1 distance between the thumbnails of ``pairs``, or 0 if no pair is readable."""
        fingerprints = get_fingerprints([self._paths[index] for pair in pairs for index in pair])
        distances = [
            cv2.norm(first[0].thumbnail, second[0].thumbnail, cv2.NORM_L1)
            for first, second in itertools.batched(fingerprints, 2)
            if first and second
        ]
        return float(np.median(distances)) if distances else 0.0

    def can_split(self, group: Group) -> bool:
        """Return False for one image, and for copies with one original name, such as Roboflow's augmented ones."""
        return self._tokens[group[0]] != self._tokens[group[-1]]

    def split_group(self, group: Group) -> list[Group]:
        """Split ``group`` at the first token in which its paths differ."""
        token_pairs = zip(self._tokens[group[0]], self._tokens[group[-1]], strict=False)
        depth = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], token_pairs)))
        subgroups = itertools.groupby(group, lambda index: self._tokens[index][depth : depth + 1])
        return [list(subgroup) for _, subgroup in subgroups]

    def is_clip(self, group: Group) -> bool:
        """Return whether the images form one sequence, and are named like video frames or change gradually."""
        frames = self.split_group(group)
        if len(frames) < 2 or any(map(self.can_split, frames)):
            return False
        if all(_FRAME_NAME.search(self._names[index]) for index in group):
            return True
        pairs = [(first[0], second[0]) for first, second in itertools.pairwise(frames)]
        distance = self._measure_distance(pairs[:: max(len(pairs) // _SAMPLED_PAIR_COUNT, 1)])
        return distance < _MAX_FRAME_DISTANCE_RATIO * self._random_pair_distance

    def _count_index_digits(self, group: Group) -> int:
        """Return the length of the last digit sequence in the group's first name, or 0 if it has none."""
        digit_sequences = re.findall(r'\d+', self._names[group[0]])
        return len(digit_sequences[-1]) if digit_sequences else 0

    def find_groups(self) -> list[Group]:
        """Partition the images top-down, splitting each large prefix that is not a clip and has too few peers."""
        image_count = len(self._paths)
        pending_groups = [sorted(range(image_count), key=self._tokens.__getitem__)]
        groups: list[Group] = []
        peer_counts = Counter[int]()
        while pending_groups:
            peer_counts.update(map(self._count_index_digits, filter(self.can_split, pending_groups)))
            groups_to_split = []
            for group in pending_groups:
                fraction = len(group) / image_count
                is_indivisible = not self.can_split(group)
                peer_count = peer_counts[self._count_index_digits(group)]
                has_peers = fraction <= _MAX_PEER_FRACTION and peer_count >= _MIN_PEER_COUNT
                if is_indivisible or fraction <= _SMALL_GROUP_FRACTION or has_peers or self.is_clip(group):
                    groups.append(group)
                else:
                    groups_to_split.append(group)
            peer_counts.subtract(map(self._count_index_digits, groups_to_split))
            pending_groups = [subgroup for group in groups_to_split for subgroup in self.split_group(group)]
        return groups
