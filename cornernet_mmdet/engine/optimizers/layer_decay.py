"""The learning rates of a pretrained transformer that trains, which fall from its last layer to its first."""

from typing import Any

from torch import nn

from ...models import DinoV2

# The weight decay of the transformer, relative to that of the other layers.
_DECAY_MULT = 0.1


def build_layer_decay_keys(model: nn.Module, lr_mult: float = 0.0075, rate: float = 0.8) -> dict[str, dict[str, Any]]:
    """Return the ``custom_keys`` of mmengine's ``paramwise_cfg`` for each ``DinoV2`` in ``model`` that is not frozen.

    Args:
        model: The model, without a DDP wrapper.
        lr_mult: The learning rate of the last layer, relative to the optimizer's.
        rate: The learning rate of each other layer, relative to the next one's.
    """
    custom_keys = {}
    for name, module in model.named_modules():
        if isinstance(module, DinoV2) and not module.frozen:
            layer_count = max(module.out_layers)
            for index in range(layer_count):
                layer_lr_mult = lr_mult * rate ** (layer_count - 1 - index)
                options = dict(lr_mult=layer_lr_mult, decay_mult=_DECAY_MULT, muon=False)
                custom_keys[f'{name}.encoder.layer.{index}.'] = options
    return custom_keys
