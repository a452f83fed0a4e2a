"""Saving a checkpoint and exiting on SIGINT, SIGTERM or SIGHUP."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from mmengine import dist
from mmengine.hooks import EMAHook, Hook
from mmengine.runner import Runner

from ... import compat
from ...utils.errors import SignalExit
from ...utils.signals import STOP_SIGNALS, install_signal_handler
from .checkpoint_hook import SafeCheckpointHook

# A launcher forwards each Ctrl-C, so one key press can arrive twice. A signal within this time is such a duplicate.
_DUPLICATE_SIGNAL_SECONDS = 2.0
# NCCL ranks exchange signals and times only at this step interval, because the host then waits for the GPU.
_NCCL_SYNC_INTERVAL_STEPS = 10


def is_sync_step(runner: Runner) -> bool:
    """Return whether the ranks may synchronize signals and timings in the current step."""
    return runner.world_size == 1 or dist.get_backend() != 'nccl' or (runner.iter + 1) % _NCCL_SYNC_INTERVAL_STEPS == 0


class StopHook(Hook):
    """Saves a checkpoint and exits on all ranks after a stop signal.

    It does so after the current batch, or within ``_NCCL_SYNC_INTERVAL_STEPS`` training steps with several NCCL ranks.
    A second Ctrl-C, more than ``_DUPLICATE_SIGNAL_SECONDS`` later, raises ``KeyboardInterrupt``.
    """

    priority = 'LOWEST'

    def __init__(self) -> None:
        self.signal_number = 0
        self.signal_time = 0.0
        self.is_train_loop_active = False
        self.signal_handlers = ExitStack()
        self.launcher_pid = os.getppid() if 'TORCHELASTIC_RUN_ID' in os.environ else None

    def before_train(self, runner: Runner) -> None:
        self.signal_handlers.enter_context(install_signal_handler(self._record_signal))
        self.is_train_loop_active = True

    def restore_signal_handlers(self) -> None:
        """Undo :meth:`before_train`. ``engine.Runner`` calls this, as no hook method runs after an exception."""
        self.signal_handlers.close()
        self.is_train_loop_active = False

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if is_sync_step(runner) and (signal_number := self._all_reduce_signal()):
            self._save_and_exit(runner, signal_number, runner.iter + 1)

    def before_val_epoch(self, runner: Runner) -> None:
        if self.is_train_loop_active and not len(runner.val_dataloader):
            self._stop_validation_if_signaled(runner)

    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if self.is_train_loop_active and (self._get_local_signal() or batch_idx + 1 == len(runner.val_dataloader)):
            self._stop_validation_if_signaled(runner)

    def _stop_validation_if_signaled(self, runner: Runner) -> None:
        """Save and exit if any rank has a signal.

        The ranks may have different batch counts, so each calls this exactly once in a validation: on a signal, or
        after its last batch.
        """
        if signal_number := self._all_reduce_signal():
            for hook in runner.hooks:
                if isinstance(hook, EMAHook):
                    hook.after_val_epoch(runner)  # swaps the trained weights back in
            self._save_and_exit(runner, signal_number, runner.iter)

    def _record_signal(self, signal_number: int, frame: Any) -> None:
        if not self.signal_number:
            self.signal_number = signal_number
            self.signal_time = time.monotonic()
            return
        # Either signal may be the SIGINT, because torchrun forwards the second Ctrl-C as SIGTERM.
        is_ctrl_c = signal.SIGINT in (signal_number, self.signal_number)
        if is_ctrl_c and time.monotonic() > self.signal_time + _DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    def _get_local_signal(self) -> int:
        """Return the number of the signal that this rank received; else SIGTERM if torchrun has exited; else 0."""
        # The ranks outlive a killed torchrun, and would then compete with the resumed job.
        if not self.signal_number and self.launcher_pid not in (None, os.getppid()):
            return signal.SIGTERM
        return self.signal_number

    def _all_reduce_signal(self) -> int:
        signal_number = torch.tensor([int(self._get_local_signal())])
        dist.all_reduce(signal_number, 'max')
        return int(signal_number)

    def _save_and_exit(self, runner: Runner, signal_number: int, completed_steps: int) -> NoReturn:
        for hook in runner.hooks:
            if isinstance(hook, SafeCheckpointHook):
                hook.save_between_steps(runner, completed_steps)
                runner.logger.info(f'Stopped and saved after step {completed_steps}. Continue with --resume.')
        dist.barrier()
        runner.call_hook('after_run')
        raise SignalExit(128 + signal_number)


def init_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Make a data loader worker survive a signal to the entire job, then call the loader's own ``worker_init_fn``."""
    for signal_number in set(STOP_SIGNALS) - {signal.SIGTERM}:
        signal.signal(signal_number, signal.SIG_IGN)
    compat.defer_worker_sigterm()
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
