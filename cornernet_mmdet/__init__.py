"""CornerNet as an MMDetection plugin. Import this package before ``mmdet.models`` or ``mmdet.apis``.

Importing it loads neither torch nor mmdet. Each public name loads what it needs on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import compat
from .version import __version__

if TYPE_CHECKING:
    from .apis.evaluate import evaluate
    from .apis.train import train
    from .inference.detector import Detector

__all__ = ['Detector', '__version__', 'evaluate', 'train']
_MODULES = dict(Detector='inference.detector', evaluate='apis.evaluate', train='apis.train')

compat.install()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(importlib.import_module(f'.{_MODULES[name]}', __name__), name)
