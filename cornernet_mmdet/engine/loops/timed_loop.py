"""A training loop that ends after a given wall-clock time, with its learning rate schedule complete."""

import time
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from mmengine import dist
from mmengine.hooks import Hook, ParamSchedulerHook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from ...registry import HOOKS, LOOPS
from ...spec import Tiling
from ...tiling.pyramid import count_tile_pixels
from ...utils.errors import InputError
from ..hooks.checkpoint_hook import SafeCheckpointHook
from ..hooks.stop_hook import is_sync_step
from .replay import ReplaySchedule
from .train_loops import StepLoop

#: The message hub key for the ``time.time()`` at which the command started, if that was before the Runner was built.
START_TIME_KEY = 'command_started'
#: The backbone trains only if ``frozen_steps`` take at most this fraction of the run. Otherwise the many cheap steps
#: with a frozen backbone gain more.
MAX_FROZEN_FRACTION = 0.4
_STATE_KEY = 'clock'
# Intermediate validations run only while all validations together take at most this fraction of the time.
_MAX_VALIDATION_FRACTION = 0.07
# Time is reserved for the final validation if it needs at most this fraction of the time remaining at the start.
_MAX_RESERVED_FRACTION = 0.85
# The fraction of the time for estimating the validation time, and the limits on the batches of that estimate.
_PROBE_FRACTION = 0.02
_MIN_PROBE_BATCHES = 3
_MAX_PROBE_BATCHES = 16
# With replay, the progress at which the window is frozen.
_NEW_VIEW_FRACTION = 0.55
# Reserved for saving, writing best.pth, the plots and the report, and exiting.
_SHUTDOWN_SECONDS = 4.0
# The run saves a checkpoint after each of this many equal stages, and validates then if the time allows.
_STAGE_COUNT = 5
_MIN_STEPS = 10
_UNREACHABLE_INTERVAL = 2**62


class _TimedState(TypedDict):
    """The state of a :class:`TimedLoop`. Checkpoints store it, so the keys must not change."""

    progress: float  # the completed fraction of the schedule
    ticks: int  # the number of scheduler steps so far
    spent: float  # the elapsed seconds
    validations: int  # the number of intermediate validations so far
    reserves_validation: NotRequired[bool]  # whether the steps end early enough for the final validation
    window: NotRequired[int]  # the replay window size, once it is frozen
    unfreezes: NotRequired[bool]  # whether the backbone trains, once frozen_steps have passed
    replay_end: NotRequired[int]  # the index of the first sample after the backbone was unfrozen


@torch.no_grad()
def estimate_validation_seconds(runner: Runner, timeout: float) -> float:
    """Estimate this rank's validation time, by timing random batches for about ``timeout`` seconds."""
    loader = runner.val_dataloader
    batch_size = loader.batch_sampler.batch_size
    generator = np.random.default_rng(0)
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    tiling = getattr(model, 'tiling', None)
    runner.model.eval()
    durations: list[float] = []
    for batch_index in range(1 + min(len(loader), _MAX_PROBE_BATCHES)):
        if batch_index > _MIN_PROBE_BATCHES and sum(durations) > timeout:
            break
        start_time = time.monotonic()
        indices = generator.integers(len(loader.dataset), size=batch_size).tolist()
        batch = loader.collate_fn([loader.dataset[index] for index in indices])
        load_seconds = time.monotonic() - start_time
        work_ratio = _crop_to_one_tile(batch, tiling) if tiling else 1
        runner.model.val_step(batch)
        durations.append(load_seconds + work_ratio * (time.monotonic() - start_time - load_seconds))
    runner.model.train()
    return float(np.mean(durations[1:])) * len(loader)  # the first batch also builds the fused copy of the model


def _crop_to_one_tile(batch: dict[str, Any], tiling: Tiling) -> float:
    """Crop a val batch in place, because a whole photo may take minutes. Return the factor that this saves."""
    side = int(tiling.image_tile_side)
    full_pixel_count = sum(count_tile_pixels(image.shape[1:], tiling) for image in batch['inputs'])
    batch['inputs'] = [image[:, :side, :side] for image in batch['inputs']]
    for image, sample in zip(batch['inputs'], batch['data_samples'], strict=True):
        sample.set_metainfo(dict(ori_shape=tuple(image.shape[1:])))
    return full_pixel_count / sum(count_tile_pixels(image.shape[1:], tiling) for image in batch['inputs'])


