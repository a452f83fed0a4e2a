"""Fall back to eager PyTorch if a CUDA graph cannot be captured, or computes something else."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...utils.logging import logger

# Relative to the largest expected value. Both runs use the same kernels, so only the order of atomic sums differs.
_TOLERANCE = 0.05


def check_replay(name: str, actual: Tensor, expected: Tensor) -> None:
    """Raise ``RuntimeError`` if the result of a graph's first replay differs from the eager one."""
    if not expected.isfinite().all():  # an overflow, which the caller handles
        return
    if not (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        raise RuntimeError(f'the first replay gave other {name} than eager PyTorch')


def try_capture[Graph](capture: Callable[[], Graph], purpose: str) -> Graph | None:
    """Return the result of ``capture``, or log one line and return ``None`` if it raises ``RuntimeError``."""
    try:
        return capture()
    except RuntimeError as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    logger.warning(f'CUDA graphs are off for {purpose}, which is slower: {cause}')
    torch.cuda.empty_cache()
    return None
