"""The corner head, its keypoint branches and its groupings."""

from .corner_head import CornerHead
from .corner_stack import CornerStack
from .groupings import EmbeddingGrouping, Grouping, SharedVerifierGrouping, StackMaps, TripletGrouping, VerifierGrouping
from .keypoint_branch import HeadSpec, KeypointBranch
from .pyramid_fusion import PyramidFusion

__all__ = [
    'CornerHead',
    'CornerStack',
    'EmbeddingGrouping',
    'Grouping',
    'HeadSpec',
    'KeypointBranch',
    'PyramidFusion',
    'SharedVerifierGrouping',
    'StackMaps',
    'TripletGrouping',
    'VerifierGrouping',
]
