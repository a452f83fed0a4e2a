"""Inference on a fused copy of the network with folded batch norms, replayed from CUDA graphs on a GPU."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ... import compat
from ...keypoints.structures import Candidates
from ...ops.backend import is_triton_available
from ...ops.streams import capture_graph
from ..layers import DenseBranch, WinogradConv2d
from ..network import Network
from ..task_modules import DecodeSettings
from ..utils import TransientCache
from .fingerprint import Fingerprint
from .folding import fold_batch_norms
from .fusion import build_fused_copy
from .graph_cache import GraphCache
from .graph_guard import check_replay, try_capture
from .units import Float32PointwiseConv, FoldedUnit

#: The number of input shapes whose graphs are cached.
MAX_GRAPHS = 16


class FastInference(TransientCache):
    """Computes ``Network(detector)(...)`` with a folded copy, which it rebuilds whenever the detector changes.

    It falls back to the detector's own layers if they have forward hooks, or once float16 has overflowed.
    """

    def __init__(self) -> None:
        self.folded: _FoldedNetwork | None = None

    def release_memory(self) -> None:
        """Drop the folded copy and its graphs. The next call rebuilds them."""
        self.folded = None

    def __call__(self, detector: nn.Module, images: Tensor, *args: Any) -> Candidates:
        folded = self.folded
        detections = None
        if folded is not None and folded.device == images.device and folded.is_usable:
            detections = folded(images, *args)
        # The fingerprint is compared after the launch, while the host would otherwise wait for the GPU.
        if folded is None or folded.device != images.device or not folded.fingerprint.matches(detector):
            folded = self.folded = None  # frees the old copy before the new one is allocated
            folded = self.folded = _FoldedNetwork(detector, images, *args)
            detections = folded(images, *args) if folded.is_usable else None
        if detections is not None and folded.is_float16 and _has_overflowed(detections):
            folded.is_usable = False
            detections = None
        if detections is None:
            return Network(detector)(images, *args)
        return detections


def _has_overflowed(detections: Candidates) -> bool:
    return detections.cutoff is not None and bool(detections.cutoff.isnan().any())


def select_compute_dtype(device: torch.device, weight_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which the fast path computes on ``device``."""
    if device.type == 'cuda':
        return torch.float16
    if weight_dtype == torch.float32 and compat.has_bf16(device):
        return torch.bfloat16
    return weight_dtype


def _convert_to_bf16(network: nn.Module) -> None:
    """Convert the weights to bf16 once. Autocast would convert them in every call."""
    for module in list(network.modules()):
        if isinstance(module, DenseBranch):  # with bf16 logits, adjacent cells would tie for a peak
            module.add_module('out', Float32PointwiseConv(module.out))
    for module in network.modules():
        if type(module) in (nn.Linear, nn.Conv2d, WinogradConv2d):
            module.to(torch.bfloat16)


class _FoldedNetwork:
    """A fused copy of a detector's network, the fingerprint of its source, and its CUDA graphs."""

    def __init__(self, detector: nn.Module, images: Tensor, image_transforms: Tensor, *args: Any) -> None:
        self.device = images.device
        self.fingerprint = Fingerprint(detector)
        network = Network(detector)
        self.is_float16 = images.is_cuda
        self.is_usable = not self.fingerprint.has_hooks
        self.dtype = select_compute_dtype(self.device, next(network.parameters()).dtype)
        self.network: Any = build_fused_copy(network, functools.partial(FoldedUnit.try_build, dtype=self.dtype))[0]
        self.cache = GraphCache(MAX_GRAPHS)
        self.can_capture = True
        if self.is_usable:
            fold_batch_norms(self.network, lambda: self._run_network(images[:1], image_transforms[:1], *args))
        if self.dtype == torch.bfloat16:
            _convert_to_bf16(self.network)

    def _run_network(self, images: Tensor, *args: Any) -> Candidates:
        if self.dtype.itemsize > 2:
            return self.network(images, *args)
        with torch.autocast(self.device.type, self.dtype, cache_enabled=False):
            return self.network(images, *args)

    def __call__(
        self, images: Tensor, image_transforms: Tensor, settings: DecodeSettings, with_nms: bool
    ) -> Candidates:
        # Without Triton, NMS without max_out would unroll into a graph of unbounded size.
        if not images.is_cuda or not (is_triton_available(self.device) or settings.nms.max_out):
            return self._run_network(images, image_transforms, settings, with_nms)
        with torch.cuda.device(self.device):
            return self.run_with_graphs(images, image_transforms, settings, with_nms)

    def run_with_graphs(self, images: Tensor, image_transforms: Tensor, *args: Any) -> Candidates:
        """Replay the graph for these arguments if there is one or it can be captured, and else run eagerly."""
        key = (images.shape, *args)
        graphs = self.cache.graphs
        if self.can_capture and self.cache.should_use_graph(key):
            graph = graphs.get(key) or try_capture(
                lambda: self._capture_graph(images, image_transforms, *args), 'prediction'
            )
            if graph is not None:
                graphs[key] = graph
                return graph(images, image_transforms)
            self.can_capture = False
            graphs.clear()
        return self._run_network(images, image_transforms, *args)

    def _capture_graph(self, images: Tensor, image_transforms: Tensor, *args: Any) -> '_InferenceGraph':
        # All graphs share one memory pool. That is safe because each output is cloned right after its replay.
        pool = next((cached.graph.pool() for cached in self.cache.graphs.values()), None)
        captured = _InferenceGraph(images, image_transforms)
        with capture_graph(captured.graph, self.device, pool):
            captured.output = self._run_network(captured.images, captured.image_transforms, *args)
        # Scores are compared, and not boxes, because tied scores may change places. An empty slot counts as score 0.
        actual = captured(images, image_transforms).scores.clamp(min=0)
        check_replay('scores', actual, self._run_network(images, image_transforms, *args).scores.clamp(min=0))
        return captured


class _InferenceGraph:
    """A CUDA graph with its static input and output tensors."""

    output: Candidates

    def __init__(self, images: Tensor, image_transforms: Tensor) -> None:
        with torch.inference_mode(False):  # later calls may write to these outside inference mode
            self.images = torch.zeros_like(images)
            self.image_transforms = torch.ones_like(image_transforms)
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self, images: Tensor, image_transforms: Tensor) -> Candidates:
        self.images.copy_(images)
        self.image_transforms.copy_(image_transforms)
        self.graph.replay()
        return self.output.map_fields(torch.clone)
