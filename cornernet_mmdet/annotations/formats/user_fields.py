"""Split markers and crowd flags in the user-defined fields that annotation tools attach to images and shapes."""

import functools
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from .splits.names import (
    FLAG_PREFIXES,
    SPLIT_FIELD_WORDS,
    is_batch_name,
    parse_declared_split,
    parse_split_name,
    tokenize_name,
)

_DECLARATION_KEYS = frozenset({'split', 'subset', 'datasplit', 'datasetsplit', 'splitname', 'subsetname'})
_TAG_KEY_WORDS = SPLIT_FIELD_WORDS | {'tag', 'tags', 'group', 'mode', 'role'}
_CROWD_KEYS = ('iscrowd', 'is_crowd')


class SplitFields(NamedTuple):
    """The part of ``SplitEvidence`` that comes from an image's fields or from a CSV row."""

    declared_split: str = ''
    tags: tuple[str, ...] = ()


class _SplitKey(NamedTuple):
    kind: Literal['declaration', 'tag', 'flag', 'prefixed flag']  # for example `split`, `dataset`, `val`, `is_val`
    flag_name: str = ''


def is_true(value: object) -> bool:
    """Return whether a flag is set. It may be a boolean, a number or text."""
    return bool(value) and str(value).strip().lower() not in ('', '0', '0.0', 'false', 'no')


def has_crowd_flag(attributes: Mapping[str, object]) -> bool:
    return any(is_true(attributes.get(key)) for key in _CROWD_KEYS)


@functools.lru_cache(maxsize=4096)
def _parse_split_key(key: str) -> _SplitKey | None:
    words = tokenize_name(key)
    if ''.join(words) in _DECLARATION_KEYS:
        return _SplitKey('declaration')
    flag_name = ' '.join(word for word in words if word not in FLAG_PREFIXES)
    if (split_name := parse_split_name(flag_name)) and split_name.is_exact:
        return _SplitKey('flag' if FLAG_PREFIXES.isdisjoint(words) else 'prefixed flag', flag_name)
    return None if _TAG_KEY_WORDS.isdisjoint(words) else _SplitKey('tag')


def parse_split_fields(fields: Iterable[tuple[str, object]]) -> SplitFields:
    """Extract the split evidence from one image's key-value pairs, such as ``split: 'val'`` or ``is_test: true``.

    Raises:
        ValueError: If a field that holds only splits has an unknown value. A single batch name is not checked here,
            because ``assign_splits`` compares it with those of the other images.
    """
    declared_values: list[str] = []
    tags = []
    flags = {}
    for key, value in fields:
        split_key = _parse_split_key(key)
        if split_key is None or value is None or isinstance(value, dict):
            continue
        values = value if isinstance(value, list) else [value]
        if split_key.kind == 'declaration':
            declared_values += [text for text in map(str, values) if is_batch_name(text) or parse_declared_split(text)]
        elif split_key.kind == 'tag':
            tags += [text for text in values if isinstance(text, str) and parse_split_name(text)]
        elif str(value).strip().lower() in ('0', '1', '0.0', '1.0', 'true', 'false', 'yes', 'no'):
            flags[split_key.flag_name] = is_true(value)
            # Without a prefix, `train: false` may refer to the vehicle.
            if split_key.kind == 'prefixed flag' and split_key.flag_name.startswith('train') and not is_true(value):
                flags['not train'] = True
    if not any(name.startswith('train') for name in flags):
        flags.pop('valid', None)  # without a train flag, it means that the image is usable
    # `not train` sorts last, so that `is_val` decides between val and test.
    tags += sorted((name for name, is_set in flags.items() if is_set), key=lambda name: name == 'not train')
    return SplitFields(_select_declared_value(declared_values), tuple(tags))


def _select_declared_value(values: list[str]) -> str:
    """Return the first value, preferring those that denote val or test."""
    if len(set(values)) > 1:
        values = sorted(values, key=lambda value: parse_declared_split(value) == 'train')
    return values[0] if values else ''
