"""Send the messages of mmengine and pycocotools, and the warnings of libraries, to a run's log file.

``sys.stdout`` and the warning filters are not modified, so the user's code can print and warn as usual.
"""

import logging
import site
import sys
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import MMLogger

from .. import compat
from ..engine import Runner


class _FileLoggingRunner(Runner):
    """A Runner whose logger writes to the log file, and repeats only errors on standard error."""

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        run_logger = super().build_logger(*args, **kwargs)
        for handler in list(run_logger.handlers):
            if not isinstance(handler, logging.FileHandler):
                run_logger.removeHandler(handler)
        error_handler = logging.StreamHandler(sys.stderr)
        error_handler.setLevel(logging.ERROR)
        run_logger.addHandler(error_handler)
        return run_logger


@contextmanager
def _collect_startup_records() -> Iterator[list[logging.LogRecord]]:
    """Collect what mmengine logs before a Runner has built its logger, which it would print on standard output."""
    # mmengine logs to the most recently created MMLogger.
    startup_logger = MMLogger.get_instance(f'startup_{uuid.uuid4().hex}')
    handler = BufferingHandler(capacity=sys.maxsize)
    handler.setLevel(logging.INFO)
    startup_logger.handlers = [handler]
    try:
        yield handler.buffer
    finally:
        del MMLogger._instance_dict[startup_logger.instance_name]


def _is_library_file(filename: str) -> bool:
    """Return whether a source file belongs to this package or to an installed one."""
    directories = [str(Path(__file__).parents[1]), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(filename).is_relative_to(directory) for directory in directories)


@contextmanager
def _log_library_warnings() -> Iterator[None]:
    """Write the warnings that are attributed to a library to mmengine's current logger. Show all others as usual."""
    original_showwarning = warnings.showwarning

    def dispatch_warning(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, *args: Any, **kwargs: Any
    ) -> None:
        if _is_library_file(filename):
            MMLogger.get_current_instance().warning(f'{filename}:{lineno}: {category.__name__}: {message}')
        else:
            original_showwarning(message, category, filename, lineno, *args, **kwargs)

    warnings.showwarning = dispatch_warning
    try:
        yield
    finally:
        warnings.showwarning = original_showwarning


def _log_info(message: str) -> None:
    MMLogger.get_current_instance().info(message)


@contextmanager
def open_runner(cfg: Config) -> Iterator[Runner]:
    """Build a Runner that logs to its log file only. On exit, close that file and the Runner's visualizer."""
    with (
        _collect_startup_records() as startup_records,
        _log_library_warnings(),
        compat.redirect_pycocotools_output(_log_info),
    ):
        runner = _FileLoggingRunner.from_cfg(cfg)
        try:
            for record in startup_records:
                runner.logger.handle(record)
            yield runner
        finally:
            compat.close_runner(runner)
