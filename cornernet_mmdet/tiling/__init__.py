"""Prediction on overlapping tiles, in NumPy, so that validation and every backend share it.

A *view* is the predictions from one forward pass: on a tile, or on a full image.
"""
