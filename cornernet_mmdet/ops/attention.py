"""Scaled dot-product attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

# The maximum number of attention scores per chunk. In bf16, a chunk fits in the cache of one core.
_MAX_CHUNK_SCORES = 2**19


def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute ``F.scaled_dot_product_attention`` for inputs ``Tensor[B, heads, N, C]``.

    Without AMX, PyTorch's CPU kernel does not use the bf16 instructions. It is also exported as matrix products that
    hold the scores of all heads at once. In both cases it is faster to process one head at a time.
    """
    is_exporting = torch.compiler.is_exporting()
    if not is_exporting and (not query.is_cpu or query.dtype != torch.bfloat16 or torch.cpu._is_amx_tile_supported()):
        return F.scaled_dot_product_attention(query, key, value)
    scaled_query = query * query.shape[3] ** -0.5
    heads = zip(*(tensor.flatten(0, 1).unbind() for tensor in (scaled_query, key, value)), strict=True)
    outputs = []
    for queries, keys, values in heads:
        chunks = [queries] if is_exporting else queries.split(max(_MAX_CHUNK_SCORES // len(keys), 1))
        outputs += [(chunk @ keys.T).softmax(1) @ values for chunk in chunks]
    return torch.cat(outputs).view(query.shape)
