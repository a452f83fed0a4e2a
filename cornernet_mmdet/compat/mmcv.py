"""Patches that let MMDetection run with mmcv-lite, which has no compiled ops."""

import importlib.util
import math
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from torch import Tensor

# Indexed by the ``method`` argument of mmcv's ``softnms``.
_SOFT_NMS_METHODS = ('naive', 'linear', 'gaussian')


def _run_soft_nms(boxes: 'Tensor', scores: 'Tensor', offset: int, **options: Any) -> tuple['Tensor', 'Tensor']:
    """Return the scores and indices of the retained boxes. mmcv adds ``offset`` to each box's width and height."""
    from ..ops import soft_nms

    return soft_nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, **options)


class _FallbackOps(ModuleType):
    """Replaces ``mmcv._ext``. The two NMS ops work, with mmcv's signatures, and every other op raises when called."""

    @staticmethod
    def nms(boxes: 'Tensor', scores: 'Tensor', iou_threshold: float, offset: int) -> 'Tensor':
        return _run_soft_nms(boxes, scores, offset, method='hard', iou_threshold=iou_threshold, min_score=-math.inf)[1]

    @staticmethod
    def softnms(
        boxes: 'Tensor', scores: 'Tensor', dets: 'Tensor', method: int, offset: int, **options: Any
    ) -> 'Tensor':
        decayed_scores, indices = _run_soft_nms(boxes, scores, offset, method=_SOFT_NMS_METHODS[method], **options)
        dets[: len(indices), :4] = boxes[indices]
        dets[: len(indices), 4] = decayed_scores
        return indices

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith('_'):
            raise AttributeError(name)

        def raise_missing_op(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(
                f'The op {name!r} needs the compiled mmcv, but mmcv-lite is installed. Run `pip uninstall mmcv-lite`, '
                'then `pip install "setuptools<82" && pip install --no-build-isolation mmcv==2.1.0`.'
            )

        return raise_missing_op


def install_missing_ops(_mmcv: ModuleType) -> None:
    """Make ``mmdet.models`` importable with mmcv-lite. Remove when mmdet imports compiled ops only on use."""
    name = 'mmcv._ext'
    if importlib.util.find_spec(name) is None:
        sys.modules[name] = _FallbackOps(name)
        sys.modules[name].__spec__ = ModuleSpec(name, loader=None)


def patch_find_loader(module: Any) -> None:
    """Give ``module`` the ``pkgutil.find_loader`` that Python 3.14 removed.

    Remove when mmengine and mmcv detect the compiled ops without it.
    """
    module.pkgutil = SimpleNamespace(find_loader=lambda name: getattr(importlib.util.find_spec(name), 'loader', None))
