"""Fuse a feature pyramid into the high-resolution feature map that corner detection needs."""

from collections.abc import Sequence

import torch.nn.functional as F
from mmdet.utils import ConfigType
from torch import Tensor, nn

from ..necks import TopDownNeck


class PyramidFusion(nn.Module):
    """Merges the finest levels of a feature pyramid top-down, and adds levels of finer strides.

    Most pyramids begin at stride 8, where the corners of small or adjacent objects fall into the same cell. The module
    returns the added levels, which have half of ``channels``, followed by the merged levels.

    Args:
        in_channels: The channel count of each input level to merge, finest first.
        channels: The channel count of the merged levels.
        added_levels: The number of levels to add. Each rearranges the channels of the next coarser one into pixels.
        norm_cfg: The config of the norm layers.
    """

    def __init__(self, in_channels: Sequence[int], channels: int, added_levels: int, norm_cfg: ConfigType) -> None:
        super().__init__()
        if added_levels < 0 or in_channels[0] % 4**added_levels:
            raise ValueError(
                f'With added_levels={added_levels}, in_channels must be a multiple of {4**added_levels}, '
                f'got {in_channels[0]}.'
            )
        if channels < 4:
            raise ValueError(f'With num_levels > 1, feat_channels must be at least 4, got {channels}.')
        self.num_levels = len(in_channels)
        self.upscale_factors = [2**level for level in range(added_levels, 0, -1)]
        self.out_channels = [channels // 2] * added_levels + [channels] * self.num_levels
        merge_in_channels = [*(in_channels[0] // factor**2 for factor in self.upscale_factors), *in_channels]
        self.merge = TopDownNeck(
            merge_in_channels, self.out_channels, norm_cfg, out_indices=range(len(self.out_channels))
        )

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if len(features) < self.num_levels:
            raise ValueError(f'num_levels is {self.num_levels}, but the head was given {len(features)} feature maps.')
        added = [F.pixel_shuffle(features[0], factor) for factor in self.upscale_factors]
        return self.merge([*added, *features[: self.num_levels]])
