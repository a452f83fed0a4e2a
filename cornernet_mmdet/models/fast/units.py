"""Fused units, which each replace a convolution, norm, residual and ReLU; see ``fusion.UnitFactory``."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ...ops import winograd
from ...ops.backend import is_triton_available
from ...ops.streams import run_on_side_stream
from .folding import is_frozen_batch_norm

# Up to this many input values, a convolution's kernels leave much of a large GPU idle.
_MAX_SIDE_STREAM_NUMEL = 2**22


class _ConvWithParallelWeightGradient(torch.autograd.Function):
    """A convolution that computes its weight gradient on a side stream, since the backward pass never reads it."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, conv: nn.Conv2d) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.conv_args = (conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups)
        return torch.convolution(features, weight, None, *ctx.conv_args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight = ctx.saved_tensors
        # The remaining argument is a mask that selects among the gradients of the input, the weight and the bias.
        compute_gradients = functools.partial(
            torch.ops.aten.convolution_backward, grad, features, weight, None, *ctx.conv_args
        )
        with run_on_side_stream('weight_gradient', grad, features) as wait_for_side_stream:
            grad_weight = compute_gradients((False, True, False))[1]
        torch.autograd.Variable._execution_engine.queue_callback(wait_for_side_stream)
        return compute_gradients((True, False, False))[0], grad_weight, None


class TrainingUnit(nn.Module):
    """A convolution followed by the fused batch-norm kernels."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, relu: bool) -> None:
        super().__init__()
        self.conv = conv
        self.norm = norm
        self.relu = relu

    @classmethod
    def try_build(cls, conv: nn.Conv2d, norm: nn.Module | None, relu: bool) -> 'TrainingUnit | None':
        """Build the unit, or return ``None`` if the Triton kernels do not support ``norm`` or the device."""
        if type(norm) is not nn.BatchNorm2d or not is_triton_available(conv.weight.device):
            return None
        is_supported = norm.training and norm.affine and norm.track_running_stats and norm.momentum is not None
        return cls(conv, norm, relu) if is_supported else None

    def forward(self, features: Tensor, residual: Tensor | None = None) -> Tensor:
        from ...ops.batch_norm_triton import batch_norm_act

        conv = self.conv
        can_use_side_stream = features.requires_grad and features.dtype == conv.weight.dtype and conv.bias is None
        if can_use_side_stream and features.numel() <= _MAX_SIDE_STREAM_NUMEL:
            convolved = _ConvWithParallelWeightGradient.apply(features, conv.weight, conv)
        else:
            convolved = conv(features)
        return batch_norm_act(convolved, self.norm, self.relu, residual)


class FoldedUnit(nn.Module):
    """A convolution with its batch norm folded into new weights of ``dtype``, for inference."""

    def __init__(self, conv: nn.Conv2d, norm: _BatchNorm | None, relu: bool, dtype: torch.dtype) -> None:
        super().__init__()
        weight = conv.weight
        bias = conv.bias
        if norm is not None:
            norm_args = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = fuse_conv_bn_weights(weight, bias, *norm_args)  # type: ignore[arg-type]
        # Tensor cores need a multiple of eight channels, and an image has three.
        self.padding_channels = -conv.in_channels % 8 if weight.is_cuda and conv.groups == 1 else 0
        weight = F.pad(weight, (0, 0, 0, 0, 0, self.padding_channels))
        self.weight = weight.detach().to(dtype, memory_format=torch.channels_last)
        is_pointwise = conv.kernel_size == (1, 1) and conv.padding == (0, 0) and conv.groups == 1
        self.matrix = self.weight.flatten(1) if is_pointwise else None
        if self.matrix is not None and weight.is_cpu:  # on a small map, BLAS is much faster in column-major order
            self.matrix = self.matrix.T.contiguous().T
        self.bias = None if bias is None else bias.detach().to(dtype)
        self.conv_args: tuple[Any, ...] = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.relu = relu

    @classmethod
    def try_build(cls, conv: nn.Conv2d, norm: nn.Module | None, relu: bool, dtype: torch.dtype) -> 'FoldedUnit | None':
        """Build the unit, or return ``None`` if ``norm`` cannot be folded."""
        if norm is None or is_frozen_batch_norm(norm):
            return cls(conv, norm, relu, dtype)  # type: ignore[arg-type]
        return None

    def forward(self, features: Tensor, residual: Tensor | None = None) -> Tensor:
        features = features.to(self.weight.dtype)
        if self.padding_channels:
            features = F.pad(features.permute(0, 2, 3, 1), (0, self.padding_channels)).permute(0, 3, 1, 2)
        if self.relu and features.is_cuda and torch.backends.cudnn.is_acceptable(features):
            if residual is None:
                return torch.cudnn_convolution_relu(features, self.weight, self.bias, *self.conv_args)
            residual = residual.to(features.dtype, memory_format=torch.channels_last)
            return torch.cudnn_convolution_add_relu(features, self.weight, residual, 1.0, self.bias, *self.conv_args)
        if self.matrix is not None:  # cuBLAS fuses the bias, unlike cuDNN, and oneDNN repacks weights in every call
            stride_y, stride_x = self.conv_args[0]
            if (stride_y, stride_x) != (1, 1):
                features = features[:, :, ::stride_y, ::stride_x]
            output = F.linear(features.permute(0, 2, 3, 1).contiguous(), self.matrix, self.bias).permute(0, 3, 1, 2)
        else:
            output = winograd.conv2d(features, self.weight, self.bias, *self.conv_args)
        if residual is not None:
            output += residual
        return output.relu_() if self.relu else output


class Float32PointwiseConv(nn.Module):
    """A 1x1 convolution that computes in float32 even under autocast."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight = conv.weight.detach().flatten(1)
        self.bias = None if conv.bias is None else conv.bias.detach()

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(features.permute(0, 2, 3, 1).float(), self.weight, self.bias).permute(0, 3, 1, 2)
