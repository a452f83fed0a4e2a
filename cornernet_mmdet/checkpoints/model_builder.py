"""Build the model that an untrusted spec describes, without executing, importing or downloading anything for it."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.registry import DefaultScope
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import compat
from ..models import CornerNet
from ..spec import ModelSpec
from ..utils.errors import InputError
from .spec_builder import EXCLUDED_KEYS

# mmengine's default scope is global to the process.
_SCOPE_LOCK = threading.RLock()
# The subpackages of OpenMMLab's ``models`` that contain plain layers. Other modules, such as detectors and language
# models, may read configs or download weights when they are built.
_LAYER_PACKAGES = ('backbones', 'necks', 'layers', 'losses', 'utils')

_RANDOM_FILL_OPS = (Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_)
_FACTORY_OPS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.eye)
_RANGE_OPS = (torch.arange, torch.linspace)
_BROADCAST_OPS = (Tensor.add, Tensor.sub, Tensor.mul, Tensor.div, torch.add, torch.sub, torch.mul, torch.div)
_MAX_BROADCAST_DIMENSIONS = 8
# The budget of a build is a fixed base plus a multiple of the checkpoint's element count and tensor count.
_BASE_ELEMENTS = 2**26
_ELEMENTS_PER_WEIGHT = 3
_BASE_CALLS = 20_000
_CALLS_PER_TENSOR = 200
# The cost of a range's element. Modules iterate over ranges, which creates a tensor object for each element.
_RANGE_ELEMENT_COST = 1000


class _BuildBudget(TorchFunctionMode):
    """Limits the torch calls and allocated elements of a build, and skips random fills, which loading overwrites."""

    def __init__(self, max_elements: float = math.inf, max_calls: float = math.inf) -> None:
        self.remaining_elements = max_elements
        self.remaining_calls = max_calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.remaining_calls -= 1
        self.remaining_elements -= _estimate_allocation(func, args, kwargs)
        if self.remaining_calls < 0 or self.remaining_elements < 0:
            raise ValueError('the config describes a far larger model than the weights')
        if func in _RANDOM_FILL_OPS:
            return args[0] if args else kwargs['tensor']
        return func(*args, **kwargs)


def _estimate_allocation(func: Any, args: Any, kwargs: dict[str, Any]) -> float:
    """Estimate the number of elements that ``func(*args, **kwargs)`` allocates."""
    if func in _FACTORY_OPS:
        shape = args or kwargs.get('size', ())
        if args and not isinstance(args[0], int):
            shape = args[0]
        if func is torch.eye and len(shape) == 1:
            return shape[0] ** 2
        return math.prod(shape)
    if func in _RANGE_OPS:
        return _RANGE_ELEMENT_COST * max((abs(bound) for bound in args if isinstance(bound, int | float)), default=0)
    if func in _BROADCAST_OPS and len(args) > 1 and isinstance(args[1], Tensor):
        shapes = [(1,) * (_MAX_BROADCAST_DIMENSIONS - operand.dim()) + operand.shape for operand in args[:2]]
        return math.prod(map(max, *shapes))
    return 0


@contextmanager
def _enter_build_scope(budget: _BuildBudget) -> Iterator[None]:
    with _SCOPE_LOCK, DefaultScope.overwrite_default_scope('mmdet'), budget:
        yield


def build_meta_model(config: dict[str, Any]) -> Any:
    """Build a model from a trusted config on the meta device, which allocates no weights."""
    with _enter_build_scope(_BuildBudget()), torch.device('meta'):
        return MODELS.build(config)


def build_model(spec: ModelSpec, weights: dict[str, Tensor]) -> CornerNet:
    """Build the model of ``spec``, and load ``weights`` strictly. An ``InputError`` does not name the file."""

    def check_type(name: str, module_class: Any) -> None:
        if module_class is None:
            message = (
                f'The type {name[:100]!r} in the model spec is not registered. Import the module that defines it '
                'first, or run `cornernet --import MODULE ...`.'
            )
            if spec.imports:
                message += f' Training imported {", ".join(spec.imports)[:200]}.'
            raise InputError(message)
        library, *subpackages = module_class.__module__.split('.')
        if library.startswith('mm') and subpackages[:1] == ['models'] and subpackages[1] not in _LAYER_PACKAGES:
            raise InputError(f'The type {name!r} in the model spec is not a layer. Use tools/test.py.')

    _check_external_references(spec.network)
    preprocessor = asdict(spec.preprocessing) | dict(type='cornernet_mmdet.CornerDataPreprocessor')
    del preprocessor['size'], preprocessor['keep_ratio']
    budget = _BuildBudget(
        max_elements=_BASE_ELEMENTS + _ELEMENTS_PER_WEIGHT * sum(weight.numel() for weight in weights.values()),
        max_calls=_BASE_CALLS + _CALLS_PER_TENSOR * len(weights),
    )
    with _enter_build_scope(budget), compat.restrict_to_registered_types(check_type):
        model = CornerNet(**spec.network, data_preprocessor=preprocessor, test_cfg=spec.decoding)
    model.tiling = spec.tiling
    model.load_state_dict(weights)
    return model


def _check_external_references(setting: Any, is_list_item: bool = False) -> None:
    """Reject settings that could name a file or a URL, also in a list of pairs that ``dict()`` turns into a config."""
    if isinstance(setting, dict):
        if excluded_keys := setting.keys() & EXCLUDED_KEYS:
            raise InputError(f'Invalid model spec: network must not have the key {min(excluded_keys)}.')
        for item in setting.values():
            _check_external_references(item)
    elif isinstance(setting, list | tuple):
        for item in setting:
            _check_external_references(item, is_list_item=True)
    elif isinstance(setting, str) and (':' in setting or (is_list_item and setting in ('type', *EXCLUDED_KEYS))):
        raise InputError(
            f'Invalid model spec: network must not have the value {repr(setting)[:60]}, which could name a file or a '
            'URL. Only tools/test.py can build such a model.'
        )
