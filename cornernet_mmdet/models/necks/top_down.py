"""A top-down neck that merges the feature maps of a classification backbone into a high-resolution one."""

from collections.abc import Sequence

from mmcv.cnn import ConvModule
from mmdet.utils import ConfigType, OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn

from ...registry import MODELS
from ..layers.conv_blocks import ResidualConv, build_conv3x3, reset_conv_weights, upsample_nearest
from ..utils.feature_shapes import MapShape


@MODELS.register_module()
class TopDownNeck(BaseModule):
    """Upsamples from the coarsest feature map to the finest, and adds a lateral connection at each level.

    Args:
        in_channels: The channel count of each backbone feature map, finest first.
        channels: The neck's channel count at each level, finest first.
        norm_cfg: The config of the norm layers.
        init_cfg: MMEngine's initialization config.
        out_indices: The indices of the levels to return; by default only the finest.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: Sequence[int],
        norm_cfg: ConfigType = dict(type='BN'),
        init_cfg: OptMultiConfig = None,
        out_indices: Sequence[int] = (0,),
    ) -> None:
        super().__init__(init_cfg)
        if len(in_channels) != len(channels):
            raise ValueError(
                f'TopDownNeck: channels needs one entry for each of in_channels={in_channels}, got {channels}.'
            )
        if not out_indices or not set(out_indices) <= set(range(-len(channels), len(channels))):
            raise ValueError(f'TopDownNeck: out_indices must select from {len(channels)} levels, got {out_indices}.')
        self.channels = tuple(channels)
        self.out_indices = tuple(out_indices)
        self.top = build_conv3x3(in_channels[-1], channels[-1], norm_cfg)
        self.narrow = nn.ModuleList()
        self.lateral = nn.ModuleList()
        self.smooth = nn.ModuleList()
        levels = zip(in_channels[:-1], channels[:-1], channels[1:], strict=True)
        for lateral_channels, level_channels, coarser_channels in levels:
            self.narrow.append(ConvModule(coarser_channels, level_channels, 1, norm_cfg=norm_cfg, act_cfg=None))
            self.lateral.append(ResidualConv(lateral_channels, level_channels, 1, norm_cfg))
            self.smooth.append(build_conv3x3(level_channels, level_channels, norm_cfg))
        reset_conv_weights(self)

    def init_weights(self) -> None:
        if self.init_cfg:  # without it, MMEngine would only undo reset_conv_weights
            super().init_weights()

    def output_shapes(self, inputs: list[MapShape]) -> list[MapShape]:
        return [MapShape(self.channels[index], inputs[index].stride) for index in self.out_indices]

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        merged = [self.top(features[-1])]
        for level in reversed(range(len(self.smooth))):
            upsampled = upsample_nearest(self.narrow[level](merged[0]), features[level].shape[2:])
            merged.insert(0, self.smooth[level](self.lateral[level](features[level], upsampled)))
        return tuple(merged[index] for index in self.out_indices)
