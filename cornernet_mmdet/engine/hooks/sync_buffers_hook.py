"""Synchronization of the ranks' running statistics before validation."""

from mmengine import dist
from mmengine.hooks import Hook
from mmengine.runner import Runner


class SyncBuffersHook(Hook):
    """Broadcasts the buffers of rank 0 before validation, so that the AP is that of the saved checkpoint."""

    priority = 'LOW'  # after EMAHook has swapped in the averaged weights

    def before_val_epoch(self, runner: Runner) -> None:
        for buffer in runner.model.buffers():
            dist.broadcast(buffer)
