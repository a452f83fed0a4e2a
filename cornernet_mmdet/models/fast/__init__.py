"""The fast paths of ``CornerNet(fast=True)``: fused copies of the network, and CUDA graphs of them."""

from .inference import FastInference, select_compute_dtype
from .training import FastTraining

__all__ = ['FastInference', 'FastTraining', 'select_compute_dtype']
