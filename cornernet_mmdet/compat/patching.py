"""Temporary replacement of another package's attributes, for the whole process or for one thread."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import wrapt

#: A wrapper in wrapt's convention: ``wrapper(original, instance, args, kwargs)``.
Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set ``owner.name`` to ``value`` within the block, for all threads."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


class ScopedPatch:
    """Redirects one thread's calls of the function or method ``owner.name``. Other threads call the original.

    The first use installs a dispatcher, which stays in place. Create one instance for each patched function.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self._owner = owner
        self._name = name
        self._dispatcher: object = None
        self._install_lock = threading.Lock()
        self._wrapper: ContextVar[Wrapper | None] = ContextVar(name, default=None)

    def use_replacement(self, replacement: Callable[..., Any]) -> AbstractContextManager[None]:
        """Send the current thread's calls to ``replacement``."""
        return self.use_wrapper(lambda _original, _instance, args, kwargs: replacement(*args, **kwargs))

    @contextmanager
    def use_wrapper(self, wrapper: Wrapper) -> Iterator[None]:
        """Send the current thread's calls to ``wrapper``, which also receives the original function."""
        # Checked on every use, because the user's program may have replaced the attribute since the last one.
        if not self._is_installed():
            with self._install_lock:
                if not self._is_installed():
                    self._dispatcher = wrapt.wrap_function_wrapper(self._owner, self._name, self._dispatch_call)
        token = self._wrapper.set(wrapper)
        try:
            yield
        finally:
            self._wrapper.reset(token)

    def _is_installed(self) -> bool:
        return vars(self._owner)[self._name] is self._dispatcher

    def _dispatch_call(self, original: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        wrapper = self._wrapper.get()
        if wrapper is None:
            return original(*args, **kwargs)
        return wrapper(original, instance, args, kwargs)


@functools.cache
def get_scoped_patch(owner: Any, name: str) -> ScopedPatch:
    """Return the shared patch of ``owner.name``, for a function that imports ``owner`` only when it is called."""
    return ScopedPatch(owner, name)
