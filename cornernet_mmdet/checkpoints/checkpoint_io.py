"""Read and write checkpoint files. Reading never executes code from a file."""

import io
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import CheckpointLoader
from torch import Tensor

from .. import compat
from ..compat.legacy_torch_format import load_safely
from ..utils.errors import InputError, format_items
from ..utils.fileio import Publisher, atomic_write
from ..version import __version__
from . import integrity
from .migrations import FORMAT_VERSION, migrate_checkpoint_meta

#: A checkpoint's content: ``meta``, ``state_dict`` and any training state.
CheckpointDict = dict[str, Any]


def get_version_meta() -> dict[str, Any]:
    """Return the entries of ``meta`` that identify the format and the release that wrote a file."""
    return dict(format_version=FORMAT_VERSION, cornernet_version=__version__)


def read_checkpoint(source: Path | str, map_location: Any = 'cpu') -> CheckpointDict:
    """Read a checkpoint from a path or URL.

    Returns:
        The content, which always has a migrated ``meta`` and a ``state_dict`` of valid tensors.

    Raises:
        InputError: If the file is missing, damaged, of a newer format, or contains Python objects.
    """
    is_local = isinstance(source, Path) or '://' not in source
    location = str(source)
    if is_local:
        path = Path(source).expanduser().absolute()
        if path.is_dir():
            raise InputError(f'The checkpoint {source} is a directory, expected a file.')
        if not path.is_file():
            raise InputError(f'The checkpoint {source} does not exist.')
        location = str(path)
    try:
        content = _load_content(location, is_local, map_location)
    except (InputError, MemoryError, PermissionError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # damaged archives and arbitrary pickles raise many types
        if match := re.search(r'GLOBAL (\S+)', str(error)):
            raise InputError(f'{source} contains the Python object {match[1]}, which is unsafe to load.') from None
        if not is_local and isinstance(error, OSError):
            raise InputError(f'{source} could not be downloaded ({error}).') from None
        raise InputError(f'{source} is not a checkpoint, or it is damaged ({type(error).__name__}).') from None

    if not isinstance(content, dict) or 'state_dict' not in content:
        content = dict(state_dict=content)
    if not isinstance(content.get('meta'), dict):
        content['meta'] = {}
    migrate_checkpoint_meta(content['meta'], source)
    _check_state_dict(source, content['state_dict'])
    content['state_dict'] = _remove_wrapper_prefix(content['state_dict'])
    return content


def _load_content(location: str, is_local: bool, map_location: Any) -> Any:
    if not is_local or location.endswith('.safetensors'):
        with compat.force_weights_only():
            return CheckpointLoader.load_checkpoint(location, map_location, logger='silent')
    if zipfile.is_zipfile(location) and (reason := integrity.find_archive_error(location)):
        raise InputError(f'{location} is damaged: {reason}.')
    return load_safely(torch.load, location, map_location)


def _check_state_dict(source: Path | str, state_dict: Any) -> None:
    if not isinstance(state_dict, dict) or not state_dict:
        raise InputError(f'{source} contains no weights.')
    invalid_keys = [key for key, value in state_dict.items() if not isinstance(key, str) or not torch.is_tensor(value)]
    if invalid_keys:
        raise InputError(f'{source} has an unknown layout: expected tensors under {format_items(invalid_keys)}.')
    if reason := integrity.find_weights_error(state_dict):
        raise InputError(f'{source} is damaged: {reason}.')


def _remove_wrapper_prefix(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return ``state_dict`` without the ``module.`` prefix of ``DataParallel``, keeping the modules' versions."""
    unwrapped = OrderedDict((re.sub(r'^(module\.)+', '', key), value) for key, value in state_dict.items())
    vars(unwrapped).update(_metadata=getattr(state_dict, '_metadata', {}))
    return unwrapped


def get_class_names(content: CheckpointDict) -> list[str] | None:
    """Return the class names in a checkpoint's ``meta``, under the keys of MMDetection 3 or 2."""
    meta = content['meta']
    dataset_meta = meta['dataset_meta'] if isinstance(meta.get('dataset_meta'), dict) else {}
    names = dataset_meta.get('classes') or dataset_meta.get('CLASSES') or meta.get('CLASSES')
    if isinstance(names, str):  # ('cat') is a common typo for ('cat',)
        return [names]
    if isinstance(names, list | tuple):
        return [str(name) for name in names]
    return None


def write_checkpoint(content: CheckpointDict, path: Path, publish: Publisher | None = None) -> None:
    """Write ``content`` atomically, with the current format version. ``publish`` is passed to ``atomic_write``."""
    buffer = io.BytesIO()  # torch's own file writer reports a full disk as an internal error
    torch.save(content | dict(meta=content['meta'] | get_version_meta()), buffer)
    with atomic_write(path, publish) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
