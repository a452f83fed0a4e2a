"""The registered model components. They convert configs and data samples to the tensors that ``keypoints`` takes."""

from .. import registry as registry  # imported first, so that an incompatible mmcv raises a clear error
from .backbones import DinoV2, HourglassNet, TimmBackbone
from .data_preprocessor import CornerDataPreprocessor
from .dense_heads import (
    CornerHead,
    EmbeddingGrouping,
    Grouping,
    SharedVerifierGrouping,
    TripletGrouping,
    VerifierGrouping,
)
from .detectors import CornerNet, MultiScaleModel
from .layers import CascadeCornerPooling, CornerPooling, LightCornerPooling, WeightAverage
from .losses import CornerFocalLoss, PullPushLoss, RegressionLoss
from .necks import CenterNetSkipNeck, LightNeck, TopDownNeck
from .task_modules import DEFAULT_TEST_CFG, CornerAssigner

__all__ = [
    'DEFAULT_TEST_CFG',
    'CascadeCornerPooling',
    'CenterNetSkipNeck',
    'CornerAssigner',
    'CornerDataPreprocessor',
    'CornerFocalLoss',
    'CornerHead',
    'CornerNet',
    'CornerPooling',
    'DinoV2',
    'EmbeddingGrouping',
    'Grouping',
    'HourglassNet',
    'LightCornerPooling',
    'LightNeck',
    'MultiScaleModel',
    'PullPushLoss',
    'RegressionLoss',
    'SharedVerifierGrouping',
    'TimmBackbone',
    'TopDownNeck',
    'TripletGrouping',
    'VerifierGrouping',
    'WeightAverage',
]
