"""A convolutional backbone from the timm library."""

from collections.abc import Sequence
from typing import Self

from mmdet.utils import OptMultiConfig
from mmengine.model import BaseModule, initialize
from torch import Tensor, nn

from ...registry import MODELS


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Returns feature maps of one of timm's architectures. Building it never downloads anything.

    Args:
        architecture: A name from ``timm.list_models()``, without a source or a tag. ``init_cfg`` names the weights.
        out_indices: The indices of the feature maps to return, in timm's numbering: index ``i`` usually has stride
            ``2 ** (i + 1)``.
        removed_modules: The names of the submodules to replace by the identity, such as a wide last layer.
        frozen_modules: The names of the submodules that training does not change.
        freeze_depthwise: Whether to also freeze the depthwise filters, whose gradients are slow to compute on a CPU.
        init_cfg: MMEngine's initialization config. A checkpoint in it has the keys of timm's model.
    """

    #: This backbone is untested in CUDA graphs, so on a GPU the detector runs it as plain PyTorch.
    allows_graphs = False

    def __init__(
        self,
        architecture: str,
        out_indices: Sequence[int] = (2, 3, 4),
        removed_modules: Sequence[str] = (),
        frozen_modules: Sequence[str] = (),
        freeze_depthwise: bool = False,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        import timm  # takes seconds, which the other models need not spend

        super().__init__()
        # create_model would download a config for a name such as 'hf-hub:owner/name'.
        if architecture not in timm.list_models():
            raise ValueError(
                f'TimmBackbone: architecture must be a name from timm.list_models(), got {architecture!r}.'
            )
        self.network = timm.create_model(architecture, features_only=True, out_indices=tuple(out_indices))
        self.network.init_cfg = init_cfg
        module_names = dict(self.network.named_modules()).keys() - {''}
        if unknown_names := sorted({*removed_modules, *frozen_modules} - module_names):
            raise ValueError(f'TimmBackbone: {architecture} has no submodules named {unknown_names}.')
        self.frozen_modules = tuple(frozen_modules)
        for name in removed_modules:
            self.network.set_submodule(name, nn.Identity())
        for name in frozen_modules:
            self.network.get_submodule(name).requires_grad_(False)
        for module in self.modules():
            if freeze_depthwise and isinstance(module, nn.Conv2d) and module.groups == module.in_channels:
                module.requires_grad_(False)
        self.train()

    def init_weights(self) -> None:
        if self.network.init_cfg:
            initialize(self.network, self.network.init_cfg)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self.frozen_modules:
            self.network.get_submodule(name).eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.network(images))
