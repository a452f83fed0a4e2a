"""Groupings: the modules that pair corners into scored boxes."""

from .base import Grouping, StackMaps
from .embedding import EmbeddingGrouping
from .shared_verifier import SharedVerifierGrouping
from .triplet import TripletGrouping
from .verifier import VerifierGrouping

__all__ = [
    'EmbeddingGrouping',
    'Grouping',
    'SharedVerifierGrouping',
    'StackMaps',
    'TripletGrouping',
    'VerifierGrouping',
]
