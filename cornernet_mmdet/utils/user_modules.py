"""Import the modules that ``cornernet --import`` names, in the main process and in each distributed rank."""

import importlib
import importlib.util
import itertools
import os
import sys
from pathlib import Path

from .errors import InputError

#: The absolute file paths and module names that :func:`import_user_module` has imported in this process.
imported_sources: list[str] = []


def import_user_module(source: str) -> None:
    """Import a ``.py`` file, or a module by name.

    A file in the working directory takes precedence over an installed module of the same name.
    """
    file = Path(source if source.endswith('.py') else f'{source.replace(".", os.sep)}.py').expanduser().absolute()
    if source.endswith('.py') and not file.is_file():
        raise InputError(f'--import {source}: the file does not exist.')
    is_file = source.endswith('.py') or (file.is_file() and '.' not in source)
    # The directory is appended to sys.path, so that the user's other files cannot shadow an installed package.
    directory = str(file.parent) if is_file else os.getcwd()
    if directory not in sys.path:
        sys.path.append(directory)
    if is_file:
        _import_file(file)
    else:
        importlib.import_module(source)
    imported_sources.append(str(file) if is_file else source)


def _import_file(file: Path) -> None:
    """Import ``file`` under its stem, which is the name that a config's ``custom_imports`` uses.

    If another module has that name, a numeric suffix is added.
    """
    stem = file.stem.replace('.', '_')
    for name in itertools.chain([stem], (f'{stem}_{index}' for index in itertools.count(2))):
        existing_spec = importlib.util.find_spec(name)
        if existing_spec is None:
            break
        if existing_spec.has_location and existing_spec.origin and file.samefile(existing_spec.origin):
            importlib.import_module(name)
            return
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
