"""Overlap the stages before and after the model with the model itself, using one background thread for each."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield ``items``, producing the next one while the caller processes the current one. No item may be ``None``."""
    with ThreadPoolExecutor(1, 'reader') as executor:
        next_item = executor.submit(next, items, None)
        while (item := next_item.result()) is not None:
            next_item = executor.submit(next, items, None)
            yield item


def map_in_background[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield ``function(item)`` for each item, computing it while the next item is produced.

    If ``items`` raises an exception or is interrupted by a signal, the pending results are yielded first.
    """
    with ThreadPoolExecutor(1, 'writer') as executor:
        pending: list[Future[Result]] = []
        iterator = iter(items)
        while True:
            try:
                pending.append(executor.submit(function, next(iterator)))
            except BaseException as error:
                yield from (future.result() for future in pending)
                if isinstance(error, StopIteration):
                    return
                raise
            if len(pending) > 1:
                yield pending.pop(0).result()
