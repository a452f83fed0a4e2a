"""mmengine's early stopping, with a state that survives resuming."""

from typing import Any

from mmengine import hooks
from mmengine.runner import Runner

from ...registry import HOOKS
from .checkpoint_hook import SafeCheckpointHook

# The message hub key for the best score, the validations since then, and the step of the last validation.
_STATE_KEY = 'early_stopping'


@HOOKS.register_module()
class EarlyStoppingHook(hooks.EarlyStoppingHook):
    """Ends a run after ``patience`` validations without a better ``monitor``. A run that it ended stays ended."""

    priority = 95  # after the checkpoint hook, and before a resumed run's first validation
    best_score: float

    def before_train(self, runner: Runner) -> None:
        state = runner.message_hub.get_info(_STATE_KEY, (self.best_score, 0, -1))
        self.best_score, self.wait_count, self._validated_step = state
        if self.wait_count >= self.patience:
            runner.train_loop.stop_training = True

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if runner.iter == self._validated_step:  # a resumed run repeats the validation of its first step
            return
        super().after_val_epoch(runner, metrics)
        self._validated_step = runner.iter
        runner.message_hub.update_info(_STATE_KEY, (self.best_score, self.wait_count, self._validated_step))

    def after_val(self, runner: Runner) -> None:
        if runner.train_loop.stop_training:
            for hook in runner.hooks:
                if isinstance(hook, SafeCheckpointHook):
                    hook.save_between_steps(runner, runner.iter, overwrites=True)
