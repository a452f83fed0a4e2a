"""Muon (Jordan et al., 2024): momentum SGD that orthogonalizes the update of each matrix."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import Optimizer, ParamsT

from ... import compat
from ...registry import OPTIMIZERS

# The authors' Newton-Schulz polynomial. Five iterations map all but tiny singular values into [0.7, 1.2].
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATION_COUNT = 5
# The typical RMS of an AdamW update. With Muon's update scaled to it, one learning rate suits both (Liu et al., 2025).
_UPDATE_RMS = 0.2
# Layers with fewer inputs or outputs are output layers, whose channels must retain their different scales.
_MIN_MATRIX_SIDE = 16


def _compute_iteration_factor(gram: Tensor) -> Tensor:
    """Return the matrix by which one Newton-Schulz iteration multiplies ``X``, for ``gram = X X^T``."""
    linear, cubic, quintic = _COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    return factor


def orthogonalize_matrices(matrices: Tensor, use_bf16: bool) -> Tensor:
    """Return matrices with the singular vectors of ``matrices``, ``Tensor[B, M, N]``, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT, use_bf16).mT
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    if use_bf16:
        matrices = matrices.bfloat16()
        for _ in range(_ITERATION_COUNT):
            matrices = _compute_iteration_factor(matrices @ matrices.mT) @ matrices
        return matrices
    # The same iterations on the M x M Gram matrix. This halves the cost, but is numerically unstable in 16 bits.
    gram = matrices @ matrices.mT
    product = factor = _compute_iteration_factor(gram)
    for _ in range(_ITERATION_COUNT - 1):
        gram = factor @ gram @ factor
        factor = _compute_iteration_factor(gram)
        product = factor @ product
    return product @ matrices


def _move_steps_to_device(optimizer: Optimizer) -> None:
    """Put each step counter beside its parameter, wherever the checkpoint was loaded to."""
    for param, state in optimizer.state.items():
        if 'step' in state:
            state['step'] = state['step'].to(param.device, torch.float32)


def _is_matrix(param: Tensor) -> bool:
    return param.dim() > 1 and min(len(param), param[0].numel()) >= _MIN_MATRIX_SIDE


@OPTIMIZERS.register_module()
class Muon(Optimizer):
    """Muon for filters and matrices with at least 16 inputs and outputs, and AdamW for all other parameters.

    Like PyTorch's fused optimizers, it divides the gradients by the attribute ``grad_scale`` and skips the step if
    ``found_inf`` is set, so a step reads no value back from the device.

    Args:
        params: Parameters or parameter groups. A group with ``muon=False`` uses only AdamW, which suits pretrained
            layers.
        lr: The learning rate of both Muon and AdamW.
        momentum: Muon's Nesterov momentum.
        weight_decay: The decoupled weight decay of filters and matrices. Biases and norm layers have none.
        betas: AdamW's decay rates for the first and second moment.
        eps: The term that AdamW adds to its denominator.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 4e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.05,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
    ) -> None:
        if lr < 0 or weight_decay < 0:
            raise ValueError(f'Muon needs lr >= 0 and weight_decay >= 0, got {lr=} and {weight_decay=}.')
        if not all(0 <= value < 1 for value in (momentum, *betas)):
            raise ValueError(f'Muon needs momentum and betas in [0, 1), got {momentum=} and {betas=}.')
        defaults = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, betas=betas, eps=eps, muon=True)
        super().__init__(params, defaults | dict(fused=True))
        self.register_load_state_dict_post_hook(_move_steps_to_device)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group, params in self._merge_groups():
            matrices_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            adamw_params: list[Tensor] = []
            for param in params:
                if group['muon'] and _is_matrix(param):
                    matrices_by_shape[param.shape].append(param)
                else:
                    adamw_params.append(param)
            if not params:
                continue
            found_inf = getattr(self, 'found_inf', None)
            if found_inf is None:
                found_inf = params[0].new_zeros((), dtype=torch.float32)
            grad_scale = getattr(self, 'grad_scale', None)
            if decayed_params := [param for param in params if param.dim() > 1]:
                torch._foreach_mul_(decayed_params, 1 - group['lr'] * group['weight_decay'] * (1 - found_inf))
            for matrices in matrices_by_shape.values():
                self._apply_muon(matrices, group, grad_scale, found_inf)
            if adamw_params:
                self._apply_adamw(adamw_params, group, grad_scale, found_inf)
        return loss

    def _merge_groups(self) -> list[tuple[dict[str, Any], list[Tensor]]]:
        """Return one group for each distinct set of hyperparameters, with all of its parameters that have a gradient.

        mmengine's ``paramwise_cfg`` creates a group for every parameter, which would prevent batched updates.
        """
        merged_groups: dict[tuple[Any, ...], tuple[dict[str, Any], list[Tensor]]] = {}
        for group in self.param_groups:
            key = (*(group[name] for name in ('lr', 'momentum', 'weight_decay', 'eps', 'muon')), *group['betas'])
            _, params = merged_groups.setdefault(key, (group, []))
            params += [param for param in group['params'] if param.grad is not None]
        return list(merged_groups.values())

    def _get_moments(self, params: list[Any], name: str) -> list[Tensor]:
        """Return the state tensor ``name`` of each parameter. A missing one is initialized to zero."""
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = torch.zeros_like(param)
        return [self.state[param][name] for param in params]

    def _apply_muon(
        self, params: list[Any], group: dict[str, Any], grad_scale: Tensor | None, found_inf: Tensor
    ) -> None:
        """Update ``params``, which have the same shape, with batched matrix products."""
        # Channels go last, as in a filter's memory. The order of the columns does not affect the orthogonalization.
        moments = [moment.movedim(1, -1) for moment in self._get_moments(params, 'momentum_buffer')]
        stacked_moments = torch.stack(moments)
        grads = torch.stack([param.grad.movedim(1, -1) for param in params])
        if grad_scale is not None:
            grads /= grad_scale
        grads = torch.where(found_inf > 0, stacked_moments, grads)  # which leaves the moments unchanged
        torch._foreach_copy_(moments, stacked_moments.lerp_(grads, 1 - group['momentum']).unbind())
        nesterov_grads = grads.lerp_(stacked_moments, group['momentum']).mul_(1 - found_inf)
        updates = orthogonalize_matrices(nesterov_grads.flatten(2), compat.has_bf16(grads.device))
        step_size = group['lr'] * _UPDATE_RMS * max(updates.shape[1:]) ** 0.5
        torch._foreach_sub_(params, updates.reshape(grads.shape).movedim(-1, 2).unbind(), alpha=step_size)

    def _apply_adamw(
        self, params: list[Any], group: dict[str, Any], grad_scale: Tensor | None, found_inf: Tensor
    ) -> None:
        for param in params:
            if 'step' not in self.state[param]:
                self.state[param]['step'] = param.new_zeros((), dtype=torch.float32)
        steps = [self.state[param]['step'] for param in params]
        moments = self._get_moments(params, 'exp_avg'), self._get_moments(params, 'exp_avg_sq')
        beta1, beta2 = group['betas']
        options = dict(lr=group['lr'], beta1=beta1, beta2=beta2, eps=group['eps'], weight_decay=0)
        options |= dict(fused=True, grad_scale=grad_scale, found_inf=found_inf, amsgrad=False, maximize=False)
        adamw(params, [param.grad for param in params], *moments, [], steps, **options)
