"""Handle the signals that stop a command: SIGINT (Ctrl-C), SIGTERM and SIGHUP (the terminal was closed)."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from .errors import SignalExit

STOP_SIGNALS = tuple(getattr(signal, name) for name in ('SIGINT', 'SIGTERM', 'SIGHUP') if hasattr(signal, name))


@contextmanager
def install_signal_handler(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install ``handler`` for ``STOP_SIGNALS`` inside the block. Outside the main thread, do nothing.

    A signal that is ignored, as SIGHUP is under ``nohup``, stays ignored.
    """
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in STOP_SIGNALS:
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                previous_handlers[signal_number] = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


def raise_signal_exit(signal_number: int, frame: FrameType | None) -> NoReturn:
    """Handle a signal by unwinding the stack, so that open output files are completed or removed."""
    raise SignalExit(128 + signal_number)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Delay ``STOP_SIGNALS`` until the block exits, and then raise the first one that was received."""
    pending_signals: list[int] = []
    try:
        with install_signal_handler(lambda signal_number, frame: pending_signals.append(signal_number)):
            yield
    finally:
        if pending_signals:
            signal.raise_signal(pending_signals[0])
