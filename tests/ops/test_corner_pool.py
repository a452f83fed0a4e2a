"""Corner pooling, checked against ``torch.cummax`` and explicit loops."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import MODELS

from cornernet_mmdet.ops import CornerPool, corner_pool

from ..helpers import DEVICE

DIRECTIONS = ['top', 'bottom', 'left', 'right']


def pool_with_cummax(features, direction):
    axis = -2 if direction in ('top', 'bottom') else -1
    if direction in ('top', 'left'):
        return features.flip(axis).cummax(axis).values.flip(axis)
    return features.cummax(axis).values


def pool_with_loops(features, direction):
    pooled = torch.empty_like(features)
    for y in range(features.shape[-2]):
        for x in range(features.shape[-1]):
            regions = dict(
                top=features[..., y:, x],
                bottom=features[..., : y + 1, x],
                left=features[..., y, x:],
                right=features[..., y, : x + 1],
            )
            pooled[..., y, x] = regions[direction].amax(-1)
    return pooled


@given(
    shape=st.lists(st.integers(1, 9), min_size=2, max_size=5),
    direction=st.sampled_from(DIRECTIONS),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    data=st.data(),
)
def test_values_and_gradients_match_for_any_shape_layout_and_dtype(shape, direction, dtype, data):
    order = data.draw(st.permutations(range(len(shape))))
    # Few distinct values, so that there are many ties.
    features = torch.randint(-3, 3, shape).to(dtype).permute(order).requires_grad_()
    pooled = corner_pool(features, direction)
    assert pooled.dtype == dtype
    assert torch.equal(pooled, pool_with_loops(features.detach(), direction))
    grad = torch.randint(-3, 3, features.shape).to(dtype)
    (expected,) = torch.autograd.grad(pool_with_cummax(features, direction), features, grad)
    assert torch.equal(torch.autograd.grad(pooled, features, grad)[0], expected)


@pytest.mark.parametrize('direction', DIRECTIONS)
def test_channels_last_layout_and_input_are_preserved(direction):
    features = torch.randn(2, 9, 5, 6).contiguous(memory_format=torch.channels_last)
    original = features.clone()
    pooled = CornerPool(direction)(features)
    assert pooled.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(pooled, pool_with_loops(original, direction))
    assert torch.equal(features, original)


@pytest.mark.parametrize('direction', DIRECTIONS)
def test_nan_and_infinity_match_cummax(direction):
    features = torch.randn(1, 2, 5, 5)
    features[0, 0, 2, 2] = torch.nan
    features[0, 1, 1, 1] = torch.inf
    features[0, 1, 0] = -torch.inf
    features.requires_grad_()
    actual, expected = corner_pool(features, direction), pool_with_cummax(features, direction)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert torch.equal(*(torch.autograd.grad(pooled.sum(), features)[0] for pooled in (actual, expected)))


def test_output_supports_in_place_ops():
    features = torch.randn(2, 3, 4, 4, requires_grad=True)
    (actual,) = torch.autograd.grad(corner_pool(features, 'top').relu_().sum(), features)
    assert torch.equal(actual, torch.autograd.grad(pool_with_cummax(features, 'top').relu().sum(), features)[0])


@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
def test_pooling_compiles_without_graph_breaks(layout):
    def pool_two_directions(pool, features):
        return pool(features * 2, 'top') + pool(features, 'right')

    features = torch.randn(2, 8, 5, 7, device=DEVICE).contiguous(memory_format=layout).requires_grad_()
    compiled = torch.compile(
        pool_two_directions, fullgraph=True, backend='inductor' if DEVICE == 'cuda' else 'aot_eager'
    )
    actual, expected = compiled(corner_pool, features), pool_two_directions(pool_with_cummax, features)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), features) for out in (actual, expected)))
    with torch.no_grad():
        torch.testing.assert_close(compiled(corner_pool, features), expected)


def test_empty_batch_keeps_its_shape():
    assert corner_pool(torch.zeros(0, 3, 4, 4), 'left').shape == (0, 3, 4, 4)


def test_registry_builds_corner_pool():
    assert type(MODELS.build(dict(type='cornernet_mmdet.CornerPool', mode='top'))) is CornerPool


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="'up'"):
        CornerPool('up')
    with pytest.raises(ValueError, match='int64'):
        corner_pool(torch.zeros(2, 2, dtype=torch.long), 'top')
