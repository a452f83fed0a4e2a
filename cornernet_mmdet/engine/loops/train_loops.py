"""Subclasses of mmengine's training loops that resume exactly at the step of a checkpoint."""

import itertools
import math
import random
from contextlib import ExitStack
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch.utils.data import DataLoader

from ... import compat
from ...data.flip_config import has_horizontal_flip
from ...data.size_config import get_crop_size
from ...models import DinoV2
from ...registry import LOOPS
from ...utils.errors import InputError
from .replay import ReplaySchedule, flip_batch_randomly
from .seeding import FLIP_STREAM, SeededBatchSampler, seed_generators, seed_step

# Limits on the crops from which a frozen backbone estimates how its features change under a horizontal flip.
_MAX_FLIP_EXAMPLES = 12
_MAX_FLIP_EXAMPLE_PIXELS = 800_000
# The message hub key for the current epoch and the index of its first step.
_EPOCH_START_KEY = 'epoch_start'


class _PaddedBatchIterator(itertools.chain[Any]):
    """Placeholders, followed by the batches. On resuming, mmengine's loop discards one item for each completed step."""

    def skip_iter(self, count: int) -> None:
        """Discard ``count`` items. The fork onedl-mmengine calls this instead of ``next``."""
        for _ in range(count):
            next(self)


class _PendingValidationHook(Hook):
    """Runs the validation that was due at the resumed step, because a checkpoint is written before its validation."""

    priority = 'LOWEST'

    def before_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        completed, total = loop.get_position()
        loop._decide_current_val_interval()
        if runner.val_loop is None or not completed or completed < loop.val_begin:
            return
        if completed % loop.val_interval == 0 or completed == total:
            runner.val_loop.run()


def _build_seeded_loader(runner: Runner, dataloader: Any) -> DataLoader[Any]:
    loader = runner.build_dataloader(dataloader, runner.seed, runner._randomness_cfg.get('diff_rank_seed', False))
    batch_sampler = SeededBatchSampler(runner, loader.batch_sampler)
    if not len(loader):
        raise InputError(
            f'train_dataloader has no batch: len(dataset)={len(loader.dataset)}, '
            f'batch_size={batch_sampler.batch_size} and world_size={runner.world_size}.'
        )
    compat.replace_batch_sampler(loader, batch_sampler)
    return loader


class EpochLoop(EpochBasedTrainLoop):
    """An ``EpochBasedTrainLoop`` that can also resume in the middle of an epoch."""

    def __init__(self, runner: Runner, dataloader: Any, **kwargs: Any) -> None:
        super().__init__(runner, _build_seeded_loader(runner, dataloader), **kwargs)
        runner.register_hook(_PendingValidationHook())

    def _get_epoch_start(self) -> int:
        """Return the index of the current epoch's first step."""
        epoch, step = self.runner.message_hub.get_info(_EPOCH_START_KEY, (None, None))
        return step if epoch == self.epoch else self.iter

    def get_position(self) -> tuple[int, int]:
        """Return the number of completed epochs, or 0 in the middle of an epoch, and ``max_epochs``."""
        is_between_epochs = self._get_epoch_start() == self.iter
        return self.epoch if is_between_epochs else 0, self.max_epochs

    def run_epoch(self) -> None:
        epoch_start = self._get_epoch_start()
        self.runner.message_hub.update_info(_EPOCH_START_KEY, (self.epoch, epoch_start))
        self.dataloader.batch_sampler.seek_to_step(self.iter, self.iter - epoch_start, infinite=False)
        super().run_epoch()

    def run_iter(self, idx: int, data_batch: Any) -> None:
        seed_step(self.runner, self.iter)
        super().run_iter(self.iter - self._get_epoch_start(), data_batch)


