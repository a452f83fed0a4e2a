"""Log messages, progress bars and error reports on stderr. Text is never interpreted as rich markup."""

import importlib.util
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console

from .errors import InputError
from .signals import install_signal_handler, raise_signal_exit

stderr_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False)
_PROGRESS_LINE_SECONDS = 15
# Errors that the user can fix, and that are therefore reported without a traceback.
_USER_ERRORS = (InputError, OSError, FloatingPointError, MemoryError, ModuleNotFoundError)


def escape_unprintable(value: object, encoding: str) -> str:
    """Return ``str(value)`` with backslash escapes for control characters and for those that ``encoding`` lacks."""
    text = ''.join(char if char.isprintable() or char == '\n' else ascii(char)[1:-1] for char in str(value))
    return text.encode(encoding, 'backslashreplace').decode(encoding)


class _ConsoleHandler(logging.Handler):
    """Prints each record above any active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        stderr_console.print(escape_unprintable(self.format(record), stderr_console.encoding))


#: The logger of all commands. It prints to stderr, even if a command is called through the Python API.
logger = logging.getLogger('cornernet_mmdet')
logger.setLevel(logging.INFO)
logger.addHandler(_ConsoleHandler())
logger.propagate = False


def track_progress[Item](items: Sequence[Item], description: str) -> Iterator[Item]:
    """Yield ``items`` under a progress bar or, if stderr is not a terminal, with a line of progress at intervals."""
    if stderr_console.is_terminal:
        from rich import progress

        yield from progress.track(items, description, console=stderr_console, transient=True)
        return
    reporter = ProgressLines(description, len(items))
    for index, item in enumerate(items):
        reporter.update(index)
        yield item


class ProgressLines:
    """Logs how many of ``total_count`` images are finished, at most once in ``_PROGRESS_LINE_SECONDS``."""

    def __init__(self, description: str, total_count: int) -> None:
        self._description = description
        self._total_count = total_count
        self._last_line_time = time.monotonic()

    def update(self, finished_count: int) -> None:
        if time.monotonic() - self._last_line_time >= _PROGRESS_LINE_SECONDS:
            logger.info(f'{self._description}: {finished_count} of {self._total_count}')
            self._last_line_time = time.monotonic()


def _is_small_install() -> bool:
    return importlib.util.find_spec('torch') is None


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Wrap a command-line program: report a user error as one message, and exit with status 1.

    Inside the block, a stop signal raises ``SignalExit``, so that cleanup code runs.
    """
    try:
        with install_signal_handler(raise_signal_exit):
            yield
    except KeyboardInterrupt:
        sys.exit(130)
    except _USER_ERRORS as error:
        # PyTorch prefixes the message of an error from a data loader worker with the worker's traceback.
        message = str(error).rpartition(f'{InputError.__module__}.{InputError.__name__}: ')[2].strip()
        if isinstance(error, ModuleNotFoundError) and _is_small_install():
            message = (
                f'This needs {error.name}, which the small installation lacks. For checkpoints, training and all '
                'else, run `pip install ".[lite]"` in a clone.'
            )
        logger.error(f'Error: {message or type(error).__name__}')
        sys.exit(1)
