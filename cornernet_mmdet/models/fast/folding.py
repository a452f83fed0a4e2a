"""Fold batch norms into the preceding convolutions, in a network of any structure."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ..layers import WinogradConv2d

# Subclasses are excluded, because they may transform their weights, as weight standardization does.
_FOLDABLE_CONV_TYPES = (nn.Conv2d, WinogradConv2d, nn.ConvTranspose2d)
_STANDARD_NORM_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward)


def is_frozen_batch_norm(module: nn.Module) -> bool:
    """Return whether ``module`` is a batch norm that applies a constant scale and shift."""
    is_standard = isinstance(module, _BatchNorm) and type(module).forward in _STANDARD_NORM_FORWARDS
    return is_standard and not module.training and module.running_mean is not None


class _DataflowTracer(TorchFunctionMode):
    """Records which operations consume each convolution's output during a forward pass."""

    def __init__(self) -> None:
        self.producers = WeakIdKeyDictionary()  # maps an output tensor to its convolution
        # Maps a convolution to the norms that consume its output. None stands for any other operation.
        self.consumers: defaultdict[nn.Module, set[nn.Module | None]] = defaultdict(set)
        self.call_counts: Counter[nn.Module] = Counter()
        self.parameter_uses: Counter[int] = Counter()  # keyed by id(parameter)
        self.active_norm: nn.Module | None = None

    def record_conv_output(self, conv: nn.Module, inputs: Any, output: Tensor) -> None:
        self.producers[output] = conv
        self.call_counts[conv] += 1

    def enter_norm(self, norm: nn.Module, inputs: Any) -> None:
        self.active_norm = norm
        self.call_counts[norm] += 1

    def exit_norm(self, *_: Any) -> None:
        self.active_norm = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, nn.Parameter):
                    self.parameter_uses[id(value)] += 1
                elif isinstance(value, Tensor) and value in self.producers:
                    self.consumers[self.producers[value]].add(self.active_norm)
        return result

    def find_foldable_pairs(self) -> dict[Any, Any]:
        """Map each norm to its convolution, if they are only used together and no other operation uses the weight."""
        sole_consumers = {
            conv: next(iter(consumers)) for conv, consumers in self.consumers.items() if len(consumers) == 1
        }
        return {
            norm: conv
            for conv, norm in sole_consumers.items()
            if norm is not None
            and self.call_counts[norm] == self.call_counts[conv] == self.parameter_uses[id(conv.weight)]
        }


@torch.no_grad()
def fold_batch_norms(network: nn.Module, run_forward: Callable[[], Any]) -> None:
    """Fold each frozen batch norm of ``network`` into its convolution, where that preserves the output.

    Modules and parameters are replaced, but no tensor is modified in place.

    Args:
        network: The network to rewrite.
        run_forward: Runs one forward pass of ``network``, from which the data flow is traced.
    """
    norms = list(filter(is_frozen_batch_norm, network.modules()))
    if not norms:
        return
    tracer = _DataflowTracer()
    convolutions = [
        conv
        for conv in network.modules()
        if type(conv) in _FOLDABLE_CONV_TYPES and not (conv.transposed and conv.groups != 1)
    ]
    hooks = [conv.register_forward_hook(tracer.record_conv_output) for conv in convolutions]
    hooks += [norm.register_forward_pre_hook(tracer.enter_norm) for norm in norms]
    hooks += [norm.register_forward_hook(tracer.exit_norm) for norm in norms]
    with tracer:
        run_forward()
    for hook in hooks:
        hook.remove()

    pairs = tracer.find_foldable_pairs()
    for norm, conv in pairs.items():
        norm_args = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *norm_args, conv.transposed)
    for parent in list(network.modules()):
        for name, child in parent._modules.items():  # named_children skips a second name of the same module
            if child in pairs:
                setattr(parent, name, nn.Identity())
