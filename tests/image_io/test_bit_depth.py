"""Estimating the range of high-bit-depth images, and converting them to uint8."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.image_io.bit_depth import convert_to_uint8, estimate_dataset_range

from .sample_images import RGB


@given(st.lists(st.floats(width=32), min_size=1, max_size=9), st.sampled_from([None, (0, 1), (0, 4096), (-5, 5)]))
def test_conversion_is_monotonic(values, pixel_range):
    values = np.array(values, np.float32)
    levels = convert_to_uint8(values[None], pixel_range)[0].astype(int)
    is_finite = np.isfinite(values)
    assert (np.diff(levels[is_finite][np.argsort(values[is_finite])]) >= 0).all()


def test_dataset_range_preserves_relative_brightness():
    bright = RGB.astype(np.uint16) << 4
    dark = RGB.astype(np.uint16) << 1
    assert estimate_dataset_range([dark, bright]) == (0, 4096)
    np.testing.assert_array_equal(convert_to_uint8(dark, (0, 4096)), RGB // 8)


def test_narrow_dataset_range_is_stretched():
    thermal = RGB.astype(np.uint16) * 2 + 29_000
    assert np.abs(convert_to_uint8(thermal, estimate_dataset_range([thermal])) - RGB.astype(int)).max() <= 1


def test_range_that_saturates_image_is_ignored():
    np.testing.assert_array_equal(convert_to_uint8(RGB.astype(np.uint16) << 8, (0, 4096)), RGB)


@pytest.mark.parametrize(
    'dtype, scale, outlier, region',
    [
        pytest.param(np.uint16, 16, 65535, np.s_[0, 0, 0], id='hot_pixel'),
        pytest.param(np.float32, 1 / 255, 2.5, np.s_[0, 0, 0], id='float_hot_pixel'),
        pytest.param(np.float32, 1, -9999, np.s_[:3, :, 0], id='no_data_rows'),
    ],
)
def test_outliers_do_not_affect_range(dtype, scale, outlier, region):
    expected = np.tile(RGB, (4, 4, 1))
    pixels = (expected * float(scale)).astype(dtype)
    pixels[region] = outlier
    for pixel_range in (None, estimate_dataset_range([pixels])):
        np.testing.assert_array_equal(convert_to_uint8(pixels, pixel_range)[3:], expected[3:])
