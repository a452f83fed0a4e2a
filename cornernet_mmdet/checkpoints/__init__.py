"""Read, verify, convert, migrate and fine-tune from checkpoints.

This file imports nothing, because the ONNX backend imports :mod:`.migrations` without torch or OpenMMLab.
"""
