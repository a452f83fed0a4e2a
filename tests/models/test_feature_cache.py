"""Caching and flipping the features of a frozen network."""

import copy

import torch

from cornernet_mmdet.models.layers import FeatureCache, FeatureFlip


def test_cache_computes_each_image_once_and_evicts_oldest():
    cache = FeatureCache()
    computed_values = []

    def compute_features(images):
        computed_values.extend(images[:, 0, 0, 0].tolist())
        return images / 3

    def get_features(*pixel_values):
        return cache(compute_features, torch.tensor(pixel_values).view(-1, 1, 1, 1).expand(-1, 3, 2, 2))

    with cache.enable_caching(2):
        misses = get_features(1.0, 2.0)
        hits = get_features(2.0, 1.0, 1.0)
        assert computed_values == [1, 2]
        assert torch.equal(misses, hits[[1, 0]])
        assert not copy.deepcopy(cache).features
        get_features(3.0, 2.0, 1.0)
        assert computed_values == [1, 2, 3, 1]
    get_features(1.0)
    assert computed_values == [1, 2, 3, 1, 1]
    assert not cache.features


def test_image_and_flip_share_one_entry_in_either_order():
    image = torch.rand(1, 3, 4, 4)
    results = []
    for images in ([image, image.flip(3)], [image.flip(3), image]):
        cache = FeatureCache()
        with cache.enable_caching(5, flip_features=lambda features: features.flip(3)):
            results.append(cache(lambda batch: batch.cumsum(3), torch.cat(images)))
            assert len(cache.features) == 1
    assert torch.equal(results[0], results[1].flip(0))
    assert torch.equal(results[0][0], results[0][1].flip(2))


def test_feature_flip_swaps_direction_sensitive_channels():
    def detect_edges(images):
        """Return the rising edges, the falling edges, and two channels of the image."""
        slope = 20 * torch.gradient(images[:, :1], dim=3)[0]
        return torch.cat([slope.relu(), (-slope).relu(), images[:, :2]], 1)

    flip_features = FeatureFlip(detect_edges, torch.rand(6, 3, 32, 32), groups=2)
    image = torch.rand(1, 3, 8, 12)
    expected = detect_edges(image.flip(3))
    torch.testing.assert_close(flip_features(detect_edges(image)), expected, atol=0.1, rtol=0)
    assert (detect_edges(image).flip(3) - expected).abs().max() > 5
