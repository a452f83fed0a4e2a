"""Infer the channels and strides of a backbone's or neck's feature maps."""

from typing import NamedTuple

import torch
from torch import nn

_DUMMY_IMAGE_SIZE = 128


class MapShape(NamedTuple):
    """The channel count of a feature map, and its stride in input pixels."""

    channels: int
    stride: int


def infer_output_shapes(
    module: nn.Module, inputs: list[MapShape] | None = None, image_size: int = _DUMMY_IMAGE_SIZE
) -> list[MapShape]:
    """Return the shapes of a backbone's feature maps, or those of a neck for the shapes ``inputs``.

    A module can report them through a method ``output_shapes(inputs)``. A module without that method, such as any of
    MMDetection's, is run once on zeros, for an image with the side ``image_size``.
    """
    input_shapes = [MapShape(3, 1)] if inputs is None else inputs
    if get_output_shapes := getattr(module, 'output_shapes', None):
        return get_output_shapes(input_shapes)
    device = next(module.parameters(), torch.empty(0)).device
    dummy_inputs = []
    for shape in input_shapes:
        side = max(image_size // shape.stride, 1)
        dummy_inputs.append(torch.zeros(1, shape.channels, side, side, device=device))
    training_modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()  # so that the forward pass changes no running statistics and draws no random numbers
    with torch.no_grad():
        outputs = module(dummy_inputs[0] if inputs is None else dummy_inputs)
    for submodule, is_training in training_modes.items():
        submodule.training = is_training
    return [MapShape(output.shape[1], round(image_size / output.shape[2])) for output in outputs]