@LOOPS.register_module()
class StepLoop(IterBasedTrainLoop):
    """An ``IterBasedTrainLoop`` that resumes without loading the batches of the completed steps.

    Args:
        runner: The Runner that owns the loop.
        dataloader: The training data loader, or its config.
        replay: ``dict(repeats=..., megapixels=...)``: the mean number of uses of each view (see
            :class:`ReplaySchedule`), and the total area of the cached crops. It takes effect only on a CPU, while the
            backbone is frozen, and with ``RandomScaledCrop`` in the pipeline.
        frozen_steps: The number of steps for which a ``DinoV2`` with ``frozen=False`` is frozen nonetheless, so that
            the gradients of an untrained head cannot damage it.
        kwargs: The remaining arguments of ``IterBasedTrainLoop``.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        replay: dict[str, int] | None = None,
        frozen_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        if not isinstance(frozen_steps, int) or frozen_steps < 0:
            raise InputError(f'train_cfg.frozen_steps must be an integer of at least 0, got {frozen_steps!r}.')
        super().__init__(runner, _build_seeded_loader(runner, dataloader), **kwargs)
        runner.register_hook(_PendingValidationHook())
        self.freezable_modules = [module for module in runner.model.modules() if isinstance(module, DinoV2)]
        self.frozen_steps = math.inf if all(module.frozen for module in self.freezable_modules) else frozen_steps
        self._frozen_stage = ExitStack()
        is_on_cpu = next(runner.model.parameters()).is_cpu
        can_replay = self.freezable_modules and self.frozen_steps and is_on_cpu
        self.replay: ReplaySchedule | None = None
        self.flips_batches = False
        if replay and can_replay and (crop_size := get_crop_size(runner.cfg)):
            self.replay = ReplaySchedule(replay['repeats'], math.ceil(replay['megapixels'] * 1e6 / crop_size**2))
            self.flips_batches = has_horizontal_flip(runner.cfg)

    def get_position(self) -> tuple[int, int]:
        """Return the number of completed steps, and ``max_iters``."""
        return self.iter, self.max_iters

    def _configure_replay(self, replay: ReplaySchedule) -> None:
        sample_count = min(self.frozen_steps, self.max_iters) * self.dataloader.batch_sampler.batch_size
        replay.fit_to_run(sample_count, len(self.dataloader.dataset) / self.runner.world_size)
        if self.frozen_steps < self.max_iters:
            replay.end_index = sample_count

    def _should_unfreeze(self) -> bool:
        return self.iter >= self.frozen_steps

    def _sample_flip_examples(self) -> torch.Tensor:
        """Return normalized crops, ``Tensor[B, 3, H, W]``. They depend only on the seed, not on the current step."""
        seed_generators(self.runner.seed, FLIP_STREAM)
        dataset = self.dataloader.dataset
        crop_area = (get_crop_size(self.runner.cfg) or 1) ** 2
        count = min(math.ceil(_MAX_FLIP_EXAMPLE_PIXELS / crop_area), _MAX_FLIP_EXAMPLES)
        batch = self.dataloader.collate_fn([dataset[random.randrange(len(dataset))] for _ in range(count)])
        return getattr(self.runner.model, 'module', self.runner.model).data_preprocessor(batch, True)['inputs']

    def run(self) -> Any:
        flip_examples = self._sample_flip_examples() if self.flips_batches else None
        if self.replay:
            self._configure_replay(self.replay)
        self.dataloader.batch_sampler.seek_to_step(self.iter, self.iter, infinite=True, replay=self.replay)
        self.dataloader_iterator = _PaddedBatchIterator(itertools.repeat(None, self.iter), iter(self.dataloader))
        with self._frozen_stage:
            for module in self.freezable_modules:
                cache_capacity = self.replay.capacity if self.replay else 0
                self._frozen_stage.enter_context(module.freeze_transformer(cache_capacity, flip_examples))
            return super().run()

    def run_iter(self, data_batch: Any) -> None:
        if self._should_unfreeze():
            self._frozen_stage.close()
        seed_step(self.runner, self.iter)
        if self.flips_batches:  # otherwise the trainable layers overfit to the repeated views
            flip_batch_randomly(data_batch)
        super().run_iter(data_batch)
