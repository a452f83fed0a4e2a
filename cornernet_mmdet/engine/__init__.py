"""The Runner, with its hooks, loops and optimizers."""

from .. import registry as registry  # imported first, so that an unsupported mmcv raises a clear error
from .hooks.early_stopping_hook import EarlyStoppingHook
from .hooks.logger_hook import MainRankLoggerHook
from .hooks.runtime_info_hook import BatchedInfoHook
from .loops.timed_loop import TimedLoop, TimedSchedulerHook
from .loops.train_loops import StepLoop
from .optimizers.muon import Muon
from .optimizers.optim_wrapper import FastOptimWrapperConstructor, GuardedOptimWrapper
from .runner import Runner

__all__ = [
    'BatchedInfoHook',
    'EarlyStoppingHook',
    'FastOptimWrapperConstructor',
    'GuardedOptimWrapper',
    'MainRankLoggerHook',
    'Muon',
    'Runner',
    'StepLoop',
    'TimedLoop',
    'TimedSchedulerHook',
]
