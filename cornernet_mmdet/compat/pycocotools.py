"""Workarounds for pycocotools."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def redirect_pycocotools_output(log: Callable[[str], None]) -> Iterator[None]:
    """Pass each line that pycocotools would print to ``log``. Remove when pycocotools uses ``logging``."""
    from pycocotools import coco, cocoeval

    def log_values(*values: object) -> None:
        log(' '.join(map(str, values)))

    namespaces = [vars(coco), vars(cocoeval)]
    for namespace in namespaces:
        namespace['print'] = log_values
    try:
        yield
    finally:
        for namespace in namespaces:
            del namespace['print']
