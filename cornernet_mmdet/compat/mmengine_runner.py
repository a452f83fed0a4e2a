"""Workarounds for the process-wide state of mmengine's Runner: its device, default scope and singletons."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .patching import patch_attribute


@contextmanager
def allow_cpu_ranks(dist_cfg: dict[str, Any]) -> Iterator[None]:
    """Let mmengine's launchers start gloo ranks if there is no GPU. ``dist_cfg`` is modified in place.

    Remove when ``mmengine.dist.init_dist`` no longer calls ``torch.cuda.set_device`` unconditionally.
    """
    import torch

    if torch.cuda.is_available():
        yield
        return
    dist_cfg['backend'] = 'gloo'
    with patch_attribute(torch.cuda, 'set_device', lambda device: None):
        yield


@contextmanager
def force_cpu_device() -> Iterator[None]:
    """Make a Runner use the CPU. mmengine selects the device on import; remove when a Runner accepts a device."""
    from mmengine.device import utils

    with patch_attribute(utils, 'DEVICE', 'cpu'):
        yield


@contextmanager
def preserve_default_scope() -> Iterator[None]:
    """Restore the current default scope on exit. Remove when a Runner no longer sets it for the whole process."""
    from mmengine.registry import DefaultScope

    with patch_attribute(DefaultScope, '_instance_dict', DefaultScope._instance_dict.copy()):
        yield


def close_runner(runner: Any) -> None:
    """Close a finished Runner's log files, and unregister the singletons through which a later run would reach them.

    Remove when a Runner owns its logger, message hub and visualizer.
    """
    runner.visualizer.close()
    for handler in list(runner.logger.handlers):
        runner.logger.removeHandler(handler)
        handler.close()
    for singleton in (runner.logger, runner.message_hub, runner.visualizer):
        for base_class in type(singleton).__mro__:
            getattr(base_class, '_instance_dict', {}).pop(singleton.instance_name, None)