def _broadcast_values(*values: float) -> list[float]:
    """Return the ``values`` of rank 0. The ranks' clocks differ, but all ranks must take the same steps."""
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.broadcast(tensor)
    return tensor.tolist()


class _ValidationTimerHook(Hook):
    """Sets ``TimedLoop.val_seconds``: to an estimate before the first step, then to each validation's duration."""

    priority = 'VERY_LOW'

    def before_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        if runner.val_loop is not None and loop.progress < 1:
            loop.reserve_validation_time(estimate_validation_seconds(runner, _PROBE_FRACTION * loop.total_seconds))

    def before_val(self, runner: Runner) -> None:
        self.start_time = time.monotonic()

    def after_val(self, runner: Runner) -> None:
        runner.train_loop.val_seconds = time.monotonic() - self.start_time


@HOOKS.register_module()
class TimedSchedulerHook(ParamSchedulerHook):
    """Steps the schedulers in proportion to the progress of a :class:`TimedLoop`, and once per step in other loops."""

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        loop = runner.train_loop
        step_count = loop.advance_schedule() if isinstance(loop, TimedLoop) else 1
        for _ in range(step_count):
            super().after_train_iter(runner, batch_idx, data_batch, outputs)


@LOOPS.register_module()
class TimedLoop(StepLoop):
    """Ends after ``minutes``, including the final validation. A resumed run has the time that remained when it saved.

    Every validation uses the entire val split. If that alone would take most of the time, the training steps get all
    of ``minutes``. The backbone stays frozen if ``frozen_steps`` take more than ``MAX_FROZEN_FRACTION`` of the time.

    Args:
        runner: The Runner that owns the loop.
        dataloader: The training data loader, or its config.
        minutes: The wall-clock duration of the run.
        max_iters: The number of steps for which ``param_scheduler`` is written. They are spread over the duration.
        val_interval: The number of steps between validations. By default, the loop validates when the time allows.
        kwargs: The remaining arguments of :class:`StepLoop`.
    """

    _max_iters: int

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        minutes: float,
        max_iters: int,
        val_interval: int | None = None,
        **kwargs: Any,
    ) -> None:
        if any(type(hook) is ParamSchedulerHook for hook in runner.hooks):
            raise InputError(
                "TimedLoop cannot use mmengine's ParamSchedulerHook. Use cornernet_mmdet.engine.Runner, or set "
                "default_hooks.param_scheduler.type='cornernet_mmdet.TimedSchedulerHook'."
            )
        super().__init__(runner, dataloader, max_iters=max_iters, **kwargs)
        runner.register_hook(_ValidationTimerHook())
        self.total_seconds = 60 * minutes
        self.schedule_length = max_iters
        self.fixed_val_interval = val_interval
        self.val_seconds = 0.0
        self.start_time = runner.message_hub.get_info(START_TIME_KEY, time.time())
        self.state = _TimedState(progress=0.0, ticks=0, spent=0.0, validations=0)
        self.is_val_due = False

    @property
    def progress(self) -> float:
        """The completed fraction of the schedule."""
        return self.state['progress']

    @property
    def remaining_seconds(self) -> float:
        return max(self.total_seconds - self.state['spent'], 0)

    def advance_schedule(self) -> int:
        """Return the number of scheduler steps that the progress requires, and count them as taken."""
        step_count = max(int(self.progress * self.schedule_length) - self.state['ticks'], 0)
        self.state['ticks'] += step_count
        return step_count

    def reserve_validation_time(self, val_seconds: float) -> None:
        """End the steps ``val_seconds`` early, if that lets the run finish in time."""
        self.val_seconds = val_seconds
        self.last_update_time = time.time()
        available_seconds = self.total_seconds - (self.last_update_time - self.start_time) - _SHUTDOWN_SECONDS
        # A resumed run keeps the decision that was made at its start.
        self.state.setdefault('reserves_validation', val_seconds <= _MAX_RESERVED_FRACTION * available_seconds)

    def _configure_replay(self, replay: ReplaySchedule) -> None:
        replay.window_size = self.state.get('window', replay.window_size)
        replay.end_index = self.state.get('replay_end')

    def _should_unfreeze(self) -> bool:
        if self.iter < self.frozen_steps:
            return False
        unfreezes = self.state.setdefault('unfreezes', self.progress <= MAX_FROZEN_FRACTION)
        if unfreezes and self.replay:
            self.replay.end_index = self.state.setdefault('replay_end', self.replay.sample_count)
        return unfreezes

    def run(self) -> Any:
        runner = self.runner
        self.state = runner.message_hub.get_info(_STATE_KEY, self.state)
        runner.message_hub.update_info(_STATE_KEY, self.state)  # checkpoints store the message hub
        self.start_time -= self.state['spent']
        self.last_update_time = time.time()
        self.last_update_iter = self.iter
        is_finished = self.progress == 1
        self.is_val_due = is_finished
        self._max_iters = self.iter if is_finished else self.iter + self.schedule_length
        # Otherwise the wrapper would end its gradient accumulation at max_iters.
        runner.optim_wrapper.initialize_count_status(runner.model, self.iter, -1)
        return super().run()

    def run_iter(self, data_batch: Any) -> None:
        previous_stage = int(self.progress * _STAGE_COUNT)
        if is_sync_step(self.runner):
            self._update_progress()
        super().run_iter(data_batch)
        is_new_stage = previous_stage < int(self.progress * _STAGE_COUNT) < _STAGE_COUNT
        if self.fixed_val_interval:
            self.is_val_due = self.iter % self.fixed_val_interval == 0
        else:
            self.is_val_due = is_new_stage and self._has_time_to_validate()
        if self.is_val_due:
            self.state['validations'] += 1
        if is_new_stage:
            for hook in self.runner.hooks:
                if isinstance(hook, SafeCheckpointHook):
                    hook.save_between_steps(self.runner, self.iter)

    def _has_time_to_validate(self) -> bool:
        # The validations so far, this one, and the final one.
        total_val_seconds = (self.state['validations'] + 2) * self.val_seconds
        return _broadcast_values(total_val_seconds <= _MAX_VALIDATION_FRACTION * self.total_seconds)[0] > 0

    def _update_progress(self) -> None:
        """Advance the progress by the fraction of the remaining time that the steps since the last update took."""
        now = time.time()
        elapsed_seconds = now - self.last_update_time
        step_count = self.iter - self.last_update_iter
        self.last_update_time = now
        self.last_update_iter = self.iter
        self.state['spent'] = now - self.start_time
        if not step_count:
            return

        reserved_seconds = self.val_seconds if self.state.get('reserves_validation') else 0
        remaining_seconds = max(self.remaining_seconds - reserved_seconds - _SHUTDOWN_SECONDS, 0)
        increment = (1 - self.progress) * elapsed_seconds / (elapsed_seconds + remaining_seconds + 1e-9)
        progress = min(self.progress + min(increment, step_count / _MIN_STEPS), 1)
        if remaining_seconds < elapsed_seconds and self.iter + 1 >= _MIN_STEPS:
            progress = 1
        remaining_steps = remaining_seconds / (elapsed_seconds / step_count + 1e-9)
        progress, remaining_steps = _broadcast_values(progress, remaining_steps)
        self.state['progress'] = progress

        if progress == 1:
            self._max_iters = self.iter + 1
        else:  # an estimate for the log, which must not be reached before the next update
            self._max_iters = self.iter + max(round(remaining_steps), 2 * _MIN_STEPS)
        if self.replay and progress >= _NEW_VIEW_FRACTION and self.replay.end_index is None:
            self.replay.freeze_window()
            self.state['window'] = self.replay.window_size

    def _decide_current_val_interval(self) -> None:
        self.val_interval = 1 if self.is_val_due else _UNREACHABLE_INTERVAL
