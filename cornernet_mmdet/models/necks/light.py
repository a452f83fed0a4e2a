"""A top-down neck that keeps the channel counts of the backbone's feature maps."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmdet.utils import ConfigType
from torch import Tensor, nn

from ...registry import MODELS
from ..layers.conv_blocks import build_conv3x3, reset_conv_weights
from ..utils.feature_shapes import MapShape


@MODELS.register_module()
class LightNeck(nn.Module):
    """``TopDownNeck`` without lateral convolutions, and with a residual connection at the coarsest level.

    It converges faster in a short run. It returns the finest and the coarsest feature map.

    Args:
        in_channels: The channel count of each backbone feature map, finest first.
        norm_cfg: The config of the norm layers.
    """

    def __init__(self, in_channels: Sequence[int], norm_cfg: ConfigType = dict(type='BN')) -> None:
        super().__init__()
        self.top = build_conv3x3(in_channels[-1], in_channels[-1], norm_cfg)
        self.narrow = nn.ModuleList()
        self.smooth = nn.ModuleList()
        for channels, coarser_channels in pairwise(in_channels):
            self.narrow.append(ConvModule(coarser_channels, channels, 1, norm_cfg=norm_cfg, act_cfg=None))
            self.smooth.append(build_conv3x3(channels, channels, norm_cfg))
        reset_conv_weights(self)

    def output_shapes(self, inputs: list[MapShape]) -> list[MapShape]:
        return [inputs[0], inputs[-1]]

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        merged = coarsest = features[-1] + self.top(features[-1])
        for level in reversed(range(len(self.smooth))):
            upsampled = F.interpolate(self.narrow[level](merged), features[level].shape[2:], mode='bilinear')
            merged = self.smooth[level]((upsampled + features[level]).relu_())
        return merged, coarsest
