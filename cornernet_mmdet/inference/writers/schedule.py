"""Schedule the rewrites of a file that grows with every image."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# The first rewrites happen after every image, because the file is still small.
_EAGER_REWRITE_COUNT = 64


class RewriteSchedule:
    """Spaces rewrites so that they take at most ``max_overhead`` times the time of all other work.

    The total time is then linear in the image count, although each rewrite is linear in it too.
    """

    def __init__(self, max_overhead: float) -> None:
        self._max_overhead = max_overhead
        self._rewrite_count = 0
        self._next_rewrite_time = 0.0

    @property
    def is_due(self) -> bool:
        return self._rewrite_count < _EAGER_REWRITE_COUNT or time.monotonic() >= self._next_rewrite_time

    @contextmanager
    def measure_rewrite(self) -> Iterator[None]:
        """Time the rewrite in the block, and schedule the next one from its duration."""
        start_time = time.monotonic()
        yield
        end_time = time.monotonic()
        self._rewrite_count += 1
        self._next_rewrite_time = end_time + (end_time - start_time) / self._max_overhead
