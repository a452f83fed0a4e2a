"""Run a saved config in this process, or in one process per GPU. Each of those ranks executes this module."""

import json
import os
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

from mmengine.config import Config
from rich.progress import Progress

from .. import compat
from ..engine.hooks.checkpoint_hook import find_latest_checkpoint
from ..engine.loops.timed_loop import START_TIME_KEY
from ..utils.errors import InputError
from ..utils.logging import handle_cli_errors, stderr_console
from ..utils.user_modules import import_user_module, imported_sources
from .hooks.preflight_hook import PreflightHook
from .hooks.progress_hook import ProgressHook
from .hooks.report_data_hook import ReportDataHook
from .run_logging import open_runner
from .torchrun import run_ranks

# The errors that mmengine and torch raise for an invalid config value.
_CONFIG_ERRORS = (TypeError, KeyError, ValueError, AssertionError, RuntimeError)


class SetupError(InputError):
    """The user's settings or data stopped a run before it completed its first step."""


def _is_customized(cfg: Config) -> bool:
    """Return whether ``--set`` or a config file may have changed the preset in arbitrary ways."""
    request = cfg.get('request', {})
    return bool(request.get('set')) or str(request.get('model')).endswith('.py')


def _train_in_process(config_file: Path, launcher: str, start_time: float, force_cpu: bool = False) -> None:
    """Train in the directory of ``config_file``, from its latest checkpoint if there is one."""
    run_directory = config_file.parent
    cfg = Config.fromfile(config_file)
    # mmengine shares one logger and one visualizer among all runs of the same name in a process.
    run_name = f'run_{uuid.uuid4().hex}'
    cfg.update(launcher=launcher, resume='auto', work_dir=str(run_directory), experiment_name=run_name)
    cfg.visualizer.name = run_name
    is_customized = _is_customized(cfg)
    is_main_rank = os.environ.get('RANK', '0') == '0'
    has_progress_bar = is_main_rank and stderr_console.is_terminal
    progress_bar = Progress(console=stderr_console, redirect_stdout=False, disable=not has_progress_bar)
    progress_hook = ProgressHook(progress_bar)
    with ExitStack() as stack:
        if force_cpu:
            stack.enter_context(compat.force_cpu_device())
        try:
            runner = stack.enter_context(open_runner(cfg))
            runner.message_hub.update_info(START_TIME_KEY, start_time, resumed=False)
            if is_main_rank:
                runner.register_hook(progress_hook)
                runner.register_hook(ReportDataHook())
                if is_customized and not find_latest_checkpoint(run_directory):
                    runner.register_hook(PreflightHook())
            with progress_bar:
                runner.run_training()
        except _CONFIG_ERRORS as error:
            if progress_hook.has_completed_step:
                raise
            if isinstance(error, InputError):
                raise SetupError(str(error)) from error
            if is_customized:
                raise SetupError(f'The run cannot start with these settings: {error}') from error
            raise


def launch_training(config_file: Path, gpu_count: int, start_time: float) -> None:
    """Train in this process, or in one process per GPU if there are several.

    Args:
        config_file: The saved config in the run directory. The caller holds that directory's lock.
        gpu_count: The number of GPUs; 0 trains on the CPU.
        start_time: The ``time.time()`` from which a timed run counts.
    """
    if gpu_count <= 1:
        _train_in_process(config_file, 'none', start_time, force_cpu=gpu_count == 0)
        return
    imports_json = json.dumps(dict(path=sys.path, sources=imported_sources))
    rank_command = ['-m', __name__, str(config_file), str(start_time), imports_json]
    run_ranks(['--standalone', '--local-addr=127.0.0.1', f'--nproc-per-node={gpu_count}', *rank_command])


def _run_rank(config_file: str, start_time: str, imports_json: str) -> None:
    """Train as one rank of :func:`launch_training`, with the parent's ``sys.path`` and ``--import`` modules."""
    parent_imports = json.loads(imports_json)
    sys.path[:] = parent_imports['path']
    for source in parent_imports['sources']:
        import_user_module(source)
    _train_in_process(Path(config_file), 'pytorch', float(start_time))


if __name__ == '__main__':
    with handle_cli_errors():
        _run_rank(*sys.argv[1:])
