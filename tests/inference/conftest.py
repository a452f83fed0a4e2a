"""Detectors that several test modules share, because loading a model takes longer than most of the tests."""

import pytest

from cornernet_mmdet import Detector

from ..stored import FORMAT_1


@pytest.fixture(scope='package')
def trained_detector(checkpoint):
    """A detector that finds the objects in the generated scenes."""
    return Detector(checkpoint)


@pytest.fixture(scope='package')
def small_detector():
    """A fast but inaccurate detector, from a checkpoint without a data profile."""
    return Detector(FORMAT_1, 'cpu')
