"""Helpers for data samples, feature shapes, module traversal and caches."""

from .data_samples import get_image_transforms, get_input_size, make_data_sample, pad_ground_truth, to_instances
from .feature_shapes import MapShape, infer_output_shapes
from .module_traversal import list_modules_and_tensors
from .transient_cache import TransientCache

__all__ = [
    'MapShape',
    'TransientCache',
    'get_image_transforms',
    'get_input_size',
    'infer_output_shapes',
    'list_modules_and_tensors',
    'make_data_sample',
    'pad_ground_truth',
    'to_instances',
]
