"""The runtimes that execute a model, and the table that selects one by file suffix."""

import importlib
from pathlib import Path

from ...utils.gc_control import disable_garbage_collection
from .base import DEFAULT_SCORE_THR, Backend

__all__ = ['DEFAULT_SCORE_THR', 'Backend', 'load_backend']

# For each file suffix, a module of this package and its function ``(path, device) -> Backend``. The module is imported
# on first use, so that an ONNX file does not need torch and a checkpoint does not need onnxruntime.
_LOADERS = {
    '.onnx': ('onnx', 'load_onnx_backend'),
    '.pth': ('pytorch', 'load_torch_backend'),
}


def load_backend(path: Path, device: object) -> Backend:
    """Load the model at ``path`` on ``device``. A file with an unknown suffix is treated as a PyTorch checkpoint."""
    module_name, function_name = _LOADERS.get(path.suffix.lower(), _LOADERS['.pth'])
    with disable_garbage_collection():  # collections would repeatedly traverse the objects that importing torch creates
        module = importlib.import_module(f'{__name__}.{module_name}')
        return getattr(module, function_name)(path, device)
