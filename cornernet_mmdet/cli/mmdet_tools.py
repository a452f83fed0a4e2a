"""Run the train and test scripts, or one of MMDetection's analysis tools.

MMDetection's tools cannot be run directly with mmcv-lite, because they import the compiled ops before this package.
"""

import argparse
import importlib
import runpy
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

from .. import compat
from ..utils.errors import InputError
from ..utils.logging import handle_cli_errors

# The modules in ``scripts`` that replace MMDetection's tools of the same name.
_REPLACED_SCRIPTS = ('train', 'test')


def _extract_cfg_options(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the arguments without ``--cfg-options``, and the value of that option."""
    from mmengine.config import DictAction

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument('--cfg-options', nargs='+', action=DictAction, default={})
    args, remaining_arguments = parser.parse_known_args(arguments)
    return remaining_arguments, args.cfg_options


def _find_mmdet_tool(name: str) -> Path:
    root = Path(str(files('mmdet')), '.mim', 'tools')
    directories = (root / 'analysis_tools', root / 'misc', root)
    paths = {path.stem: path for directory in directories for path in directory.glob('*.py')}
    if name not in paths:
        raise InputError(f'mmdet has no tool {name!r}. Its tools are {", ".join(sorted(paths))}.')
    return paths[name]


def _run_mmdet_tool(name: str, arguments: list[str]) -> None:
    """Run an analysis tool. These tools build no Runner first, so ``data_root`` and ``size`` are applied here."""
    from ..checkpoints.migrations import migrate_config
    from ..data.config_overrides import apply_dataset_overrides
    from ..data.size_config import apply_size

    path = str(_find_mmdet_tool(name))
    # The tool itself would merge the options after update_config, which is too late for data_root.
    arguments, cfg_options = _extract_cfg_options(arguments)

    def update_config(cfg: Any) -> None:
        migrate_config(cfg, reset_resume=True)
        cfg.merge_from_dict(cfg_options)
        if 'model' in cfg:
            apply_dataset_overrides(cfg)
            apply_size(cfg)
        if name == 'browse_dataset':
            compat.unwrap_repeat_dataset(cfg.train_dataloader)

    with compat.patch_script_environment([path, *arguments], update_config):
        runpy.run_path(path, run_name='__main__')


def run_script(name: str, arguments: list[str]) -> None:
    """Run ``train``, ``test`` or MMDetection's tool ``<name>.py`` in this process."""
    if name in _REPLACED_SCRIPTS:
        importlib.import_module(f'.scripts.{name}', __package__).main(arguments)
    else:
        _run_mmdet_tool(name, arguments)


def main(name: str) -> None:
    """Run a script as the main program, with ``sys.argv``. This is the entry point of ``tools/<name>.py``."""
    compat.keep_freed_memory()
    with handle_cli_errors():
        run_script(name, sys.argv[1:])
