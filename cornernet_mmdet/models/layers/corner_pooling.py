"""Corner pooling blocks, which turn a feature map into the features for one type of keypoint."""

from collections.abc import Sequence

from mmcv.cnn import ConvModule
from mmdet.utils import ConfigType
from torch import Tensor, nn

from ...ops import CornerPool
from ...registry import MODELS
from .conv_blocks import ResidualConv, build_conv3x3, reset_conv_weights

MODELS.register_module(module=CornerPool)
_DEFAULT_POOL_CFG = dict(type='cornernet_mmdet.CornerPool')


def _build_pools(op: ConfigType | None, modes: Sequence[str]) -> nn.Module:
    if op is None:
        return nn.Sequential()
    return nn.Sequential(*(MODELS.build(dict(op, mode=mode)) for mode in modes))


@MODELS.register_module()
class CornerPooling(nn.Module):
    """The paper's residual block: one path pooled along columns, one along rows, and a shortcut.

    Args:
        in_channels: The number of input and output channels.
        vertical: The directions in which the vertical path is pooled, in order.
        horizontal: The directions in which the horizontal path is pooled, in order.
        norm_cfg: The config of the norm layers.
        channels: The number of channels of each path; half of ``in_channels`` by default.
        op: The config of the pooling module, which receives each direction as ``mode``. ``None`` disables pooling.
    """

    def __init__(
        self,
        in_channels: int,
        vertical: Sequence[str],
        horizontal: Sequence[str],
        norm_cfg: ConfigType,
        channels: int | None = None,
        op: ConfigType | None = _DEFAULT_POOL_CFG,
    ) -> None:
        super().__init__()
        self.channels = channels or in_channels // 2
        self.vertical_conv = build_conv3x3(in_channels, self.channels, norm_cfg)
        self.horizontal_conv = build_conv3x3(in_channels, self.channels, norm_cfg)
        self.vertical_pool = _build_pools(op, vertical)
        self.horizontal_pool = _build_pools(op, horizontal)
        self.merge = ResidualConv(self.channels, in_channels, 3, norm_cfg)
        self.shortcut = ConvModule(in_channels, in_channels, 1, norm_cfg=norm_cfg, act_cfg=None)
        self.out = build_conv3x3(in_channels, in_channels, norm_cfg)

    def compute_paths(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the feature maps to pool along columns and along rows."""
        return self.vertical_conv(features), self.horizontal_conv(features)

    def forward(self, features: Tensor) -> Tensor:
        vertical, horizontal = self.compute_paths(features)
        pooled = self.vertical_pool(vertical) + self.horizontal_pool(horizontal)
        return self.out(self.merge(pooled, self.shortcut(features)))


@MODELS.register_module()
class CascadeCornerPooling(CornerPooling):
    """Corner pooling whose paths first pool along the other axis, to cover object interiors (Duan et al., 2019)."""

    def __init__(self, in_channels: int, norm_cfg: ConfigType, **kwargs: ConfigType) -> None:
        super().__init__(in_channels, norm_cfg=norm_cfg, **kwargs)
        self.looks = nn.ModuleList(build_conv3x3(in_channels, self.channels, norm_cfg) for _ in range(2))
        self.mixes = nn.ModuleList(nn.Conv2d(self.channels, self.channels, 3, padding=1, bias=False) for _ in range(2))

    def compute_paths(self, features: Tensor) -> tuple[Tensor, Tensor]:
        vertical, horizontal = super().compute_paths(features)
        return (
            self.mixes[0](vertical + self.horizontal_pool(self.looks[0](features))),
            self.mixes[1](horizontal + self.vertical_pool(self.looks[1](features))),
        )


@MODELS.register_module()
class LightCornerPooling(nn.Module):
    """:class:`CornerPooling` at a quarter of the cost: 1x1 paths, an identity shortcut, no output convolution."""

    def __init__(
        self,
        in_channels: int,
        vertical: Sequence[str],
        horizontal: Sequence[str],
        norm_cfg: ConfigType,
        channels: int | None = None,
        op: ConfigType | None = _DEFAULT_POOL_CFG,
    ) -> None:
        super().__init__()
        channels = channels or in_channels // 2
        self.paths = ConvModule(in_channels, 2 * channels, 1, norm_cfg=norm_cfg)
        self.vertical_pool = _build_pools(op, vertical)
        self.horizontal_pool = _build_pools(op, horizontal)
        self.merge = ResidualConv(channels, in_channels, 3, norm_cfg)
        reset_conv_weights(self)

    def forward(self, features: Tensor) -> Tensor:
        vertical, horizontal = self.paths(features).chunk(2, 1)
        return self.merge(self.vertical_pool(vertical) + self.horizontal_pool(horizontal), features)
