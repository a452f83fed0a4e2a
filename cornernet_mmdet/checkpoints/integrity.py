"""Detect a damaged checkpoint before a model is built from it."""

import zipfile
import zlib
from pathlib import Path

import torch
from torch import Tensor

_MAX_WEIGHT_COUNT = 1_000_000_000
# torch does not compress its archives, and weights are nearly incompressible.
_MAX_COMPRESSION_RATIO = 20
# An archive that unpacks to at most this size may have any compression ratio.
_UNCHECKED_UNPACKED_BYTES = 2**28
_CHUNK_BYTES = 2**24


def find_archive_error(path: Path | str) -> str | None:
    """Return why a checkpoint's zip archive is invalid, or ``None``. torch writes checksums but never verifies them."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            max_unpacked_bytes = max(_MAX_COMPRESSION_RATIO * Path(path).stat().st_size, _UNCHECKED_UNPACKED_BYTES)
            if sum(member.file_size for member in members) > max_unpacked_bytes:
                return f'it unpacks to more than {_MAX_COMPRESSION_RATIO} times its size'
            for member in members:
                with archive.open(member) as stream:
                    # Reading to the end verifies the CRC, which is 0 in a file saved without checksums.
                    while member.CRC and stream.read(_CHUNK_BYTES):
                        pass
    except PermissionError:
        raise
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError) as error:
        return str(error) or type(error).__name__
    return None


def find_weights_error(weights: dict[str, Tensor]) -> str | None:
    """Return why the state dict ``weights`` is unusable, or ``None``."""
    weight_count = sum(value.numel() for value in weights.values())
    if weight_count > _MAX_WEIGHT_COUNT:
        return f'it has {weight_count:,} weights, more than the limit of {_MAX_WEIGHT_COUNT // 10**6} million'
    for key, value in weights.items():
        if value.layout != torch.strided or value.is_meta:
            return f'{key} is not a dense tensor with data'
        if value.is_floating_point() and not value.isfinite().all():
            return f'{key} is not finite'
        if key.endswith('running_var') and (value < 0).any():
            return f'{key} is negative'
        if key == 'data_preprocessor.std' and not value.all():
            return f'{key} is 0'
    return None
