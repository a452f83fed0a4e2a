"""A hook that shows the progress of a run on standard error."""

import time
from datetime import timedelta
from typing import Any

from mmengine.hooks import EarlyStoppingHook, Hook
from rich.progress import Progress

from ...engine.loops.timed_loop import TimedLoop
from ...utils.errors import format_count
from ...utils.logging import ProgressLines, logger, stderr_console

# The number of progress lines in a run, which replace the bar if standard error is not a terminal.
_PROGRESS_LINE_COUNT = 20


def _compute_progress(runner: Any, completed_steps: int) -> float:
    """Return the completed fraction of the run's work, from 0 to 1."""
    loop = runner.train_loop
    if isinstance(loop, TimedLoop):
        return loop.progress
    if replay := getattr(loop, 'replay', None):  # with replay, the early steps are slower than the later ones
        batch_size = loop.dataloader.batch_sampler.batch_size
        return replay.compute_cost(completed_steps * batch_size) / replay.compute_cost(runner.max_iters * batch_size)
    return completed_steps / runner.max_iters


def _count_due_lines(progress: float) -> int:
    return int(_PROGRESS_LINE_COUNT * progress + 1e-9)


def _describe_end(runner: Any) -> str:
    loop = runner.train_loop
    if loop.stop_training:
        for hook in runner.hooks:
            if isinstance(hook, EarlyStoppingHook) and hook.wait_count >= hook.patience:
                return f'{format_count(hook.wait_count, "validation")} gave no better AP (early stopping)'
        return 'a hook stopped it'
    if isinstance(loop, TimedLoop):
        return f'it reached the time limit of {loop.total_seconds / 60:g} minutes'
    return 'it completed the planned steps'


class ProgressHook(Hook):
    """Updates a progress bar, or prints progress lines if there is no terminal, and prints each validation's AP.

    Args:
        progress_bar: The display to add a task to. The caller starts and stops it.
    """

    priority = 'LOW'

    def __init__(self, progress_bar: Progress) -> None:
        self._progress_bar = progress_bar
        self.has_completed_step = False

    def before_train(self, runner: Any) -> None:
        if (fine_tuning_lines := runner.message_hub.get_info('fine_tuning')) is not None:
            for line in fine_tuning_lines:
                logger.info(line)
        elif runner.iter:
            logger.info(f'Resuming after step {runner.iter}')
        self._initial_progress = self._last_progress = _compute_progress(runner, runner.iter)
        self._task_id = self._progress_bar.add_task('Training', total=1)
        self._start_time = time.monotonic()

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.has_completed_step = True
        completed_steps = runner.iter + 1
        progress = _compute_progress(runner, completed_steps)
        self._progress_bar.update(self._task_id, completed=progress)
        if not stderr_console.is_terminal and _count_due_lines(progress) > _count_due_lines(self._last_progress):
            self._print_progress_line(runner, completed_steps, progress)
        self._last_progress = progress

    def before_val_epoch(self, runner: Any) -> None:
        batch_count = len(runner.val_dataloader)
        self._val_task_id = self._progress_bar.add_task('Validating', total=batch_count)
        self._val_lines = ProgressLines('Validating', batch_count)

    def after_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._progress_bar.advance(self._val_task_id)
        if not stderr_console.is_terminal:
            self._val_lines.update(batch_idx + 1)

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        self._progress_bar.remove_task(self._val_task_id)
        logger.info(f'Step {runner.iter}: val AP {metrics.get("coco/bbox_mAP", 0):.1%}')

    def after_train(self, runner: Any) -> None:
        logger.info(f'Training ended after step {runner.iter}, because {_describe_end(runner)}.')

    def _print_progress_line(self, runner: Any, completed_steps: int, progress: float) -> None:
        if isinstance(runner.train_loop, TimedLoop):
            step_text = f'Step {completed_steps}'
            remaining_seconds = runner.train_loop.remaining_seconds
        else:
            step_text = f'Step {completed_steps} of {runner.max_iters}'
            elapsed_seconds = time.monotonic() - self._start_time
            remaining_seconds = elapsed_seconds * (1 - progress) / (progress - self._initial_progress)
        logger.info(f'{step_text}, {timedelta(seconds=round(remaining_seconds))} left')
