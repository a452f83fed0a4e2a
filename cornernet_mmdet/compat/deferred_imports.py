"""Defer the imports that mmengine, mmdet and timm make at start-up, and that prediction does not use.

Remove when those packages import lazily.
"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Importing a package uses none of their attributes, and they register no convolutional network.
_UNUSED_MODULES = (
    'mmengine.optim.optimizer.zero_optimizer',  # these three import torch's FSDP and SymPy
    'mmengine.model.wrappers.fully_sharded_distributed',
    'mmengine._strategy.fsdp',
    'mmdet.utils.mot_error_visualize',  # imports Matplotlib
    'mmdet.evaluation.metrics',
    'scipy.linalg',
    'scipy.optimize',
    'timm.layers.attention_flex',  # these import torch's compiler
    'timm.models.gemma4_vit',
    'timm.models.naflexvit',
    'torchvision.ops.roi_align',
)


class _DeferredModule(ModuleType):
    """Stands in for a module. Each attribute is a placeholder that imports the module when it is called."""

    def __getattr__(self, name: str) -> Any:
        if name == '__all__':
            return []
        if name.startswith('__'):
            raise AttributeError(name)

        def call_attribute(_placeholder: type, *args: Any, **kwargs: Any) -> Any:
            if sys.modules.get(self.__name__) is self:
                del sys.modules[self.__name__]
            return getattr(importlib.import_module(self.__name__), name)(*args, **kwargs)

        return type(name, (), dict(__new__=call_attribute))  # a class, so that isinstance() accepts it


@contextmanager
def defer_unused_imports() -> Iterator[None]:
    """Defer ``_UNUSED_MODULES`` for a command that only predicts. Modules that are imported already are unaffected."""
    modules = [_DeferredModule(name) for name in _UNUSED_MODULES if name not in sys.modules]
    for module in modules:
        module.__spec__ = ModuleSpec(module.__name__, loader=None)
        sys.modules[module.__name__] = module
    try:
        yield
    finally:
        for module in modules:
            if sys.modules.get(module.__name__) is module:
                del sys.modules[module.__name__]
