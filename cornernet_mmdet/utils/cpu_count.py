"""Count the CPU cores that this process may use."""

import contextlib
import math
import os
from pathlib import Path

# Holds "QUOTA PERIOD" in microseconds inside a container that was started with a CPU limit, else "max PERIOD".
_CGROUP_CPU_LIMIT = Path('/sys/fs/cgroup/cpu.max')


def count_usable_cores() -> int:
    """Return the number of cores in the process's affinity mask, capped by the container's CPU quota."""
    # The GPU checks also run on Python 3.12, which has no process_cpu_count.
    core_count = getattr(os, 'process_cpu_count', os.cpu_count)() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _CGROUP_CPU_LIMIT.read_text().split())
        return min(core_count, math.ceil(quota / period))
    return core_count
