"""Restore the process-wide state that mmengine's Runner modifies, for the program that called ``train()``."""

import multiprocessing
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch
from torch.backends import cudnn

from .. import compat


@contextmanager
def preserve_process_state(gpu_count: int) -> Iterator[None]:
    """On exit, restore the random generators, OpenCV's thread count, and torch's and mmengine's global flags.

    Reading a GPU's generator initializes CUDA, so it is saved only if the run or the calling program uses a GPU.
    """
    uses_cuda = gpu_count > 0 or torch.cuda.is_initialized()
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count()) if uses_cuda else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        stack.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        stack.callback(setattr, cudnn, 'benchmark', cudnn.benchmark)
        stack.callback(setattr, cudnn, 'deterministic', cudnn.deterministic)
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.enter_context(compat.preserve_default_scope())
        try:
            yield
        finally:
            if torch.are_deterministic_algorithms_enabled() != was_deterministic:  # the call imports torch's compiler
                torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)
