"""CUDA side streams and graph capture."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..utils.gc_control import disable_garbage_collection


@functools.cache
def get_side_stream(device: torch.device, purpose: Hashable) -> torch.cuda.Stream:
    """Return the stream for ``purpose``. Streams are reused, because the allocator keeps a cache for each one."""
    return torch.cuda.Stream(device)


@contextmanager
def capture_graph(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any = None) -> Iterator[None]:
    """Record the ``with`` block into ``graph``.

    Garbage collection is disabled, because destroying an old graph would invalidate the capture. The thread-local
    error mode lets the data loader's thread pin memory during the capture.
    """
    capture = torch.cuda.graph(graph, pool, get_side_stream(device, 'capture'), capture_error_mode='thread_local')
    # If the capture fails, it leaves its own stream current. The outer stream context undoes that.
    restore_stream = torch.cuda.stream(torch.cuda.current_stream(device))
    with disable_garbage_collection(), torch.cuda.device(device), restore_stream, capture:
        yield


@contextmanager
def run_on_side_stream(purpose: Hashable, *inputs: Tensor) -> Iterator[Callable[[], None]]:
    """During graph capture, run the ``with`` block on a side stream. ``inputs`` are the tensors that it reads.

    Yields:
        A function that makes the current stream wait for the side stream. Call it before using the block's results.
    """
    if not (inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        yield lambda: None
        return
    stream = get_side_stream(inputs[0].device, purpose)
    stream.wait_stream(torch.cuda.current_stream())
    for tensor in inputs:
        tensor.record_stream(stream)
    with torch.cuda.stream(stream):
        yield lambda: torch.cuda.current_stream().wait_stream(stream)
