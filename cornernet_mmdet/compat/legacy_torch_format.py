"""A safe reader for the format of torch before 1.6, which the CornerNet authors' weights use.

torch reads such a file only with ``weights_only=False``. The file consists of three header pickles, a pickle of the
content, a pickle of the storage keys, and then the element count and the values of each storage.
"""

import os
import pickle
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from typing import IO, Any

import torch
from torch import Tensor

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = dict(
    DoubleStorage=torch.float64,
    FloatStorage=torch.float32,
    HalfStorage=torch.float16,
    BFloat16Storage=torch.bfloat16,
    LongStorage=torch.int64,
    IntStorage=torch.int32,
    ShortStorage=torch.int16,
    CharStorage=torch.int8,
    ByteStorage=torch.uint8,
    BoolStorage=torch.bool,
)
# Training metadata, such as the best score, may hold numpy values. They are unused, so placeholders replace them.
_IGNORED_GLOBALS = {
    *(('numpy.core.multiarray', name) for name in ('scalar', '_reconstruct')),
    *(('numpy._core.multiarray', name) for name in ('scalar', '_reconstruct')),
    *[('numpy', 'dtype'), ('numpy', 'ndarray'), ('_codecs', 'encode')],
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds only containers and tensors. Without ``storages``, it only records each storage's dtype."""

    def __init__(self, file: IO[bytes], storages: dict[str, Tensor] | None = None) -> None:
        super().__init__(file, encoding='utf-8', errors='replace')
        self.storages = storages
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Each call returns a new function, because a pickle can set attributes on the objects that it receives.
        if (module, name) == ('collections', 'OrderedDict'):
            return OrderedDict
        if module in ('torch', 'torch.cuda') and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if module == 'torch._utils' and name in ('_rebuild_tensor', '_rebuild_tensor_v2'):
            return lambda storage, offset, size, stride, *_: _make_view(storage, offset, size, stride)
        if (module, name) == ('torch._utils', '_rebuild_parameter'):
            return lambda tensor, *_: tensor
        if (module, name) in _IGNORED_GLOBALS:
            return type('Ignored', (), dict(__init__=lambda *_: None, __setstate__=lambda *_: None))
        raise pickle.UnpicklingError(f'Unsupported GLOBAL {module}.{name}')

    def persistent_load(self, storage_id: Any) -> Tensor | None:
        _, dtype, key, _, _, view = storage_id
        self.dtypes[key] = dtype
        if self.storages is None:
            return None
        if view is None:
            return self.storages[key]
        _, offset, length = view
        return self.storages[key][offset : offset + length]


def _make_view(storage: Tensor | None, offset: int, size: Any, stride: Any) -> Tensor | None:
    """Return a view of ``storage``. ``as_strided`` rejects a view that is out of bounds."""
    return None if storage is None else storage.as_strided(size, stride, storage.storage_offset() + offset)


def read(file: IO[bytes]) -> Any:
    """Return the content of an open file, with its tensors on the CPU."""
    magic_number, _, system_info = (_RestrictedUnpickler(file).load() for _ in range(3))
    if magic_number != _MAGIC_NUMBER or not system_info['little_endian']:
        raise pickle.UnpicklingError('The header is not that of a little-endian torch file.')
    content_offset = file.tell()
    file_size = file.seek(0, os.SEEK_END)
    file.seek(content_offset)
    # The storages follow the content, but only the content has their dtypes. So it is unpickled twice.
    first_pass = _RestrictedUnpickler(file)
    first_pass.load()
    storages = {}
    for key in _RestrictedUnpickler(file).load():
        dtype = first_pass.dtypes[key]
        data_offset = file.tell() + 8
        byte_count = int.from_bytes(file.read(8), 'little') * dtype.itemsize
        if data_offset + byte_count > file_size:
            raise EOFError(f'The file is truncated: it has {file_size} bytes, expected {data_offset + byte_count}.')
        if byte_count:
            storages[key] = torch.frombuffer(bytearray(file.read(byte_count)), dtype=dtype)
        else:
            storages[key] = torch.empty(0, dtype=dtype)
    file.seek(content_offset)
    return _RestrictedUnpickler(file, storages).load()


def load_safely(load: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    """Load a file in the zip or the legacy format, without executing code from it.

    Args:
        load: ``torch.load``, which is called for the zip format with ``args``, ``kwargs`` and ``weights_only=True``.
        f: A path or a binary file, named as in ``torch.load``.
    """
    with open(f, 'rb') if isinstance(f, str | os.PathLike) else nullcontext(f) as file:
        is_zip_archive = file.read(2) == b'PK'
        file.seek(0)
        if is_zip_archive:
            return load(file, *args, **kwargs | dict(weights_only=True))
        return read(file)
