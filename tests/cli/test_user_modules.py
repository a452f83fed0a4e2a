"""The import of user modules with ``cornernet --import``."""

import sys

import pytest

from cornernet_mmdet.training import launcher
from cornernet_mmdet.utils import user_modules
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import write_file


@pytest.fixture(autouse=True)
def isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, 'path', list(sys.path))
    yield
    user_modules.imported_sources.clear()


def write_module(file):
    """Write a module that appends a character to a log file each time it is executed, and return that file."""
    log = file.with_suffix('.log')
    write_file(file, f'with open({str(log)!r}, "a") as log:\n    log.write("x")\n')
    return log


@pytest.mark.parametrize('name', ['trackers', 'json', 'unique_user_module', 'layers.v2'])
def test_file_is_executed_once_and_shadows_no_installed_module(name, tmp_path):
    json_module = sys.modules['json']
    file = tmp_path / 'modules' / f'{name}.py'
    log = write_module(file)
    for _ in range(2):
        user_modules.import_user_module(str(file))
    assert log.read_text() == 'x'
    assert sys.modules['json'] is json_module


def test_module_name_prefers_file_in_working_directory(tmp_path, monkeypatch):
    log = write_module(tmp_path / 'yaml.py')
    monkeypatch.chdir(tmp_path)
    user_modules.import_user_module('yaml')
    assert log.read_text() == 'x'


def test_missing_file_is_reported():
    with pytest.raises(InputError, match=r'--import nowhere/trackers\.py: the file does not exist'):
        user_modules.import_user_module('nowhere/trackers.py')


def test_ranks_import_parent_modules(tmp_path, monkeypatch):
    file = tmp_path / 'rank_module.py'
    log = write_module(file)
    user_modules.import_user_module(str(file))

    def run_one_rank(arguments):
        del sys.modules['rank_module']
        sys.path.remove(str(tmp_path))
        launcher._run_rank(*arguments[-3:])

    monkeypatch.setattr(launcher, 'run_ranks', run_one_rank)
    monkeypatch.setattr(launcher, '_train_in_process', lambda *arguments: None)
    launcher.launch_training(tmp_path / 'config.py', 2, 0)
    assert log.read_text() == 'xx'
