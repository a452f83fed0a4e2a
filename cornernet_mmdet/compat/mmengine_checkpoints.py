"""Workarounds for how mmengine loads and removes checkpoints."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from .patching import get_scoped_patch, patch_attribute

if TYPE_CHECKING:
    from torch import nn

#: True while mmengine loads weights with ``strict=False``, where a tensor of the wrong shape is only logged.
is_loading_leniently = ContextVar('is_loading_leniently', default=False)


def register_safe_globals(torch: Any) -> None:
    """Allow the types that mmengine pickles under ``weights_only=True``. Remove when it stores only plain data."""
    import numpy as np
    from mmengine.logging import HistoryBuffer

    def get_history_statistic(owner: object, name: str) -> Callable[..., Any]:
        """Replace ``getattr``, with which a pickled ``HistoryBuffer`` refers to its methods."""
        if owner is not HistoryBuffer or name not in ('min', 'max', 'current', 'mean'):
            raise ValueError(f'The checkpoint looks up the attribute {name!r}, which safe loading does not allow.')
        return getattr(HistoryBuffer, name)

    numpy_constructors = {'_reconstruct': np.empty(0).__reduce__()[0], 'scalar': np.float64(0).__reduce__()[0]}
    safe_globals: list[Any] = [HistoryBuffer, np.ndarray, np.dtype]
    safe_globals += {type(np.dtype(code)) for code in '?' + np.typecodes['AllInteger'] + np.typecodes['Float']}
    safe_globals += [(get_history_statistic, f'{module}.getattr') for module in ('builtins', '__builtin__')]
    for core_module in ('core', '_core'):  # numpy 1 and numpy 2
        for name, constructor in numpy_constructors.items():
            safe_globals.append((constructor, f'numpy.{core_module}.multiarray.{name}'))
    torch.serialization.add_safe_globals(safe_globals)


def force_weights_only() -> AbstractContextManager[None]:
    """Make ``torch.load`` safe in this thread, regardless of its ``weights_only`` argument and of the environment.

    Remove when mmengine passes ``weights_only=True``. It now unpickles any object in a checkpoint from a URL.
    """
    import torch

    from .legacy_torch_format import load_safely

    patch = get_scoped_patch(torch, 'load')
    return patch.use_wrapper(lambda load, _instance, args, kwargs: load_safely(load, *args, **kwargs))


def track_lenient_loading(checkpoint_module: Any) -> None:
    """Make mmengine's ``load_state_dict`` set ``is_loading_leniently``.

    Remove when ``init_detector`` rejects weights of the wrong shape.
    """
    load_state_dict = checkpoint_module.load_state_dict

    @functools.wraps(load_state_dict)
    def load_and_track(module: Any, state_dict: Any, strict: bool = False, logger: Any = None) -> None:
        token = is_loading_leniently.set(not strict)
        try:
            load_state_dict(module, state_dict, strict, logger)
        finally:
            is_loading_leniently.reset(token)

    checkpoint_module.load_state_dict = load_and_track


def load_into_model(model: 'nn.Module', checkpoint: dict[str, Any], **options: Any) -> None:
    """Load an already read checkpoint as mmengine does. Remove when ``_load_checkpoint_to_model`` is public."""
    from mmengine.runner.checkpoint import _load_checkpoint_to_model

    checkpoint['meta'].pop('config', None)  # Runner.resume would execute this text
    _load_checkpoint_to_model(model, checkpoint, **options)


class _RemovalRecorder:
    """Wraps a file backend, and appends to ``paths`` instead of removing files."""

    def __init__(self, backend: Any, paths: list[str]) -> None:
        self.backend = backend
        self.remove = paths.append

    def isfile(self, path: str) -> bool:
        return True  # if the work directory was moved, the file exists under another path

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)


@contextmanager
def defer_checkpoint_removal(checkpoint_hook: Any) -> Iterator[list[str]]:
    """Collect the paths that a ``CheckpointHook`` would remove while it saves a new best checkpoint.

    This also stops the hook from rewriting the last checkpoint to add the score, which a resumed run recomputes.
    Remove when mmengine removes the previous best checkpoint only after it has written the new one.
    """
    paths: list[str] = []
    backend = _RemovalRecorder(checkpoint_hook.file_backend, paths)
    with patch_attribute(checkpoint_hook, 'file_backend', backend), patch_attribute(checkpoint_hook, 'last_ckpt', None):
        yield paths
