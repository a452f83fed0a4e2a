"""The options of ``train()`` and ``cornernet train``."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..spec import MAX_TILED_SIZE
from ..utils.errors import InputError
from .overrides import parse_override


@dataclass(frozen=True)
class TrainOptions:
    """The validated arguments of ``train()``, which documents them. A run's config stores them as ``request``.

    ``None`` selects the automatic setting or, when resuming, the value with which the run started. NumPy scalars are
    converted to built-in types, so that they can be written to a config file.
    """

    model: str | None = None
    epochs: int | None = None
    gpus: int | None = None
    batch_size: int | None = None
    weights: str | None = None
    seed: int | None = None
    unlabelled: str | None = None
    size: int | None = None
    lr: float | None = None
    flip: bool | None = None
    tensorboard: bool | None = None
    set: list[str] | None = None  # KEY=VALUE strings
    minutes: float | None = None
    teacher: str | None = None
    teacher_images: str | None = None
    early_stop: int | None = None

    def __post_init__(self) -> None:
        for name, convert in _CONVERTERS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, convert(name, value))
        if self.minutes and self.epochs:
            raise InputError('--minutes and --epochs both set the length of the run. Use only one of them.')

    @property
    def overrides(self) -> dict[str, Any]:
        """The parsed values of ``set`` by dotted key, in a new dict."""
        return dict(map(parse_override, self.set or ()))

    @property
    def has_config_file(self) -> bool:
        """Whether ``model`` is the path of a config file, and not the name of a preset."""
        return str(self.model).endswith('.py')


def _convert_integer(name: str, value: Any, min_value: int, max_value: float = math.inf) -> int:
    if isinstance(value, numbers.Integral) and min_value <= int(value) <= max_value:
        return int(value)
    expected_range = f'from {min_value} to {max_value}' if max_value < math.inf else f'of at least {min_value}'
    raise InputError(f'{name} must be an integer {expected_range}, got {value!r}.')


def _convert_positive_float(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) and 0 < float(value) < math.inf:
        return float(value)
    raise InputError(f'{name} must be a positive number, got {value!r}.')


def _convert_bool(name: str, value: Any) -> bool:
    if value in (True, False):
        return bool(value)
    raise InputError(f'{name} must be True or False, got {value!r}.')


# Each converter takes the name and the value of a field, and raises InputError if the value is invalid.
_CONVERTERS: dict[str, Callable[[str, Any], object]] = dict(
    epochs=partial(_convert_integer, min_value=1),
    early_stop=partial(_convert_integer, min_value=1),
    batch_size=partial(_convert_integer, min_value=1),
    gpus=partial(_convert_integer, min_value=0),
    seed=partial(_convert_integer, min_value=0, max_value=2**32 - 1),
    size=partial(_convert_integer, min_value=32, max_value=MAX_TILED_SIZE),
    flip=_convert_bool,
    lr=_convert_positive_float,
    minutes=_convert_positive_float,
)
