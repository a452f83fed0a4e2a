"""Normalization, padding and resizing of the network's input."""

import mmcv
import numpy as np
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from mmdet.registry import MODELS

from cornernet_mmdet.models import CornerDataPreprocessor
from cornernet_mmdet.spec import compute_resized_shape

from ..helpers import load_config


def test_test_time_padding_keeps_every_pixel():
    cfg = load_config('cornernet_hg104').model.data_preprocessor
    preprocessor = MODELS.build(cfg | dict(mean=[0] * 3, std=[1] * 3))
    for side, padded_side in [(511, 511), (512, 639), (64, 127)]:
        inputs = preprocessor(dict(inputs=[torch.ones(3, side, side, dtype=torch.uint8)]))['inputs']
        assert inputs.shape == (1, 3, padded_side, padded_side)
        assert inputs.sum() == 3 * side**2


def test_normalization_margin_and_pad_value_are_applied():
    preprocessor = CornerDataPreprocessor(
        mean=[10, 20, 30], std=[1, 2, 4], pad_size_divisor=4, test_margin=2, pad_value=0
    )
    data = dict(inputs=[torch.tensor([50, 40, 30], dtype=torch.uint8).view(3, 1, 1).expand(3, 4, 4)])
    inputs = preprocessor(data)['inputs'][0]
    assert inputs.shape == (3, 8, 8)
    assert inputs[:, 2, 2].tolist() == [20, 10, 5]
    assert inputs[:, 1, 1].tolist() == [-10, -10, -7.5]
    assert preprocessor(data, training=True)['inputs'].shape == (1, 3, 4, 4)


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(32, 2000), st.integers(32, 2000))
def test_resized_shape_matches_mmcv(height, width, limit_a, limit_b):
    scale = (max(limit_a, limit_b), min(limit_a, limit_b))
    exact_shape = np.array([height, width]) * min(scale[0] / max(height, width), scale[1] / min(height, width))
    assume((abs(exact_shape % 1 - 0.5) > 1e-6).all())  # MMCV may round x.5 in either direction
    expected = np.maximum(mmcv.rescale_size((width, height), scale)[::-1], 1)
    assert compute_resized_shape((height, width), scale) == tuple(expected)
