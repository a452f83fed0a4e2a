"""Compute the training losses and their gradients by replaying CUDA graphs.

The forward and backward graphs are wrapped in one autograd node. DDP, gradient accumulation, loss scaling, gradient
clipping, the optimizer and the learning rate schedule therefore work as for any other model.
"""

import functools
import gc
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...keypoints.structures import GroundTruth
from ...ops.backend import is_triton_available
from ...ops.streams import capture_graph, get_side_stream
from ..losses import CornerFocalLoss
from ..network import Network
from ..utils import TransientCache, list_modules_and_tensors
from .fusion import build_fused_copy
from .graph_guard import check_replay, try_capture
from .units import TrainingUnit

_MIN_BOX_SLOTS = 64
# A new input shape is captured after this many consecutive steps, so that an occasional odd batch causes no capture.
_MIN_REPEATS = 3


class FastTraining(TransientCache):
    """Computes ``network.loss(...)``. It holds the graphs of one input shape; other shapes run eagerly."""

    def __init__(self) -> None:
        self.step: _CapturedStep | None = None
        self.key: Hashable = None
        self.repeat_count = 0
        self.can_capture = True
        self.box_slots = _MIN_BOX_SLOTS

    def release_memory(self) -> None:
        """Free the graphs and their memory. The next step captures them again."""
        if self.step is not None:
            self.step = None
            gc.collect()
            torch.cuda.empty_cache()

    def __call__(self, network: Network, images: Tensor, ground_truth: GroundTruth) -> dict[str, Tensor]:
        if not self.can_capture:
            return network.loss(images, ground_truth)
        modules, tensors = list_modules_and_tensors(network)
        # The number of box slots is a power of two and never shrinks, so varying box counts cause few captures.
        slots = max(self.box_slots, 1 << (ground_truth.labels.shape[1] - 1).bit_length())
        autocast_dtype = torch.get_autocast_dtype('cuda') if torch.is_autocast_enabled('cuda') else None
        training_modes = [module.training for module in modules]
        key = (
            images.shape,
            autocast_dtype,
            *training_modes,
            *((tensor.data_ptr(), tensor.requires_grad) for tensor in tensors),
        )
        if key != self.key or slots != self.box_slots:
            self.release_memory()
        if self.key is None:  # the first shape is captured immediately
            self.repeat_count = _MIN_REPEATS
        elif key == self.key:
            self.repeat_count += 1
        else:
            self.repeat_count = 1
        self.key = key
        self.box_slots = slots

        with torch.cuda.device(images.device):
            if self.step is None:
                # SyncBatchNorm's collectives are not captured, and the graphs compute no gradient for the images.
                if self.repeat_count < _MIN_REPEATS or images.requires_grad or _has_sync_norm(modules):
                    return network.loss(images, ground_truth)
                capture = functools.partial(_CapturedStep, network, images, ground_truth, slots, autocast_dtype)
                self.step = try_capture(capture, 'training')
                self.can_capture = self.step is not None
            # With a pending backward pass, a replay would overwrite the previous step's activations.
            if self.step is None or self.step.is_backward_pending():
                return network.loss(images, ground_truth)
            return self.step(images, ground_truth)


def _copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def _has_sync_norm(modules: list[nn.Module]) -> bool:
    return any('SyncBatchNorm' in type(module).__name__ for module in modules)


