"""Fast traversal of a network's modules and tensors."""

from typing import Any

from torch import Tensor, nn


def list_modules_and_tensors(network: nn.Module) -> tuple[list[nn.Module], list[Tensor]]:
    """Return all descendants of ``network``, and their parameters and buffers.

    This runs on every step, so it avoids ``modules()`` and ``parameters()``, which build each qualified name.
    """
    modules: list[Any] = list(network.children())
    for module in modules:  # breadth-first: the loop also visits the modules that it appends
        modules += [child for child in module._modules.values() if child is not None]
    tensor_dicts = [tensors for module in modules for tensors in (module._parameters, module._buffers)]
    return modules, [tensor for tensors in tensor_dicts for tensor in tensors.values() if tensor is not None]
