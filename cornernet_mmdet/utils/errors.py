"""The exceptions that end a command without a traceback, and helpers that format messages."""

from collections.abc import Sequence


class InputError(ValueError):
    """A file or setting from the user is invalid. The message names it and the cause."""


class SignalExit(SystemExit):
    """The process is exiting because of a signal. The exit status is 128 plus the signal number."""


def format_items(items: Sequence[object], max_count: int = 3, max_length: int = 300) -> str:
    """Join the ``repr`` of the first ``max_count`` items, each cut to ``max_length``, and count the omitted ones."""
    text = ', '.join(repr(item)[:max_length] for item in items[:max_count])
    if len(items) > max_count:
        text += f' and {len(items) - max_count} more'
    return text


def format_count(count: float, singular: str, plural: str | None = None) -> str:
    """Return ``count`` followed by the singular or plural noun. ``plural`` defaults to ``singular + 's'``."""
    if count == 1:
        return f'1 {singular}'
    return f'{count:.10g} {plural or singular + "s"}'
