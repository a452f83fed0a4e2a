"""Convert uint8 images on the host to the network's normalized, padded input on the device."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmengine.model import BaseDataPreprocessor
from torch import Tensor

from ..compat.mmdet_inference import patch_inference_apis
from ..ops.streams import get_side_stream
from ..registry import MODELS
from ..spec import Preprocessing, compute_resized_shape

# A state dict stores pad_value=None, which pads with the mean color, as this value.
_MEAN_COLOR_SENTINEL = -1.0

patch_inference_apis()


def read_pixel_statistics(weights: dict[str, Tensor], prefix: str = 'data_preprocessor.') -> dict[str, Any]:
    """Return the preprocessor arguments that a state dict stores. MMDetection's checkpoints store none."""
    arguments: dict[str, Any] = {}
    for name in ('mean', 'std'):
        if prefix + name in weights:
            values = weights[prefix + name].reshape(3).float().cpu().numpy()
            # str gives the shortest decimal for a float32: 123.675 rather than 123.67500305.
            arguments[name] = tuple(float(str(value)) for value in values)
    if (to_rgb := weights.get(f'{prefix}bgr_to_rgb')) is not None:
        arguments['bgr_to_rgb'] = bool(to_rgb)
    if (pad_value := weights.get(f'{prefix}pad_value')) is not None:
        arguments['pad_value'] = None if pad_value == _MEAN_COLOR_SENTINEL else float(pad_value)
    return arguments


def get_centered_offset(size: Sequence[int], canvas_size: Sequence[int]) -> tuple[int, int]:
    """Return the left and top offset that centers ``size`` in ``canvas_size``, both (height, width)."""
    return canvas_size[1] // 2 - size[1] // 2, canvas_size[0] // 2 - size[0] // 2


