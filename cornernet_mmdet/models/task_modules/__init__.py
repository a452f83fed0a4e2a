"""Target assignment and decoding settings."""

from .assigner import CornerAssigner
from .decode_settings import DEFAULT_TEST_CFG, DecodeSettings

__all__ = ['DEFAULT_TEST_CFG', 'CornerAssigner', 'DecodeSettings']
