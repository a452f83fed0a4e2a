"""Resolve the classes and the score thresholds that a user passes."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ..utils.errors import InputError, format_items

#: One or more of a detector's classes, by name or by label.
type ClassFilter = str | int | Iterable[str | int]
#: One threshold for all classes, or thresholds by class name or label. The key ``None`` stands for all other classes.
type ScoreThreshold = float | Mapping[str | int | None, float]

# One item of --score-thr. A class name may contain commas and equals signs.
_NUMBER_PATTERN = r'\s*([-+]?[\d.]+(?:e-?\d+)?)\s*(?:,|$)'
_ITEM_PATTERN = re.compile(f'{_NUMBER_PATTERN}|(.+?)={_NUMBER_PATTERN}')


def resolve_labels(classes: ClassFilter, class_names: Sequence[str]) -> list[int]:
    """Return the indices of ``classes`` in ``class_names``. A name without an exact match is matched ignoring case.

    Raises:
        InputError: For an unknown name or label, which would otherwise silently match no box.
    """
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        classes = [classes]
    labels = []
    for name_or_label in classes:
        matches = _find_matching_labels(name_or_label, class_names)
        if not matches:
            raise InputError(f'The model has no class {name_or_label!r}. It has {format_items(class_names, 20)}.')
        labels += matches
    return labels


def _find_matching_labels(name_or_label: str | int, class_names: Sequence[str]) -> list[int]:
    if not isinstance(name_or_label, str):
        return [int(name_or_label)] if name_or_label in range(len(class_names)) else []
    folded_name = name_or_label.strip().casefold()
    matches = [label for label, name in enumerate(class_names) if name.casefold() == folded_name]
    exact_matches = [label for label in matches if class_names[label] == name_or_label]
    return exact_matches or matches


def resolve_thresholds(
    score_thr: ScoreThreshold | None, class_names: Sequence[str], default: float
) -> NDArray[np.float32]:
    """Return the threshold of each class. A class for which ``score_thr`` gives none has ``default``."""
    if score_thr is None:
        score_thr = default
    by_class = dict(score_thr) if isinstance(score_thr, Mapping) else {None: score_thr}
    for value in by_class.values():
        if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
            raise InputError(f'score_thr must be from 0 to 1, got {value!r}.')
    thresholds = np.full(len(class_names), by_class.pop(None, default), np.float32)
    for name_or_label, value in by_class.items():
        assert name_or_label is not None
        thresholds[resolve_labels(name_or_label, class_names)] = value
    return thresholds


def parse_thresholds(arguments: Sequence[str] | None) -> ScoreThreshold | None:
    """Parse the values of ``--score-thr``, such as ``0.3`` or ``helmet=0.4,vest=0.3``.

    A number without a class must come first, so that a decimal comma is rejected.
    """
    by_class: dict[str | int | None, float] = {}
    for argument in arguments or ():
        position = 0
        while position == 0 or position < len(argument):
            match = _ITEM_PATTERN.match(argument, position)
            try:
                value = float(match[1] or match[3]) if match else np.nan
            except ValueError:
                value = np.nan
            if not match or not 0 <= value <= 1 or (position and match[1]):
                raise ValueError(
                    f'expected a number from 0 to 1, or a list such as helmet=0.4,vest=0.3; got {argument!r}'
                )
            by_class[match[2]] = value
            position = match.end()
    return by_class or None
