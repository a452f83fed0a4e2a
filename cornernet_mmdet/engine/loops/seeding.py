"""Deterministic seeding of each training step and of its batch.

All randomness of a step derives from the run's seed, the rank and the step index. So a checkpoint needs no generator
state, and the number of loader workers does not affect the result.
"""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmengine.runner import Runner

from .replay import ReplaySchedule

#: The last element of a seed sequence. It gives each consumer an independent stream.
DATA_STREAM, MODEL_STREAM, FLIP_STREAM = range(3)


def seed_generators(*entropy: int) -> int:
    """Seed the global CPU generators of Python, numpy and torch, and return the seed."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return seed


def seed_step(runner: Runner, step: int) -> None:
    """Seed the model's own sampling, such as the verifier's boxes. A CUDA graph reads the seed on each replay."""
    seed = seed_generators(runner.seed, runner.rank, step, MODEL_STREAM)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@dataclass
class _SeededBatch:
    """The dataset indices of a batch. Iterating over them seeds the process that loads the batch."""

    #: Pairs of indices and the seed sequence under which they are loaded.
    groups: list[tuple[list[int], tuple[int, ...]]]

    def __iter__(self) -> Iterator[int]:
        for indices, entropy in self.groups:
            seed_generators(*entropy)
            yield from indices


class SeededBatchSampler:
    """Wraps a batch sampler, and attaches a seed to each batch. It yields nothing until :meth:`seek_to_step`."""

    def __init__(self, runner: Runner, batch_sampler: Any) -> None:
        self.runner = runner
        self.batch_sampler = batch_sampler
        self.initial_seed = runner.seed
        self.sampler: Any = getattr(batch_sampler, 'sampler', None)
        self.batch_size = getattr(batch_sampler, 'batch_size', None)
        self.remaining_batches: Iterable[_SeededBatch] = ()

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[_SeededBatch]:
        yield from self.remaining_batches

    def seek_to_step(self, step: int, skip_count: int, infinite: bool, replay: ReplaySchedule | None = None) -> None:
        """Position the sampler, without loading the batches that it skips.

        Args:
            step: The index of the next step in the run.
            skip_count: The number of batches to skip.
            infinite: Whether to continue with further epochs after the current one.
            replay: The schedule by which views are repeated, if they are.
        """
        if getattr(self.sampler, 'seed', None) == self.initial_seed:  # resuming may have changed the Runner's seed
            self.sampler.seed = self.runner.seed
        batches = self._iterate_all_epochs() if infinite else self._iterate_epoch()
        if replay is not None:
            self.remaining_batches = self._replay_views(itertools.chain.from_iterable(batches), skip_count, replay)
            return
        self.remaining_batches = (
            _SeededBatch([(indices, self._get_entropy(batch_index))])
            for batch_index, indices in enumerate(itertools.islice(batches, skip_count, None), step)
        )

    def _get_entropy(self, index: int) -> tuple[int, ...]:
        return self.runner.seed, self.runner.rank, index, DATA_STREAM

    def _replay_views(self, indices: Iterator[int], skip_count: int, replay: ReplaySchedule) -> Iterator[_SeededBatch]:
        """Yield batches of views. View ``n`` is always the sampler's ``n``-th image under the ``n``-th seed."""
        assert self.batch_size
        image_indices: list[int] = []
        views = replay.iterate_views(skip_count * self.batch_size, self.runner.seed)
        while True:
            batch_views = list(itertools.islice(views, self.batch_size))
            image_indices += itertools.islice(indices, max(max(batch_views) + 1 - len(image_indices), 0))
            yield _SeededBatch([([image_indices[view]], self._get_entropy(view)) for view in batch_views])

    def _iterate_epoch(self) -> Iterator[list[int]]:
        """Yield the batches of one epoch, and pad a short batch with indices of the first batch.

        A short batch could not use the CUDA graphs, and would skew the batch norm statistics.
        """
        first_batch: list[int] = []
        for indices in self.batch_sampler:
            first_batch = first_batch or list(indices)
            pad_count = max((self.batch_size or 0) - len(indices), 0)
            yield [*indices, *itertools.islice(itertools.cycle(first_batch), pad_count)]

    def _iterate_all_epochs(self) -> Iterator[list[int]]:
        for epoch in itertools.count():
            if hasattr(self.sampler, 'set_epoch'):
                self.sampler.set_epoch(epoch)
            yield from self._iterate_epoch()