@MODELS.register_module()
class CornerDataPreprocessor(BaseDataPreprocessor):
    """Copies a batch of images to the device, and normalizes and pads it.

    Annotations stay on the host, where the head pads them and copies them as one tensor. At test time each image is
    centered, and its offset (left, top) is stored in the data sample as ``padding``.

    ``mean``, ``std``, ``bgr_to_rgb`` and ``pad_value`` are part of the state dict, because the weights depend on them.
    The values of a loaded checkpoint replace those of the config.

    Args:
        mean: The mean of each channel, in the network's channel order.
        std: The standard deviation of each channel, in the network's channel order.
        bgr_to_rgb: Whether to convert the pipeline's BGR images to RGB.
        pad_size_divisor: At test time, sides are padded to a multiple of this, plus ``pad_size_offset``.
        pad_size_offset: The offset of a padded side from a multiple of ``pad_size_divisor``. -1 with a divisor of 128
            gives the paper's ``side | 127``.
        test_margin: The minimum padding on every side at test time. In training, an image's border is always
            followed by padding, and the margin preserves that at test time.
        max_side: At test time, a larger image is downscaled to this long side, which bounds the memory.
        pad_value: The pixel value of the padding; the mean color by default.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        mean: Sequence[float] = Preprocessing.mean,
        std: Sequence[float] = Preprocessing.std,
        bgr_to_rgb: bool = Preprocessing.bgr_to_rgb,
        pad_size_divisor: int = Preprocessing.pad_size_divisor,
        pad_size_offset: int = 0,
        test_margin: int = 0,
        max_side: int = Preprocessing.max_side,
        pad_value: float | None = None,
    ) -> None:
        super().__init__(non_blocking=True)
        if pad_size_divisor < 1:
            raise ValueError(f'CornerDataPreprocessor: pad_size_divisor must be positive, got {pad_size_divisor}.')
        if max_side < 1:
            raise ValueError(f'CornerDataPreprocessor: max_side must be positive, got {max_side}.')
        if test_margin < 0:
            raise ValueError(f'CornerDataPreprocessor: test_margin must be at least 0, got {test_margin}.')
        if not all(std):
            raise ValueError(f'CornerDataPreprocessor: std must be non-zero, got {std}.')
        self.register_buffer('mean', torch.tensor(mean, dtype=torch.float32).view(3, 1, 1), persistent=False)
        self.register_buffer('std', torch.tensor(std, dtype=torch.float32).view(3, 1, 1), persistent=False)
        self.bgr_to_rgb = bgr_to_rgb
        self.max_side = max_side
        self.pad_value = pad_value
        self.pad_size_divisor = pad_size_divisor
        self.pad_size_offset = pad_size_offset
        self.test_margin = test_margin

    def get_padded_side(self, side: int) -> int:
        """Return the length to which an image's ``side`` is padded at test time."""
        side = side + 2 * self.test_margin
        return side + (self.pad_size_offset - side) % self.pad_size_divisor

    def normalize(self, images: Tensor) -> Tensor:
        """Convert BGR pixels ``Tensor[..., 3, H, W]`` to the network's float32 input values."""
        if self.bgr_to_rgb:
            images = images.flip(-3)
        return images.to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.std)

    def pad_images(self, images: Tensor, left: int, top: int, height: int, width: int) -> Tensor:
        """Pad normalized ``Tensor[B, 3, h, w]`` to ``height`` x ``width``, with its origin at ``left``, ``top``."""
        borders = (left, width - left - images.shape[3], top, height - top - images.shape[2])
        if not torch.compiler.is_exporting() and not any(borders):
            return images
        if self.pad_value is None:
            return F.pad(images, borders)
        pad_color = (self.pad_value - self.mean) / self.std
        return F.pad(images - pad_color, borders) + pad_color

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        images = data['inputs']
        shapes = [image.shape for image in images]
        if not all(len(shape) == 3 and shape[0] in (1, 3) for shape in shapes):
            raise ValueError(f'Images must be [3, H, W] or [1, H, W], got {[list(shape) for shape in shapes]}.')
        samples = data.get('data_samples') or [DetDataSample() for _ in shapes]
        if not training and max(map(max, shapes)) > self.max_side:
            images = [self._shrink_sample(image, sample) for image, sample in zip(images, samples, strict=True)]
            shapes = [image.shape for image in images]
        max_size = tuple(max(shape[axis] for shape in shapes) for axis in (1, 2))
        if training:
            size = max_size
            paddings = [(0, 0)] * len(shapes)
        else:
            size = tuple(map(self.get_padded_side, max_size))
            paddings = [get_centered_offset(shape[1:], size) for shape in shapes]
        for sample, padding in zip(samples, paddings, strict=True):
            for name, value in dict(batch_input_shape=size, pad_shape=size, padding=padding).items():
                sample.set_field(value, name, field_type='metainfo')

        # Images of the same size are normalized and padded as one tensor.
        batches = self._copy_to_device([images] if isinstance(images, Tensor) else [image[None] for image in images])
        if len(batches) > 1 and len(set(shapes)) == 1:
            batches = [torch.cat(batches)]
        padded = [
            self.pad_images(self.normalize(batch), *padding, *size)
            for batch, padding in zip(batches, paddings, strict=False)
        ]
        return dict(inputs=padded[0] if len(padded) == 1 else torch.cat(padded), data_samples=samples)

    def downscale_images(self, images: Tensor) -> Tensor:
        """Convert ``Tensor[B, C, H, W]`` to float32, and downscale it so that no side exceeds ``max_side``."""
        side: Any = torch.sym_min(torch.sym_max(*images.shape[2:]), self.max_side)
        size = compute_resized_shape(images.shape[2:], (side, side), torch.sym_max, torch.sym_min)
        return F.interpolate(images.float(), size, mode='bilinear', antialias=True)

    def _shrink_sample(self, image: Tensor, sample: DetDataSample) -> Tensor:
        """Downscale one image, and store the x, y scale factors in ``sample`` as ``shrink``."""
        resized = self.downscale_images(image[None])[0]
        sample.set_metainfo(dict(shrink=(resized.shape[2] / image.shape[2], resized.shape[1] / image.shape[1])))
        return resized

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        pad_value = _MEAN_COLOR_SENTINEL if self.pad_value is None else self.pad_value
        values = dict(mean=self.mean, std=self.std, bgr_to_rgb=self.bgr_to_rgb, pad_value=pad_value)
        destination.update({prefix + name: torch.as_tensor(value).to(self.mean) for name, value in values.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, value in read_pixel_statistics(state_dict, prefix).items():
            if name in ('mean', 'std'):
                getattr(self, name).copy_(torch.tensor(value).view(3, 1, 1))
            else:
                setattr(self, name, value)

    def _copy_to_device(self, images: list[Tensor]) -> list[Tensor]:
        device = self.mean.device
        if device.type != 'cuda' or not all(image.is_pinned() for image in images):
            return [image.to(device) for image in images]
        # On a side stream, the copy overlaps with the computation of the previous step.
        compute_stream = torch.cuda.current_stream(device)
        copy_stream = get_side_stream(device, 'upload')
        with torch.cuda.stream(copy_stream):
            images = [image.to(device, non_blocking=True) for image in images]
        compute_stream.wait_stream(copy_stream)
        for image in images:
            image.record_stream(compute_stream)
        return images
