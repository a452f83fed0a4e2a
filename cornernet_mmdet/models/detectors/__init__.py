"""The CornerNet detector and its test-time augmentation."""

from .cornernet import CornerNet
from .tta import MultiScaleModel

__all__ = ['CornerNet', 'MultiScaleModel']