@contextmanager
def _preserve_buffers_and_rng(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore the buffers of ``network`` and the random number generators when the ``with`` block ends."""
    saved = [(buffer, buffer.clone()) for buffer in network.buffers()]
    try:
        with torch.random.fork_rng([device] if device.type == 'cuda' else []):
            yield
    finally:
        for buffer, saved_buffer in saved:
            buffer.copy_(saved_buffer)


def _compute_grad_norm(grads: Iterable[Tensor | None]) -> Tensor:
    return nn.utils.get_total_norm([grad.float() for grad in grads if grad is not None])


class _CapturedStep:
    """The forward and backward graphs for one input shape, with their static input and output tensors."""

    def __init__(
        self,
        network: Network,
        images: Tensor,
        ground_truth: GroundTruth,
        slots: int,
        autocast_dtype: torch.dtype | None,
    ) -> None:
        self.fused_network, aliases = build_fused_copy(network, TrainingUnit.try_build)
        self.weights = [weight for weight in network.parameters() if weight.requires_grad]
        leaves = [alias for alias in aliases if alias.requires_grad]
        for module in self.fused_network.modules():
            if isinstance(module, CornerFocalLoss):
                module.allow_compile = is_triton_available(images.device)
        # Autocast would launch one cast for each convolution weight and another for its gradient. Low-precision copies
        # of all these weights need one launch in each pass.
        conv_weight_ids = {id(layer.weight) for layer in self.fused_network.modules() if isinstance(layer, nn.Conv2d)}
        cast_indices = []
        if autocast_dtype is not None:
            cast_indices = [index for index, leaf in enumerate(leaves) if id(leaf) in conv_weight_ids]
        master_weights = [leaves[index].detach() for index in cast_indices]
        for index in cast_indices:
            leaves[index].data = leaves[index].data.to(autocast_dtype)
        self.images = torch.empty_like(images)
        self.ground_truth = GroundTruth(
            *(field.new_zeros(len(field), slots, *field.shape[2:]) for field in ground_truth)
        )
        self._copy_inputs(images, ground_truth)
        # A weak reference to the autograd context of the last replay, until its backward pass has run.
        self.pending_context: Any = lambda: None

        def compute_losses() -> Tensor:
            _copy_tensors([leaves[index].data for index in cast_indices], master_weights)
            with torch.autocast('cuda', autocast_dtype, enabled=autocast_dtype is not None, cache_enabled=False):
                losses = self.fused_network.loss(self.images, self.ground_truth)  # type: ignore[operator]
            self.loss_names = list(losses)
            return torch.stack(list(losses.values()))

        stream = get_side_stream(images.device, 'capture')
        with torch.autocast('cuda', enabled=False):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream), _preserve_buffers_and_rng(network, images.device):
                # This warm-up step compiles and tunes the kernels.
                losses = compute_losses()
                expected_norm = _compute_grad_norm(torch.autograd.grad(losses.sum(), leaves, allow_unused=True))
                expected_losses = losses.detach()
                del losses  # its autograd nodes must not outlive the warm-up
            torch.cuda.current_stream().wait_stream(stream)

            self.forward_graph = torch.cuda.CUDAGraph()
            self.backward_graph = torch.cuda.CUDAGraph()
            with capture_graph(self.forward_graph, images.device):
                losses = compute_losses()
            self.losses = losses.detach()
            self.grad_losses = torch.empty_like(losses)
            with capture_graph(self.backward_graph, images.device, self.forward_graph.pool()):
                self.grads = list(torch.autograd.grad(losses, leaves, self.grad_losses, allow_unused=True))
                low_precision_grads = {
                    index: self.grads[index] for index in cast_indices if self.grads[index] is not None
                }
                for index in low_precision_grads:
                    self.grads[index] = torch.empty_like(self.weights[index])
                _copy_tensors([self.grads[index] for index in low_precision_grads], list(low_precision_grads.values()))

        with _preserve_buffers_and_rng(network, images.device):  # so the replay draws the warm-up's random boxes
            self.forward_graph.replay()
            check_replay('losses', self.losses, expected_losses)
            self.grad_losses.fill_(1)
            self.backward_graph.replay()
            check_replay('gradients', _compute_grad_norm(self.grads), expected_norm)

    def _copy_inputs(self, images: Tensor, ground_truth: GroundTruth) -> None:
        self.images.copy_(images)
        for static_field, field in zip(self.ground_truth, ground_truth, strict=True):
            static_field.zero_()[:, : field.shape[1]] = field

    def is_backward_pending(self) -> bool:
        return self.pending_context() is not None

    def __call__(self, images: Tensor, ground_truth: GroundTruth) -> dict[str, Tensor]:
        # Autograd uses the graph's buffers as ``.grad`` without a copy. Gradients that are being accumulated
        # must be cloned before the replay overwrites them.
        for weight, grad in zip(self.weights, self.grads, strict=True):
            if weight.grad is not None and grad is not None and weight.grad.data_ptr() == grad.data_ptr():
                weight.grad = weight.grad.clone()
        self._copy_inputs(images, ground_truth)
        return dict(zip(self.loss_names, _ReplayGraphs.apply(self, *self.weights).unbind(), strict=True))


class _ReplayGraphs(torch.autograd.Function):
    """The autograd node that replays both graphs. It takes the weights as inputs, so that they receive gradients."""

    @staticmethod
    def forward(ctx: Any, step: _CapturedStep, *weights: Tensor) -> Tensor:
        ctx.step = step
        step.pending_context = weakref.ref(ctx)
        step.forward_graph.replay()
        return step.losses.clone()

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        step = ctx.step
        ctx.step = None
        if step is None:
            raise RuntimeError('The fast path allows one backward pass per loss. For more, set model.fast=False.')
        step.pending_context = lambda: None
        step.grad_losses.copy_(grad_losses)
        step.backward_graph.replay()
        return None, *(None if grad is None else grad.detach() for grad in step.grads)
