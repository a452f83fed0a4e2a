"""Track which values of a config are a preset's defaults, and which the user has set.

Each scalar from a preset's file is loaded as a subclass of its type, which marks it as a default. mmengine's config
inheritance copies marked values like any others, so an unmarked value is the user's even if it equals the default.
The automatic settings are written with :func:`fill_defaults`, and therefore never replace a value of the user's.
"""

from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from .. import compat
from ..config_files import is_preset_file


class _DefaultInt(int):
    pass


class _DefaultBool(int):
    """Derives from ``int``, because ``bool`` cannot be subclassed."""


class _DefaultFloat(float):
    pass


class _DefaultStr(str):
    pass


_MARKED_TYPES: dict[type, type] = {int: _DefaultInt, bool: _DefaultBool, float: _DefaultFloat, str: _DefaultStr}
_BUILTIN_TYPES = {marked_type: builtin_type for builtin_type, marked_type in _MARKED_TYPES.items()}


def _convert_scalars(value: Any, converters: Mapping[type, Callable[[Any], Any]]) -> Any:
    if isinstance(value, dict):
        return {key: _convert_scalars(item, converters) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_convert_scalars(item, converters) for item in value)
    if type(value) in converters:
        return converters[type(value)](value)
    return value


def mark_as_default(value: Any) -> Any:
    """Return a copy of a scalar or a nested container, with every scalar marked as a default."""
    return _convert_scalars(value, _MARKED_TYPES)


def remove_default_markers(cfg: Config) -> Config:
    """Return a copy of ``cfg`` whose scalars have built-in types."""
    return Config(_convert_scalars(dict(cfg), _BUILTIN_TYPES), filename=cfg.filename)


def load_marked_config(path: Path | str) -> Config:
    """Call ``Config.fromfile``, and mark the values that come from a preset's files as defaults."""

    def mark_preset_values(file: Path, values: dict[str, Any]) -> dict[str, Any]:
        return mark_as_default(values) if is_preset_file(file) else values

    with compat.transform_config_files(mark_preset_values):
        return Config.fromfile(path)


def _is_default(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_default, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_default, value))
    return type(value) in _BUILTIN_TYPES


def is_user_set(section: Mapping[str, Any], key: str) -> bool:
    """Return whether the user has set ``section[key]`` or any value inside it. ``None`` always counts as set."""
    return key in section and not _is_default(section[key])


def get_user_value(section: Mapping[str, Any], key: str) -> Any:
    """Return ``section[key]`` if the user has set it, else ``None``."""
    return section[key] if is_user_set(section, key) else None


def fill_defaults(section: MutableMapping[str, Any], **values: Any) -> None:
    """Write each of ``values`` into ``section``, marked as a default, unless the user has set its key."""
    for key, value in values.items():
        if not is_user_set(section, key):
            section[key] = mark_as_default(value)


def merge_user_values(defaults: Mapping[str, Any], section: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``defaults``, overridden at any depth by the values other than ``None`` that the user set in ``section``.

    A module for which the user set a different ``type`` is taken entirely from ``section``.
    """
    if is_user_set(section, 'type') and section['type'] != defaults.get('type'):
        return dict(section)
    merged = dict(defaults)
    for key, value in section.items():
        if value is None or not is_user_set(section, key):
            continue
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            merged[key] = merge_user_values(defaults[key], value)
        else:
            merged[key] = value
    return merged
