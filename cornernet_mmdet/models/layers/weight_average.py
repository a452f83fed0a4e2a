"""A moving average of the weights, for MMEngine's ``EMAHook``."""

import torch
from mmengine.model import ExponentialMovingAverage
from torch import Tensor, nn

from ...registry import MODELS
from ..utils.module_traversal import list_modules_and_tensors

# The momentum is at least c / (c + step), so that the random initial weights soon drop out of the average.
_WARMUP_CONSTANT = 4


def _list_float_tensors(model: nn.Module) -> list[Tensor]:
    _, tensors = list_modules_and_tensors(model)
    return [tensor for tensor in tensors if tensor.is_floating_point()]


@MODELS.register_module()
class WeightAverage(ExponentialMovingAverage):
    """Averages weights and running statistics over about ``span`` steps, with one update per ``interval`` steps."""

    def __init__(self, model: nn.Module, span: int = 200, interval: int = 4) -> None:
        super().__init__(model, momentum=interval / span, interval=interval, update_buffers=True)

    def update_parameters(self, model: nn.Module) -> None:
        steps = int(self.steps)
        if steps % self.interval == 0:
            with torch.no_grad():
                momentum = max(self.momentum, _WARMUP_CONSTANT / (_WARMUP_CONSTANT + steps))
                torch._foreach_lerp_(_list_float_tensors(self.module), _list_float_tensors(model), momentum)
        self.steps += 1
