"""DINOv2 (Oquab et al., 2023) as a backbone. Its state-dict keys are those of the Hugging Face model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmdet.utils import ConfigType, OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn

from ...ops.attention import compute_attention
from ...registry import MODELS
from ..layers.conv_blocks import reset_conv_weights
from ..layers.feature_cache import FeatureCache
from ..layers.feature_flip import FeatureFlip
from ..utils.feature_shapes import MapShape

_MIN_TOKEN_STRIDE = 8
_PATCH_SIZE = 14
# The side of the grid of position embeddings, which were trained at 518 pixels.
_GRID_SIZE = 37
_HEAD_CHANNELS = 64
_LAYER_NORM_EPS = 1e-6
_CHANNEL_DROPOUT = 0.15
_DEFAULT_TOKEN_CHANNELS = 384
_DEFAULT_TOKEN_STRIDE = 16
_DEFAULT_OUT_LAYERS = (3, 6, 9, 12)
# What a layer saves for the backward pass in mixed precision, for each channel of each token.
_ACTIVATION_BYTES = 48
# A weight, its gradient and AdamW's two moments in float32, and its 16-bit copy.
_BYTES_PER_WEIGHT = 18


def estimate_training_memory(
    token_channels: int = _DEFAULT_TOKEN_CHANNELS,
    out_layers: Sequence[int] = _DEFAULT_OUT_LAYERS,
    token_stride: int = _DEFAULT_TOKEN_STRIDE,
    **other_arguments: object,
) -> tuple[float, float]:
    """Return the bytes that the transformer of a :class:`DinoV2` needs to train: for its weights, and per pixel."""
    layer_count = max(out_layers)
    weight_count = layer_count * 12 * token_channels**2
    return _BYTES_PER_WEIGHT * weight_count, _ACTIVATION_BYTES * layer_count * token_channels / token_stride**2


def _group_modules(**modules: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(modules)


class _LayerScale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.lambda1 = nn.Parameter(torch.ones(channels))


class _TransformerBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        projections = {name: nn.Linear(channels, channels) for name in ('query', 'key', 'value')}
        self.norm1 = nn.LayerNorm(channels, _LAYER_NORM_EPS)
        self.attention = _group_modules(
            attention=_group_modules(**projections), output=_group_modules(dense=nn.Linear(channels, channels))
        )
        self.layer_scale1 = _LayerScale(channels)
        self.norm2 = nn.LayerNorm(channels, _LAYER_NORM_EPS)
        self.mlp = _group_modules(fc1=nn.Linear(channels, 4 * channels), fc2=nn.Linear(4 * channels, channels))
        self.layer_scale2 = _LayerScale(channels)

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = self.norm1(tokens)
        projections = self.attention['attention'].children()
        query, key, value = (
            projection(normalized).unflatten(2, (-1, _HEAD_CHANNELS)).transpose(1, 2) for projection in projections
        )
        attended = compute_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.layer_scale1.lambda1 * self.attention.get_submodule('output.dense')(attended)
        return tokens + self.layer_scale2.lambda1 * self.mlp['fc2'](F.gelu(self.mlp['fc1'](self.norm2(tokens))))


class _Embeddings(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, channels))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + _GRID_SIZE**2, channels))
        self.patch_embeddings = _group_modules(projection=nn.Conv2d(3, channels, _PATCH_SIZE, _PATCH_SIZE))

    def forward(self, images: Tensor, rows: int, columns: int) -> Tensor:
        """Return ``Tensor[B, 1 + rows x columns, C]``: the class token, then the patch tokens in row-major order."""
        resized = F.interpolate(images, (rows * _PATCH_SIZE, columns * _PATCH_SIZE), mode='bilinear')
        patches = self.patch_embeddings['projection'](resized).flatten(2).transpose(1, 2)
        patches = patches + self._resize_position_embeddings(rows, columns)
        class_token = self.cls_token + self.position_embeddings[:, :1]
        return torch.cat([class_token.expand(images.shape[0], -1, -1), patches], 1)

    def _resize_position_embeddings(self, rows: int, columns: int) -> Tensor:
        """Return ``Tensor[rows x columns, C]``. Two matrix products are faster than ``F.interpolate`` on the grid."""
        grid = self.position_embeddings[0, 1:]
        identity = torch.eye(_GRID_SIZE, dtype=grid.dtype, device=grid.device)[None, None]
        with torch.autocast(grid.device.type, enabled=False):
            row_weights, column_weights = (
                F.interpolate(identity, (side, _GRID_SIZE), mode='bicubic')[0, 0] for side in (rows, columns)
            )
            resized_rows = (row_weights @ grid.view(_GRID_SIZE, -1)).unflatten(1, (_GRID_SIZE, -1))
            return (column_weights @ resized_rows).flatten(0, 1)


@MODELS.register_module()
class DinoV2(BaseModule):
    """Returns feature maps of strides 4 and 8 from a small trainable stem, and a coarser one from a transformer.

    The transformer's input is resized by ``14 / token_stride``, because its patches have 14 pixels.

    Args:
        channels: The channel count of each of the three feature maps, finest first.
        token_channels: The transformer's embedding size: 384 for DINOv2-small, 768 for DINOv2-base.
        out_layers: The transformer layers, counted from 1, whose tokens are normalized and concatenated. The highest
            one sets the number of layers that are built.
        norm_cfg: The config of the norm layers in the trainable modules.
        init_cfg: MMEngine's initialization config.
        frozen: Whether training leaves the transformer's layers unchanged. Its embeddings are always frozen.
        token_stride: The stride of the tokens in input pixels. The transformer's time falls at least with its square.
    """

    #: This backbone is untested in CUDA graphs, so on a GPU the detector runs it as plain PyTorch.
    allows_graphs = False

    def __init__(
        self,
        channels: Sequence[int] = (32, 64, 128),
        token_channels: int = _DEFAULT_TOKEN_CHANNELS,
        out_layers: Sequence[int] = _DEFAULT_OUT_LAYERS,
        norm_cfg: ConfigType = dict(type='BN'),
        init_cfg: OptMultiConfig = None,
        frozen: bool = True,
        token_stride: int = _DEFAULT_TOKEN_STRIDE,
    ) -> None:
        super().__init__(init_cfg)
        if len(channels) != 3:
            raise ValueError(f'DinoV2: channels must have 3 entries, got {channels}.')
        if token_channels % _HEAD_CHANNELS:
            raise ValueError(f'DinoV2: token_channels must be a multiple of {_HEAD_CHANNELS}, got {token_channels}.')
        if min(out_layers, default=0) < 1:
            raise ValueError(f'DinoV2: out_layers must hold one or more layers, counted from 1, got {out_layers}.')
        if not isinstance(token_stride, int) or token_stride < _MIN_TOKEN_STRIDE:
            raise ValueError(
                f'DinoV2: token_stride must be an integer of at least {_MIN_TOKEN_STRIDE}, got {token_stride!r}.'
            )
        self.token_stride = token_stride
        self.channels = tuple(channels)
        self.out_layers = frozenset(out_layers)
        self.embeddings = _Embeddings(token_channels)
        self.encoder = _group_modules(
            layer=nn.ModuleList(_TransformerBlock(token_channels) for _ in range(max(out_layers)))
        )
        self.embeddings.requires_grad_(False)
        self.encoder.requires_grad_(not frozen)
        self.frozen = frozen
        self.feature_cache = FeatureCache()
        self.dropout = nn.Dropout2d(_CHANNEL_DROPOUT)
        stem_channels = pairwise([3, channels[0] // 2, *channels[:2]])
        self.stem = nn.Sequential(
            *(ConvModule(*pair, 3, stride=2, padding=1, norm_cfg=norm_cfg) for pair in stem_channels)
        )
        concatenated_channels = token_channels * len(self.out_layers)
        # MMEngine does not reinitialize the modules inside an nn.Sequential.
        self.reduce = nn.Sequential(ConvModule(concatenated_channels, channels[2], 1, norm_cfg=norm_cfg))
        reset_conv_weights(self)

    def output_shapes(self, inputs: list[MapShape]) -> list[MapShape]:
        return [MapShape(*shape) for shape in zip(self.channels, (4, 8, self.token_stride), strict=True)]

    @contextmanager
    def freeze_transformer(self, cache_capacity: int = 0, flip_examples: Tensor | None = None) -> Iterator[None]:
        """Compute no gradients for the transformer inside the ``with`` block, and optionally cache its tokens.

        Args:
            cache_capacity: The maximum number of cached images.
            flip_examples: Images ``Tensor[B, 3, H, W]`` on which to fit a :class:`FeatureFlip`, so that an image and
                its horizontal flip share one cache entry. With ``None``, each has a separate entry.
        """
        flip = None if flip_examples is None else FeatureFlip(self.compute_tokens, flip_examples, len(self.out_layers))
        self.encoder.requires_grad_(False)
        try:
            with self.feature_cache.enable_caching(cache_capacity, flip):
                yield
        finally:
            self.encoder.requires_grad_(not self.frozen)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = self.feature_cache(self.compute_tokens, images) if self.training else self.compute_tokens(images)
        finest = self.stem[1](self.stem[0](images))
        return finest, self.stem[2](finest), self.reduce(self.dropout(tokens))

    def compute_tokens(self, images: Tensor) -> Tensor:
        """Run the transformer, and return ``Tensor[B, layers x token_channels, H / stride, W / stride]``."""
        rows, columns = ((side + self.token_stride - 1) // self.token_stride for side in images.shape[2:])
        tokens = self.embeddings(images, rows, columns)
        outputs = []
        for depth, block in enumerate(self.encoder['layer'].children(), 1):
            tokens = block(tokens)
            if depth in self.out_layers:
                outputs.append(F.layer_norm(tokens[:, 1:], tokens.shape[2:]))
        return torch.cat(outputs, 2).unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
