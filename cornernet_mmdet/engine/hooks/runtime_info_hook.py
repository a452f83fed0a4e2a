"""Loss logging and the handling of non-finite steps, without a GPU synchronization in every step."""

import logging
import math
from typing import Any, NamedTuple

import torch
from mmengine.hooks import EMAHook, LoggerHook, RuntimeInfoHook
from mmengine.runner import Runner
from torch import Tensor

from ...registry import HOOKS
from ..optimizers.optim_wrapper import GuardedOptimWrapper

# The number of values retained for each scalar. mmengine would retain a million, and copy them in every step.
_HISTORY_LENGTH = 1000


class _StepRecord(NamedTuple):
    step: int  # 1-based
    image_paths: list[str]
    scalars: dict[str, Tensor]  # still on the device


@HOOKS.register_module()
class BatchedInfoHook(RuntimeInfoHook):
    """Copies the losses of every step to the host, but only when the log is about to be written.

    It also handles the steps that the optimizer wrapper skipped because they were not finite: it logs them, and
    restores the running statistics that they corrupted.

    Args:
        patience: The number of consecutive skipped steps at which the run stops with an error.
    """

    def __init__(self, patience: int = 20) -> None:
        self.patience = patience
        self.consecutive_skips = 0
        self.pending_records: list[_StepRecord] = []

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        self.interval = min((hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)), default=50)
        models = [runner.model, *(hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook))]
        self.buffers = [buffer for model in models for buffer in model.buffers() if buffer.is_floating_point()]
        self.buffer_backups = [buffer.clone() for buffer in self.buffers]

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: dict[str, Any] | None = None
    ) -> None:
        values = dict(outputs or {})
        wrapper = runner.optim_wrapper
        if isinstance(wrapper, GuardedOptimWrapper):
            # Cleared after reading, so that a batch that only accumulates gradients does not log the norm again.
            values['grad_norm'] = wrapper.grad_norm
            wrapper.grad_norm = None
        scalars = {name: torch.as_tensor(value).detach() for name, value in values.items() if value is not None}
        image_paths = [sample.get('img_path', '?') for sample in data_batch['data_samples']]
        self.pending_records.append(_StepRecord(runner.iter + 1, image_paths, scalars))
        is_last_step = self.end_of_epoch(runner.train_dataloader, batch_idx) or self.is_last_train_iter(runner)
        if is_last_step or self.every_n_inner_iters(batch_idx, self.interval):
            self.flush(runner)

    def before_val(self, runner: Runner) -> None:
        self.flush(runner)
        super().before_val(runner)

    def flush(self, runner: Runner) -> None:
        """Log the pending steps and repair the running statistics. Call this before saving a checkpoint."""
        records = self.pending_records
        self.pending_records = []
        for record in records:
            self._log_step(runner, record)
        if not runner.log_processor.custom_cfg:  # a custom config may need the mean over the entire run
            for history in runner.message_hub.log_scalars.values():
                history.max_length = max(_HISTORY_LENGTH, runner.log_processor.window_size)
        if records and self.buffers:
            if torch.nn.utils.get_total_norm(self.buffers, math.inf).isfinite():
                torch._foreach_copy_(self.buffer_backups, self.buffers)
            else:
                torch._foreach_copy_(self.buffers, self.buffer_backups)

    def _log_step(self, runner: Runner, record: _StepRecord) -> None:
        values = {name: scalar.item() for name, scalar in record.scalars.items()}
        non_finite_names = [name for name, value in values.items() if not math.isfinite(value)]
        if non_finite_names == ['grad_norm'] and runner.optim_wrapper.loss_scaler.is_enabled():
            # This is expected: the scaler raises the loss scale until a gradient overflows. The loss is valid.
            message = f'Step {record.step} overflowed fp16, and the loss scale is lowered.'
            self._report_skipped_step(runner, message, logging.INFO)
            del values['grad_norm']
        elif non_finite_names:
            name = non_finite_names[0]
            # Ranks other than 0 log only errors, and a non-finite loss on such a rank must still list its images.
            level = logging.ERROR if runner.rank and name != 'grad_norm' else logging.WARNING
            message = f'Step {record.step} has a non-finite {name}. Its images: {", ".join(record.image_paths)}.'
            self._report_skipped_step(runner, message, level)
            return
        if 'grad_norm' in values or not isinstance(runner.optim_wrapper, GuardedOptimWrapper):
            self.consecutive_skips = 0
        for name, value in values.items():
            runner.message_hub.update_scalar(f'train/{name}', value)

    def _report_skipped_step(self, runner: Runner, message: str, level: int) -> None:
        self.consecutive_skips += 1
        if self.consecutive_skips >= self.patience:
            raise FloatingPointError(
                f'{message} {self.patience} consecutive steps were skipped, without a change of the weights. '
                'Check the images of those steps, or lower optim_wrapper.optimizer.lr.'
            )
        runner.logger.log(level, f'{message} It was skipped.')
