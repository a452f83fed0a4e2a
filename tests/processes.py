"""Running the tools in subprocesses, reading their logs, and locating the real datasets."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from .helpers import ROOT

REAL_DATA_ROOT = Path(os.environ.get('CORNERNET_DATA', ROOT.parent / 'shared' / 'data'))
needs_real_data = pytest.mark.skipif(
    not (REAL_DATA_ROOT / 'bccd').is_dir(), reason='set CORNERNET_DATA to the real datasets'
)
BIN_DIRECTORY = Path(sys.executable).parent


def make_environment(**extra):
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = str(probe.getsockname()[1])
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / 'tests/hidden_packages'), os.environ.get('PYTHONPATH')]))
    return os.environ | dict(PYTHON=sys.executable, PYTHONPATH=path, PORT=port, OMP_NUM_THREADS='1') | extra


def run_subprocess(*command, cwd=None, check=True, **extra):
    command = [str(argument) for argument in command]
    process = subprocess.run(
        command, cwd=cwd, env=make_environment(**extra), capture_output=True, text=True, timeout=600
    )
    if check:
        assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process


def read_logged_records(work_dir):
    """Return the records that mmengine wrote for all runs in a work directory, oldest first."""
    files = sorted([*Path(work_dir).glob('*/vis_data/scalars.json'), *Path(work_dir).glob('2*/2*.json')])
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]
