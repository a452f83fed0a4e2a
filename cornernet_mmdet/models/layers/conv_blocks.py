"""Convolution blocks that the backbones, necks and the head share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmdet.utils import ConfigType
from torch import Tensor, nn

from ... import compat
from ...ops import winograd


def build_conv3x3(in_channels: int, out_channels: int, norm_cfg: ConfigType | None) -> ConvModule:
    """Build a 3x3 convolution, followed by an optional norm layer and a ReLU."""
    return ConvModule(in_channels, out_channels, 3, padding=1, norm_cfg=norm_cfg)


def reset_conv_weights(module: nn.Module) -> None:
    """Reset each convolution that a norm layer follows to PyTorch's initialization, which is smaller than MMCV's.

    The norm layer cancels the scale of the weights, so smaller weights only raise the effective learning rate.
    """
    for layer in module.modules():
        if isinstance(layer, ConvModule) and layer.with_norm:
            layer.conv.reset_parameters()


def upsample_nearest(features: Tensor, size: Sequence[int]) -> Tensor:
    """Resize by nearest neighbor in the dtype of ``features``, which autocast would promote to float32."""
    with torch.autocast('cuda', enabled=False):
        return F.interpolate(features, size)


class WinogradConv2d(nn.Conv2d):
    """An ``nn.Conv2d`` that uses Winograd's algorithm where that is faster, and avoids oneDNN's strided 1x1 kernel."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and compat.is_strided_pointwise_conv(self):
            return compat.convolve_without_stride(self, input)
        return winograd.conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class ResidualConv(ConvModule):
    """A block that computes ``relu(norm(conv(features)) + residual)``."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, norm_cfg: ConfigType) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, padding=kernel_size // 2, norm_cfg=norm_cfg, act_cfg=None
        )

    def forward(self, features: Tensor, residual: Tensor) -> Tensor:
        return (super().forward(features) + residual).relu_()


class DenseBranch(nn.Module):
    """A 3x3 convolution, a ReLU and a 1x1 convolution, evaluated on the whole feature map."""

    def __init__(self, in_channels: int, channels: int, out_channels: int) -> None:
        super().__init__()
        self.hidden = build_conv3x3(in_channels, channels, None)
        self.out = nn.Conv2d(channels, out_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.out(self.hidden(features))


class SparseBranch(nn.Module):
    """A :class:`DenseBranch` that is evaluated only at selected cells, as two matrix products."""

    def __init__(self, in_channels: int, channels: int, out_channels: int) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.out = nn.Conv2d(channels, out_channels, 1)
        nn.init.kaiming_normal_(self.hidden.weight, mode='fan_out', nonlinearity='relu')
        assert self.hidden.bias is not None
        nn.init.zeros_(self.hidden.bias)

    def forward(self, patches: Tensor) -> Tensor:
        """Map ``Tensor[B, K, 9 F]`` from ``gather_patches`` to a float32 ``Tensor[B, K, out_channels]``."""
        hidden = F.linear(patches, self.hidden.weight.permute(0, 2, 3, 1).flatten(1), self.hidden.bias).relu()
        return F.linear(hidden, self.out.weight.flatten(1), self.out.bias).float()
