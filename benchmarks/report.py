"""Formatting benchmark results and saving them with a description of the hardware."""

import argparse
import json
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cornernet_mmdet import compat

DEFAULT_OUTPUT_DIRECTORY = Path('work_dirs/benchmarks')


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--out', type=Path, default=DEFAULT_OUTPUT_DIRECTORY, help='the directory for the results')


def _get_cpu_model() -> str:
    cpuinfo = Path('/proc/cpuinfo')
    if cpuinfo.exists() and (match := re.search(r'model name\s*: (.+)', cpuinfo.read_text())):
        return match[1]
    return platform.processor()


def _describe_hardware() -> str:
    cpu_features = [torch.backends.cpu.get_cpu_capability()]
    if compat.has_bf16(torch.device('cpu')):
        cpu_features.append('bf16')
    description = f'{os.cpu_count()} cores of {_get_cpu_model()} ({", ".join(cpu_features)})'
    if torch.cuda.is_available():
        description = f'{torch.cuda.get_device_name()} with {description}'
    return f'{description}, torch {torch.__version__}'


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table."""
    return '\n'.join('| ' + ' | '.join(row) + ' |' for row in [header, ['---'] * len(header), *rows])


def save_results(stem: Path, results: Any, markdown: str) -> None:
    """Write ``results`` to ``stem.json`` and ``markdown`` to ``stem.md``."""
    hardware = _describe_hardware()
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix('.json').write_text(json.dumps(dict(hardware=hardware, results=results), indent=1))
    stem.with_suffix('.md').write_text(f'Measured on {hardware}.\n\n{markdown}\n')
