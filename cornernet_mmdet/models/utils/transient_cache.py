"""The base class for caches that are never copied or saved with a model."""

from typing import Any


class TransientCache:
    """State that can be recomputed. Copying or pickling it yields a new, empty instance."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()
