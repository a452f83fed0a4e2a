"""Necks that produce the high-resolution feature map on which corners are detected."""

from .centernet import CenterNetSkipNeck
from .light import LightNeck
from .top_down import TopDownNeck

__all__ = ['CenterNetSkipNeck', 'LightNeck', 'TopDownNeck']
