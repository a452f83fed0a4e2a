"""The ``cornernet`` command: help, version, error output and ``check``."""

import json
import sys

import cornernet_mmdet

from ..dataset_writers import EXAMPLE_DATASET, LAYOUTS, write_file
from ..processes import BIN_DIRECTORY, run_subprocess
from ..runs import invoke_cli


def test_help_does_not_import_torch():
    process = run_subprocess(sys.executable, '-X', 'importtime', BIN_DIRECTORY / 'cornernet', 'train', '--help')
    assert '--epochs' in process.stdout
    module_names = {line.rpartition('|')[2].strip() for line in process.stderr.splitlines()}
    assert 'typer' in module_names
    assert 'torch' not in module_names


def test_input_error_prints_one_line(tmp_path):
    process = run_subprocess(BIN_DIRECTORY / 'cornernet', 'check', tmp_path, check=False)
    assert process.returncode == 1
    assert process.stderr.startswith('Error: Found no labels')
    assert process.stderr.count('\n') == 1


def test_check_prints_counts_as_json_and_table(tmp_path):
    LAYOUTS['yolo'](tmp_path, EXAMPLE_DATASET)
    summary = json.loads(invoke_cli('check', tmp_path, '--json').stdout)
    assert (summary['train']['images'], summary['train']['boxes'], summary['val']['classes']) == (3, 3, {'no': 1})
    assert 'class 猫 & <dog>' in invoke_cli('check', tmp_path).stdout


def test_check_fails_on_unreadable_image(tmp_path):
    LAYOUTS['yolo'](tmp_path, EXAMPLE_DATASET)
    write_file(tmp_path / 'images/val/c.jpg', 'text')
    result = invoke_cli('check', tmp_path)
    assert result.exit_code == 1
    assert 'c.jpg: the image cannot be read' in result.stderr


def test_check_escapes_class_names_on_ascii_terminal(tmp_path):
    LAYOUTS['plain'](tmp_path, EXAMPLE_DATASET)
    for file in tmp_path.glob('annotations/*'):
        write_file(file, file.read_text().replace('"no"', json.dumps('[red]\x1b[2J')))
    stdout = run_subprocess(BIN_DIRECTORY / 'cornernet', 'check', tmp_path, PYTHONIOENCODING='ascii').stdout
    assert r'[red]\x1b[2J' in stdout
    assert r'z\xe8bre' in stdout


def test_version_option_prints_version():
    assert invoke_cli('--version').stdout == f'{cornernet_mmdet.__version__}\n'
