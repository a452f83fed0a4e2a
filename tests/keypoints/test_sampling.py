"""Sampling a feature map around points and inside boxes."""

import pytest
import torch

from cornernet_mmdet.keypoints.sampling import gather_patches, sample_box_features
from cornernet_mmdet.models.layers import SparseBranch


def test_sparse_branch_matches_dense_convolution():
    branch = SparseBranch(5, 7, 2)
    features = torch.randn(2, 5, 3, 4)
    cells = torch.cartesian_prod(torch.arange(3), torch.arange(4)).flip(1).expand(2, -1, -1)
    expected = branch.out(branch.hidden(features).relu()).flatten(2).transpose(1, 2)
    torch.testing.assert_close(branch(gather_patches(features, cells)), expected)


def test_box_grid_includes_edges():
    x, y = torch.meshgrid(torch.arange(12) + 0.5, torch.arange(10) + 0.5, indexing='xy')
    samples = sample_box_features(torch.stack([x, y])[None], torch.tensor([[[2.0, 3, 10, 5]]]), 3)
    assert samples.flatten().tolist() == pytest.approx([2, 6, 10] * 3 + [3] * 3 + [4] * 3 + [5] * 3, abs=1e-5)
