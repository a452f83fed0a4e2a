"""Prediction with a trained model: ``Detector``, its backends, tiling, visualization, video and output files.

Only ``backends/pytorch.py`` imports torch.
"""
