"""Detect whether the Triton kernels can replace their PyTorch implementations."""

import functools
import importlib.util
import os
import shutil
import sysconfig

import torch


@functools.cache
def is_triton_available(device: torch.device) -> bool:
    """Return whether Triton kernels can run on ``device``."""
    if device.type != 'cuda' or importlib.util.find_spec('triton') is None:
        return False
    return _has_build_tools() and torch.cuda.get_device_capability(device) >= (7, 0)


def _has_build_tools() -> bool:
    """Return whether a C compiler and ``Python.h`` exist. Triton needs both, and this package requires neither."""
    compilers = os.environ.get('CC', '').split() or ['gcc', 'clang']
    directories = [sysconfig.get_paths()['include'], *os.environ.get('CPATH', '').split(os.pathsep)]
    has_headers = any(os.path.isfile(os.path.join(directory, 'Python.h')) for directory in directories if directory)
    return has_headers and any(map(shutil.which, compilers))
