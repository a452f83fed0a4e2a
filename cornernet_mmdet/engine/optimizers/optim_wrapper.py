"""The optimizer step: mixed precision, fused gradient clipping, and skipping of non-finite gradients."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from mmengine.model import is_model_wrapper
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import compat
from ...registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS
from ...utils.errors import InputError
from .layer_decay import build_layer_decay_keys


@OPTIM_WRAPPERS.register_module()
class GuardedOptimWrapper(OptimWrapper):
    """Skips a step whose loss or gradient is not finite. With a fused optimizer, this needs no GPU synchronization.

    Args:
        optimizer: The optimizer to wrap.
        dtype: The autocast dtype: ``'bfloat16'``, or on a GPU ``'float16'``, which enables loss scaling. ``None``
            disables autocast.
        kwargs: The remaining arguments of mmengine's ``OptimWrapper``.
    """

    def __init__(self, optimizer: Optimizer, dtype: str | None = None, **kwargs: Any) -> None:
        super().__init__(optimizer, **kwargs)
        self.dtype = getattr(torch, dtype) if dtype else None
        self.loss_scaler = torch.amp.GradScaler('cuda', enabled=self.dtype == torch.float16)
        #: The gradient norm of the last step before clipping, on the device.
        self.grad_norm: Tensor | None = None
        optimizer.register_load_state_dict_pre_hook(_preserve_implementation)
        optimizer.register_load_state_dict_post_hook(_match_memory_formats)

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        device_type = next(model.parameters()).device.type
        autocast = torch.autocast(device_type, self.dtype) if self.dtype else nullcontext()
        with super().optim_context(model), autocast:
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        # The factor is NaN if the loss is not finite, so that the reduced gradient makes every rank skip the step.
        super().backward(self.loss_scaler.scale(loss * (1 + 0 * loss.detach())), **kwargs)

    def step(self, **kwargs: Any) -> None:
        optimizer = self.optimizer
        clip_cfg = self.clip_grad_kwargs or {}
        params = [param for param in self._list_params() if param.grad is not None]
        self.loss_scaler.unscale_(optimizer)
        self.grad_norm = nn.utils.get_total_norm([param.grad for param in params], clip_cfg.get('norm_type', 2))
        if optimizer.defaults.get('fused') and 'clip_value' not in clip_cfg and not self.loss_scaler.is_enabled():
            # Fused kernels divide the gradients by grad_scale, and skip the step if found_inf is set.
            optimizer.grad_scale = (self.grad_norm / clip_cfg['max_norm']).clamp(min=1) if clip_cfg else None
            optimizer.found_inf = (~self.grad_norm.isfinite()).float()
            optimizer.step(**kwargs)
            del optimizer.grad_scale, optimizer.found_inf
        elif self.loss_scaler.is_enabled() or self.grad_norm.isfinite():
            if clip_cfg:
                self.clip_func(params, **clip_cfg)
            self.loss_scaler.step(optimizer, **kwargs)
            self.loss_scaler.update()

    def state_dict(self) -> dict[str, Any]:
        # During gradient accumulation, the gradients so far are part of the state.
        gradients = [] if self.should_update() else [param.grad for param in self._list_params()]
        if not all(grad is None or grad.isfinite().all() for grad in gradients):
            gradients = []
        return super().state_dict() | dict(loss_scaler=self.loss_scaler.state_dict(), gradients=gradients)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if scaler_state := state_dict.pop('loss_scaler', None):
            self.loss_scaler.load_state_dict(scaler_state)
        for param, grad in zip(self._list_params(), state_dict.pop('gradients', ()), strict=False):
            param.grad = None if grad is None else torch.empty_like(param).copy_(grad)
        super().load_state_dict(state_dict)

    def _list_params(self) -> list[Any]:
        return [param for group in self.optimizer.param_groups for param in group['params']]


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class FastOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """Builds a :class:`GuardedOptimWrapper`. With ``model.fast``, it uses fused Adam, and 16 bits where faster.

    ``optim_wrapper.layer_decay`` may hold arguments for :func:`build_layer_decay_keys`.
    """

    def __call__(self, model: nn.Module) -> OptimWrapper:
        detector: Any = model.module if is_model_wrapper(model) else model
        is_fast = getattr(detector, 'fast', True)
        wrapper_cfg = self.optim_wrapper_cfg
        if layer_keys := build_layer_decay_keys(detector, **wrapper_cfg.pop('layer_decay', {})):
            custom_keys = layer_keys | dict(self.paramwise_cfg.get('custom_keys', {}))
            self.paramwise_cfg: dict[str, Any] = dict(self.paramwise_cfg, custom_keys=custom_keys)
        optimizer_cfg = self.optimizer_cfg
        device = next(model.parameters()).device
        is_on_gpu = device.type == 'cuda'
        if is_fast and optimizer_cfg['type'] in ('Adam', 'AdamW') and 'foreach' not in optimizer_cfg:
            optimizer_cfg.setdefault('fused', True)
        is_amp_requested = wrapper_cfg.get('type') == 'AmpOptimWrapper'  # --amp sets this type
        if is_amp_requested and not is_on_gpu:
            raise InputError(f'Mixed precision needs a CUDA GPU, but the model is on {device.type}. Remove --amp.')
        if is_amp_requested or wrapper_cfg.get('type', 'OptimWrapper') == 'OptimWrapper':
            wrapper_cfg.pop('loss_scale', None)
            wrapper_cfg['type'] = 'cornernet_mmdet.GuardedOptimWrapper'
            if (is_fast or is_amp_requested) and (is_on_gpu or compat.has_bf16(device)):
                wrapper_cfg.setdefault('dtype', 'bfloat16' if compat.has_bf16(device) else 'float16')
        return super().__call__(model)


def _preserve_implementation(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Override the stored ``fused`` and ``foreach``, because a run may resume with another ``model.fast``."""
    implementation = {key: optimizer.defaults[key] for key in ('fused', 'foreach') if key in optimizer.defaults}
    return state_dict | dict(param_groups=[group | implementation for group in state_dict['param_groups']])


def _match_memory_formats(optimizer: Optimizer) -> None:
    """Convert each loaded moment to the memory format of its parameter, which fused kernels assume."""
    for param, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == param.shape and value.stride() != param.stride():
                state[name] = torch.empty_like(param).copy_(value)
