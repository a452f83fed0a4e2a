"""The policy that decides which input shapes get a CUDA graph."""

from collections import Counter
from collections.abc import Hashable
from typing import Any


class GraphCache:
    """A least-frequently-used cache of CUDA graphs.

    A capture costs as much as several predictions. A full cache therefore evicts its least used graph only for a key
    with more than twice as many uses. The number of captures is then logarithmic in the number of calls, for any
    number of keys.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.graphs: dict[Hashable, Any] = {}
        self.use_counts: Counter[Hashable] = Counter()

    def should_use_graph(self, key: Hashable) -> bool:
        """Count a use of ``key``, and return whether it has a graph or may add one now. This may evict a graph."""
        self.use_counts[key] += 1
        if key in self.graphs:
            return True
        if self.use_counts[key] == 1:  # the first call compiles and tunes the kernels
            return False
        if len(self.graphs) >= self.capacity:
            least_used_key = min(self.graphs, key=self.use_counts.__getitem__)
            if self.use_counts[key] <= 2 * self.use_counts[least_used_key]:
                return False
            del self.graphs[least_used_key]
        return True
