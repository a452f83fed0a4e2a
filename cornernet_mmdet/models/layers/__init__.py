"""Layers that the backbones, necks and heads share."""

from .conv_blocks import DenseBranch, ResidualConv, SparseBranch, WinogradConv2d
from .corner_pooling import CascadeCornerPooling, CornerPooling, LightCornerPooling
from .feature_cache import FeatureCache
from .feature_flip import FeatureFlip
from .weight_average import WeightAverage

__all__ = [
    'CascadeCornerPooling',
    'CornerPooling',
    'DenseBranch',
    'FeatureCache',
    'FeatureFlip',
    'LightCornerPooling',
    'ResidualConv',
    'SparseBranch',
    'WeightAverage',
    'WinogradConv2d',
]
