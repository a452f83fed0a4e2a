"""Format, parse and apply the ``KEY=VALUE`` config overrides of ``--set``."""

import argparse
import ast
import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from mmengine.config import Config, DictAction

from ..utils.errors import InputError

# Top-level keys that mmengine or this package reads, and that the shipped configs omit.
_OPTIONAL_KEYS = ('load_from', 'log_level', 'randomness', 'find_unused_parameters', 'compile', 'sync_bn')


def _convert_to_literal(value: Any) -> Any:
    """Convert ``value`` to built-in types, so that ``ast.literal_eval`` can parse its ``repr``."""
    if isinstance(value, Mapping):
        return {key: _convert_to_literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_convert_to_literal, value))
    if isinstance(value, tuple):
        return tuple(map(_convert_to_literal, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | int | float | None):
        return value
    raise InputError(f'The values in set must be numbers, strings, paths, lists or dicts, got {value!r}.')


def format_overrides(overrides: Mapping[str, Any] | Iterable[str] | None) -> list[str] | None:
    """Normalize a dict, a ``KEY=VALUE`` string or several such strings to a list of strings; ``None`` if empty."""
    if isinstance(overrides, str):
        return [overrides]
    if isinstance(overrides, Mapping):
        return [f'{key}={_convert_to_literal(value)!r}' for key, value in overrides.items()] or None
    return list(overrides or ()) or None


def parse_override(text: str) -> tuple[str, Any]:
    """Parse ``KEY=VALUE``. A value that is not a Python literal is parsed as by MMDetection's ``--cfg-options``."""
    key, separator, value = (token.strip() for token in text.partition('='))
    if not separator or not all(name.isidentifier() or name.isdecimal() for name in key.split('.')):
        raise InputError(f'--set expects KEY=VALUE, such as model.test_cfg.max_per_img=300, got {text!r}.')
    with contextlib.suppress(ValueError, SyntaxError):
        return key, ast.literal_eval(value)
    namespace = argparse.Namespace()
    try:
        DictAction([], 'options')(argparse.ArgumentParser(), namespace, [f'key={value}'])
    except AssertionError:
        raise InputError(f'--set {key}: the brackets in {value!r} do not match.') from None
    return key, namespace.options['key']


def _check_parent_exists(cfg: Config, key: str) -> None:
    """Check that ``cfg`` contains the parent of the dotted ``key``, or ``key`` itself if it is a top-level key."""
    names = key.split('.')
    if names[0] in _OPTIONAL_KEYS:
        return
    node: Any = cfg
    for depth, name in enumerate(names[:-1] or names, 1):
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, Config | dict) or name not in node:
            raise InputError(f'--set {key}: the config has no {".".join(names[:depth])}.')
        node = node[name]


def apply_overrides(cfg: Config, overrides: dict[str, Any]) -> None:
    """Merge ``overrides`` into ``cfg``. An unknown key is rejected as a typo, because it would have no effect."""
    for key, value in overrides.items():
        _check_parent_exists(cfg, key)
        if isinstance(value, dict) and 'type' in value and '.' in key:
            value = value | dict(_delete_=True)  # the previous type's arguments may be invalid for the new type
        try:
            cfg.merge_from_dict({key: value})
        except (KeyError, TypeError) as error:
            raise InputError(f'--set {key}: {error}') from None
