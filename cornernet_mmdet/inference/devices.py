"""Parse the ``device`` argument of ``Detector``, without importing torch."""

import re
from typing import NamedTuple

from ..utils.errors import InputError


class Device(NamedTuple):
    """The equivalent of ``torch.device``."""

    type: str
    device_index: int | None = None

    def __str__(self) -> str:
        return self.type if self.device_index is None else f'{self.type}:{self.device_index}'


def parse_device(device: object) -> Device:
    """Parse a name such as ``'cuda:1'``, a ``torch.device``, or the index of a CUDA device."""
    name = str(device)
    if name.isdecimal():
        return Device('cuda', int(name))
    if match := re.fullmatch(r'(cpu|cuda|mps|xpu)(?::(\d+))?', name):
        return Device(match[1], None if match[2] is None else int(match[2]))
    raise InputError(
        f"device must be 'cpu', 'cuda', 'cuda:N', 'mps', 'xpu', a torch.device or a GPU index >= 0, got {device!r}."
    )
