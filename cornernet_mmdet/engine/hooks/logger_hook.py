"""A LoggerHook that is safe in a distributed test."""

from mmengine.dist import is_main_process
from mmengine.hooks import LoggerHook
from mmengine.runner import Runner

from ...registry import HOOKS


@HOOKS.register_module()
class MainRankLoggerHook(LoggerHook):
    """Writes the test metrics on rank 0 only.

    Remove when mmengine's hook no longer makes all ranks write the same file at the same time.
    """

    def after_test_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if is_main_process():
            super().after_test_epoch(runner, metrics)
