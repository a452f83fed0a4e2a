"""Workarounds for mmengine's configs and registries."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .patching import get_scoped_patch

if TYPE_CHECKING:
    from mmengine.config import Config
    from mmengine.registry import Registry


def copy_as_literal_config(cfg: 'Config | dict[str, Any]') -> 'Config':
    """Return a deep copy of ``cfg`` whose strings are unchanged after saving and loading.

    Remove when mmengine stops expanding ``{{...}}`` inside strings, such as class names and paths.
    """
    from mmengine.config import Config

    from .literal_config import LiteralConfig

    return LiteralConfig.copy_from(cfg if isinstance(cfg, Config) else Config(cfg))


def transform_config_files(
    transform: Callable[[Path, dict[str, Any]], dict[str, Any]],
) -> AbstractContextManager[None]:
    """Pass the values of each config file that this thread loads, bases included, through ``transform(path, values)``.

    Remove when mmengine records which file each value came from.
    """
    from mmengine.config import Config

    def load_transformed(load: Callable[..., Any], _instance: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
        filename = args[0] if args else kwargs['filename']
        values, *text_and_environment = load(*args, **kwargs)
        return transform(Path(filename).expanduser(), values), *text_and_environment

    return get_scoped_patch(Config, '_file2dict').use_wrapper(load_transformed)


def _list_registry_tree(root: 'Registry') -> list['Registry']:
    return [root, *(registry for child in root.children.values() for registry in _list_registry_tree(child))]


def restrict_to_registered_types(check: Callable[[str, Any], None]) -> AbstractContextManager[None]:
    """Call ``check(type_name, type_class)`` for each registry lookup in this thread.

    An unregistered name is not imported, and its ``type_class`` is ``None``. Remove when mmengine's registries have an
    option to not import unknown names.
    """
    from mmengine.registry import Registry

    def get_checked_type(get_type: Callable[..., Any], registry: Registry, args: Any, kwargs: Any) -> Any:
        key = args[0] if args else kwargs['key']
        scope, name = Registry.split_scope_key(key)
        registry.import_from_location()
        is_registered = any(
            name in candidate.module_dict and scope in (None, candidate.scope)
            for candidate in _list_registry_tree(registry.root)
        )
        type_class = get_type(key) if is_registered else None
        check(key, type_class)
        return type_class

    return get_scoped_patch(Registry, 'get').use_wrapper(get_checked_type)
