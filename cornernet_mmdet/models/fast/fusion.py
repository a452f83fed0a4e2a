"""Build a fused copy of a network, in which a *unit* computes a convolution, norm, residual and ReLU in one call."""

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any

from mmcv.cnn import ConvModule
from mmdet.models.backbones.hourglass import HourglassModule
from mmdet.models.backbones.resnet import BasicBlock
from torch import Tensor, nn

from ...ops.streams import run_on_side_stream
from ..layers.conv_blocks import ResidualConv, WinogradConv2d, upsample_nearest

#: Takes a convolution, its norm and whether a ReLU follows. Returns a module that is called as
#: ``unit(features, residual=None)``, or ``None`` if it cannot fuse these layers.
UnitFactory = Callable[[nn.Conv2d, nn.Module | None, bool], nn.Module | None]


def build_fused_copy(network: nn.Module, build_unit: UnitFactory) -> tuple[nn.Module, list[nn.Parameter]]:
    """Return a fused copy of ``network`` that shares its storage, and the copy's alias of each parameter.

    The aliases are separate autograd leaves, so hooks on the original parameters, such as DDP's, do not fire for them.
    """
    aliases = {id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in network.parameters()}
    deepcopy_memo = dict(chain(aliases.items(), ((id(buffer), buffer) for buffer in network.buffers())))
    return _fuse_modules(copy.deepcopy(network, deepcopy_memo), build_unit), list(aliases.values())


def _fuse_modules(module: Any, build_unit: UnitFactory) -> nn.Module:
    """Return the fused replacement of ``module``, or ``module`` itself with its children fused in place."""

    def try_build_unit(conv: Any, norm: Any, relu: Any) -> Any:
        is_supported = (
            type(conv) in (nn.Conv2d, WinogradConv2d) and conv.padding_mode == 'zeros' and type(conv.padding) is tuple
        )
        return build_unit(conv, norm, relu) if is_supported else None

    def try_build_timm_unit(conv: Any, norm: Any) -> Any:
        is_supported = _get_timm_class_name(norm) == 'BatchNormAct2d' and type(norm.drop) is nn.Identity
        if not is_supported or type(norm.act) not in (nn.ReLU, nn.Identity):
            return None
        plain_norm = copy.copy(norm)
        plain_norm.__class__ = nn.BatchNorm2d  # the base class, whose forward omits the activation
        return try_build_unit(conv, plain_norm, type(norm.act) is nn.ReLU)

    fused = None
    if type(module) is ResidualConv:
        fused = try_build_unit(module.conv, module.norm, True)
    elif type(module) is ConvModule and _is_conv_norm_relu(module):
        fused = try_build_unit(module.conv, module.norm, module.with_activation)
    elif type(module) is BasicBlock and not module.with_cp:
        units = [try_build_unit(module.conv1, module.norm1, True), try_build_unit(module.conv2, module.norm2, True)]
        if module.downsample is not None:
            is_conv_norm = len(module.downsample) == 2
            units.append(try_build_unit(module.downsample[0], module.downsample[1], False) if is_conv_norm else None)
        if None not in units:
            fused = _FusedBasicBlock(*units)
    elif _get_timm_class_name(module) == 'ConvNormAct' and module.aa is None:
        fused = try_build_timm_unit(module.conv, module.bn)
    elif _get_timm_class_name(module) == 'ConvBnAct' and not module.has_skip and type(module.aa) is nn.Identity:
        fused = try_build_timm_unit(module.conv, module.bn1)
    if fused is not None:
        return fused
    for name, child in module.named_children():
        setattr(module, name, _fuse_modules(child, build_unit))
    if type(module) is HourglassModule and module.upsample_cfg == dict(mode='nearest'):
        return _ParallelHourglass(module)
    return module


def _get_timm_class_name(module: nn.Module) -> str | None:
    """Return the name of the module's class if timm defines it. Importing timm to compare classes takes seconds."""
    return type(module).__name__ if type(module).__module__.startswith('timm.') else None


def _is_conv_norm_relu(module: ConvModule) -> bool:
    has_standard_order = tuple(module.order) == ('conv', 'norm', 'act')
    is_relu_or_linear = not module.with_activation or type(module.activate) is nn.ReLU
    has_plain_conv = not module.with_explicit_padding and not module.with_spectral_norm
    return has_standard_order and has_plain_conv and is_relu_or_linear


class _FusedBasicBlock(nn.Module):
    """ResNet's ``BasicBlock``, built from units."""

    def __init__(self, first: nn.Module, second: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.first = first
        self.second = second
        self.shortcut = shortcut or nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features), self.shortcut(features))


class _ParallelHourglass(nn.Module):
    """An hourglass level whose skip path runs in parallel with its coarse path in a CUDA graph.

    The coarse path's kernels are small, and alone they leave most of a GPU idle.
    """

    def __init__(self, level: HourglassModule) -> None:
        super().__init__()
        self.level = level

    def forward(self, features: Tensor) -> Tensor:
        level = self.level
        with run_on_side_stream(level.depth, features) as wait_for_side_stream:
            skip = level.up1(features)
        coarse = level.low3(level.low2(level.low1(features)))
        wait_for_side_stream()
        if skip.shape[2:] != (2 * coarse.shape[2], 2 * coarse.shape[3]):
            return skip + upsample_nearest(coarse, skip.shape[2:])
        # Broadcasting upsamples the coarse map by 2 without materializing it.
        blocks = skip.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        summed = blocks + coarse.permute(0, 2, 3, 1)[:, :, None, :, None]
        return summed.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
