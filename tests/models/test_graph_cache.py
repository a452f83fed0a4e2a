"""The admission and eviction policy of the CUDA graph cache."""

import itertools
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.models.fast.graph_cache import GraphCache


def count_captures_and_replays(keys, capacity=16):
    cache = GraphCache(capacity)
    capture_count = replay_count = 0
    for key in keys:
        if cache.should_use_graph(key):
            replay_count += 1
            if key not in cache.graphs:
                capture_count += 1
                cache.graphs[key] = 'graph'
        assert len(cache.graphs) <= capacity
    return capture_count, replay_count


@given(st.integers(1, 200), st.floats(0, 2), st.integers(0, 99))
def test_capture_count_is_logarithmic_for_zipf_distributed_shapes(shape_count, skew, seed):
    weights = 1 / np.arange(1, shape_count + 1) ** skew
    probabilities = weights / weights.sum()
    keys = np.random.default_rng(seed).choice(shape_count, 5000, p=probabilities).tolist()
    capture_count, replay_count = count_captures_and_replays(keys)
    assert capture_count <= 16 * (1 + math.log2(5000) / 3)
    assert replay_count >= 0.7 * 5000 * probabilities[:16].sum()


def test_cyclic_shapes_cause_no_evictions():
    capture_count, _ = count_captures_and_replays(itertools.islice(itertools.cycle(range(37)), 25_000))
    assert capture_count == 16


def test_more_frequent_shape_evicts_cached_one():
    assert count_captures_and_replays([0] * 10 + [1] * 100, capacity=1) == (2, 9 + 80)
