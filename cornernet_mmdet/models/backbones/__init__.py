"""Backbones, and the loading of their pretrained weights."""

from . import pretrained as pretrained  # registers the hf:// and .safetensors checkpoint loaders
from .dinov2 import DinoV2
from .hourglass import HourglassNet
from .timm import TimmBackbone

__all__ = ['DinoV2', 'HourglassNet', 'TimmBackbone']
