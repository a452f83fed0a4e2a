"""MMDetection's HourglassNet with the same state-dict keys, plus ``with_cp``, ``init_cfg`` and a full ``norm_cfg``."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from mmcv.cnn import build_norm_layer
from mmdet.models import backbones
from mmdet.utils import ConfigType, OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from ...registry import MODELS
from ..utils.feature_shapes import MapShape


@MODELS.register_module()
class HourglassNet(backbones.HourglassNet):
    """Stacked hourglasses. Returns one ``Tensor[B, feat_channel, H / 4, W / 4]`` for each stack.

    Args:
        norm_cfg: The config of every norm layer. MMDetection's class does not pass it to the hourglass modules.
        with_cp: Whether to recompute the activations in the backward pass, to save memory.
        init_cfg: MMEngine's initialization config.
        **kwargs: The other arguments of MMDetection's ``HourglassNet``.
    """

    def __init__(
        self,
        norm_cfg: ConfigType = dict(type='BN'),
        with_cp: bool = False,
        init_cfg: OptMultiConfig = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(norm_cfg=norm_cfg, **kwargs)
        self.init_cfg = init_cfg
        self.with_cp = with_cp
        if self.num_stacks == 1:
            self.inters = nn.Sequential()  # the parent class builds one block here that is never used
        for parent in list(self.hourglass_modules.modules()):
            for name, layer in parent.named_children():
                if isinstance(layer, _BatchNorm):
                    setattr(parent, name, build_norm_layer(norm_cfg, layer.num_features)[1])

    def init_weights(self) -> None:
        if self.init_cfg is None:
            super().init_weights()
        else:
            BaseModule.init_weights(self)  # the parent class would overwrite the weights from init_cfg

    def output_shapes(self, inputs: list[MapShape]) -> list[MapShape]:
        return [MapShape(layer.out_channels, 4) for layer in self.out_convs]

    def forward(self, images: Tensor) -> list[Tensor]:
        trunk = self._run_with_checkpointing(self.stem, images)
        outputs: list[Tensor] = []
        for index, hourglass in enumerate(self.hourglass_modules):
            if index:
                merged = self.conv1x1s[index - 1](trunk) + self.remap_convs[index - 1](outputs[-1])
                trunk = self._run_with_checkpointing(self.inters[index - 1], merged.relu_())
            outputs.append(self.out_convs[index](self._run_with_checkpointing(hourglass, trunk)))
        return outputs

    def _run_with_checkpointing(self, module: nn.Module, features: Tensor) -> Tensor:
        if not (self.with_cp and self.training and torch.is_grad_enabled()):
            return module(features)
        return checkpoint(
            module,
            features,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), _freeze_running_stats(module)),
        )


@contextmanager
def _freeze_running_stats(module: nn.Module) -> Iterator[None]:
    """Freeze the running statistics of ``module``, so that a recomputation does not count the batch twice."""
    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    saved_state = [(norm, norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
        norm.num_batches_tracked = None
    try:
        yield
    finally:
        for norm, momentum, batch_count in saved_state:
            norm.momentum = momentum
            norm.num_batches_tracked = batch_count
