"""Utilities that depend on neither torch nor OpenMMLab."""
