"""Detect changes to a network's layers, attributes or weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.streams import capture_graph
from ..utils import list_modules_and_tensors

_SAMPLE_SIZE = 256


def _get_structure(network: nn.Module, has_versions: bool) -> tuple[bool, list[int], list[int], list[dict[str, Any]]]:
    """Return whether any module has forward hooks, the tensors' addresses and versions, and the modules' attributes."""
    modules, tensors = list_modules_and_tensors(network)
    has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    versions = [tensor._version for tensor in tensors] if has_versions else []
    return has_hooks, [tensor.data_ptr() for tensor in tensors], versions, [module.__dict__ for module in modules]


class Fingerprint:
    """A snapshot of every module's attributes, and of every tensor's address, version and first 256 values.

    The values reveal writes through ``.data``, which do not increment the version. MMEngine's EMAHook writes that way.
    """

    def __init__(self, network: nn.Module) -> None:
        tensors = list_modules_and_tensors(network)[1]
        self.has_versions = not any(tensor.is_inference() for tensor in tensors)
        self.has_hooks, addresses, versions, attributes = _get_structure(network, self.has_versions)
        self.structure = self.has_hooks, addresses, versions, list(map(dict, attributes))
        float_tensors = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
        self.samples = [tensor.as_strided((min(tensor.numel(), _SAMPLE_SIZE),), (1,)) for tensor in float_tensors]
        self.sample_bytes = self._read_sample_bytes()
        self.graph = None
        if self.sample_bytes.is_cuda:
            self.graph = torch.cuda.CUDAGraph()
            with capture_graph(self.graph, self.sample_bytes.device):
                self.samples_match = (self._read_sample_bytes() == self.sample_bytes).all()

    def _read_sample_bytes(self) -> Tensor:
        return torch.cat(self.samples).view(torch.uint8)  # as bytes, so that a NaN equals itself

    def matches(self, network: nn.Module) -> bool:
        """Return whether ``network`` is unchanged since the snapshot."""
        if self.graph is not None:
            self.graph.replay()
        try:
            if _get_structure(network, self.has_versions) != self.structure:
                return False
        except (RuntimeError, ValueError):  # an array attribute was replaced, and == on arrays returns no bool
            return False
        if self.graph is None:
            return torch.equal(self._read_sample_bytes(), self.sample_bytes)
        return bool(self.samples_match)
