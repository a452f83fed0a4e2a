"""Convert out-of-memory errors to messages that name the settings to lower."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc")
# The kernel kills a data loader worker that uses too much memory. A worker that fills /dev/shm gets a bus error.
_KILLED_WORKER_PATTERN = re.compile(r'killed by signal: (Killed|Bus error)|(insufficient|unable to \w+) shared memory')
_HINTS_BY_STAGE = dict(
    train='Lower train_dataloader.batch_size (--batch-size of `cornernet train`), and raise '
    'optim_wrapper.accumulative_counts to keep the effective batch size. '
    'With an hourglass backbone, model.backbone.with_cp=True also saves memory.',
    val='Lower val_dataloader.batch_size or model.data_preprocessor.max_side, or set model.test_cfg.flip=False.',
    test='Lower test_dataloader.batch_size or model.data_preprocessor.max_side, or set model.test_cfg.flip=False.',
    predict='Use smaller images, or run on the CPU by setting CUDA_VISIBLE_DEVICES to an empty string.',
)


@contextmanager
def explain_out_of_memory(get_stage: Callable[[], str] = lambda: 'predict') -> Iterator[None]:
    """Re-raise any out-of-memory error in the block as a ``MemoryError`` with a hint.

    Args:
        get_stage: Returns ``'train'``, ``'val'``, ``'test'`` or ``'predict'``. It is called when the error occurs.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if _KILLED_WORKER_PATTERN.search(str(error)):
            hint = f'A data loader worker was killed. Lower {get_stage()}_dataloader.num_workers, or enlarge /dev/shm.'
        elif isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(str(error)):
            hint = _HINTS_BY_STAGE[get_stage()]
        else:
            raise
        raise MemoryError(f'Out of memory. {hint}') from error
