"""MMDetection datasets and transforms, and the functions that apply data settings to a config."""

from .. import registry as registry  # imported first, so that an unsupported mmcv raises a clear error
from .collation import collate
from .dataset import LabelledImages
from .synthetic import GeneratedScenes
from .transforms.augmentation import ColourJitter, RandomScaledCrop
from .transforms.image_cache import LoadBlockImage, LoadCachedImage
from .transforms.loading import LoadImage

__all__ = [
    'ColourJitter',
    'GeneratedScenes',
    'LabelledImages',
    'LoadBlockImage',
    'LoadCachedImage',
    'LoadImage',
    'RandomScaledCrop',
    'collate',
]
