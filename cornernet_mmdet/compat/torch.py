"""Workarounds for torch's CPU kernels, process groups and data loaders."""

import atexit
import ctypes
import functools
import os
import platform
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Freeing the tensors takes microseconds. The remainder allows for scheduling delays on a busy machine.
_GLOO_EXIT_DELAY_SECONDS = 0.5


def keep_freed_memory() -> None:
    """Make glibc reuse freed tensors. By default it returns them to the system, and page faults take 10% of a step.

    The setting affects the whole process, so only entry points call this. Remove when torch caches CPU memory.
    """
    if platform.libc_ver()[0] == 'glibc':
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def has_bf16(device: 'torch.device') -> bool:
    """Return whether ``device`` has native bf16 instructions.

    oneDNN emulates them on any AVX-512 CPU, which is slower than float32. Remove when the oldest supported torch has
    ``torch.cpu.get_capabilities``.
    """
    import torch

    if device.type != 'cpu':
        return device.type == 'cuda' and torch.cuda.is_bf16_supported(including_emulation=False)
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_strided_pointwise_conv(conv: 'nn.Conv2d') -> bool:
    """Return whether ``conv`` is a strided 1x1 convolution, which must not run in channels-last format on a CPU.

    oneDNN's backward pass corrupts memory for such a layer, at channel counts that depend on the instruction set.
    Remove when the oldest supported torch has the fix, which 2.14 lacks.
    """
    return conv.kernel_size == (1, 1) and conv.stride != (1, 1)


def convolve_without_stride(conv: 'nn.Conv2d', features: 'Tensor') -> 'Tensor':
    """Apply a strided 1x1 convolution by subsampling ``features`` first. See :func:`is_strided_pointwise_conv`."""
    import torch.nn.functional as F

    padding = conv._reversed_padding_repeated_twice
    padded = F.pad(features, padding) if any(padding) else features
    stride_y, stride_x = conv.stride
    return F.conv2d(padded[..., ::stride_y, ::stride_x], conv.weight, conv.bias, groups=conv.groups)


@functools.cache
def wait_for_gloo_at_exit() -> None:
    """Delay the interpreter's shutdown, so that gloo's threads can free the tensors of the last collective.

    They need the GIL for that, and a thread that acquires it during shutdown aborts the process.
    ``destroy_process_group`` does not join them. Remove when torch's threads stop acquiring the GIL during shutdown.
    """
    atexit.register(time.sleep, _GLOO_EXIT_DELAY_SECONDS)


def replace_batch_sampler(loader: Any, batch_sampler: Any) -> None:
    """Set ``loader.batch_sampler``, which is read-only once a ``DataLoader`` is built.

    Remove when torch allows the assignment, or mmengine lets a loop wrap the sampler.
    """
    vars(loader)['batch_sampler'] = batch_sampler


def defer_worker_sigterm() -> None:
    """In a data loader worker, ignore SIGTERM unless the parent sent it, and exit when the parent does.

    A job scheduler signals every process of a job, and the workers would exit before the step is saved. Remove when
    ``DataLoader`` can leave signal handling to the parent.
    """

    def exit_with_parent(parent_pid: int) -> None:
        while os.getppid() == parent_pid:
            signal_info = signal.sigtimedwait([signal.SIGTERM], 1)
            if signal_info is not None and signal_info.si_pid == parent_pid:
                break
        os._exit(0)

    if sys.platform == 'linux':
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=exit_with_parent, args=[os.getppid()], daemon=True).start()
