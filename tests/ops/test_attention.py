"""Attention by heads and chunks, checked against PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.ops import attention

from ..helpers import compute_relative_error


@given(st.integers(1, 2), st.integers(1, 3), st.integers(1, 40), st.integers(1, 2000))
def test_bf16_attention_matches_torch(batch_size, head_count, token_count, max_chunk_scores):
    inputs = torch.randn(3, batch_size, head_count, token_count, 16).bfloat16()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(attention, '_MAX_CHUNK_SCORES', max_chunk_scores)
        actual = attention.compute_attention(*inputs)
    assert compute_relative_error(actual, F.scaled_dot_product_attention(*inputs.float())) < 0.02
