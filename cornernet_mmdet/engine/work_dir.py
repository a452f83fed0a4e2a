"""The directory of a run: its lock and its saved config."""

import itertools
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from mmengine.config import Config

from .. import compat
from ..checkpoints.config_parser import list_config_keys
from ..checkpoints.migrations import CONFIG_VERSION, CONFIG_VERSION_KEY, is_saved_config, migrate_config
from ..utils.fileio import RUN_CONFIG_FILE, RUN_LOCK_FILE, atomic_write, lock_output_directory
from ..utils.ownership import FileConflictError, claim_file

#: The file in a work directory that holds the path of the latest checkpoint.
LAST_CHECKPOINT_FILE = 'last_checkpoint'
# The config key under which ``cornernet train`` stores its options.
_REQUEST_KEY = 'request'


class WorkDir:
    """The directory to which a run writes, whether ``cornernet train`` or ``tools/train.py`` started it.

    Hold :meth:`lock` while saving a config and while training. No saved config contains ``work_dir`` or ``resume``, so
    that a copy of it starts a new run.
    """

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        #: The config of ``cornernet train``.
        self.config_file = self.path / RUN_CONFIG_FILE

    def lock(self) -> AbstractContextManager[None]:
        """Return a context manager that creates the directory and locks it. The lock is not reentrant.

        Raises:
            InputError: On entry, if another run holds the lock.
        """
        return lock_output_directory(self.path / RUN_LOCK_FILE, 'training')

    def has_checkpoint(self) -> bool:
        return (self.path / LAST_CHECKPOINT_FILE).exists()

    def has_command_run(self) -> bool:
        """Return whether the directory holds a checkpoint of a run that ``cornernet train`` started."""
        return self.has_checkpoint() and _REQUEST_KEY in _read_config_keys(self.config_file)

    def save_command_config(self, cfg: Config) -> None:
        """Save the config of ``cornernet train`` as :attr:`config_file`.

        A file that already has the same values is not rewritten, which preserves the user's comments.
        """
        cfg = _copy_for_saving(cfg)
        if self.config_file.exists():
            saved_cfg = Config.fromfile(self.config_file)
            migrate_config(saved_cfg)
            if saved_cfg.to_dict() == cfg.to_dict():
                return
        with atomic_write(self.config_file) as temporary_path:
            cfg.dump(temporary_path)

    def save_runner_config(self, cfg: Config, default_name: str) -> None:
        """Save a Runner's config under the name of its source file, or as ``default_name`` if it has none.

        An existing file is replaced only if this method wrote it and it is not the source of ``cfg``.
        """

        def is_replaceable(file: Path) -> bool:
            keys = _read_config_keys(file)
            is_source = cfg.filename and Path(cfg.filename).exists() and file.samefile(cfg.filename)
            return is_saved_config(keys) and _REQUEST_KEY not in keys and not is_source

        saved_cfg = _copy_for_saving(cfg)
        saved_cfg.pop(_REQUEST_KEY, None)
        if cfg.get('resume') is True:  # load_from is then the checkpoint to resume, not the initial weights
            saved_cfg.pop('load_from', None)
        path = self.path / Path(cfg.filename or default_name).name
        with suppress(FileConflictError), atomic_write(path, claim_file(path, is_replaceable)) as temporary_path:
            saved_cfg.dump(temporary_path)


def _read_config_keys(file: Path) -> list[str]:
    """Return a config file's top-level keys without executing it. A missing or invalid file has none."""
    try:
        return list_config_keys(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []


def _copy_for_saving(cfg: Config) -> Config:
    cfg = compat.copy_as_literal_config(cfg)
    for key in ('work_dir', 'resume'):
        cfg.pop(key, None)
    cfg[CONFIG_VERSION_KEY] = CONFIG_VERSION
    return cfg


def get_default_work_dir(cfg: Config) -> Path:
    """Return ``work_dirs/<name of the config file>``."""
    return Path('work_dirs', Path(cfg.filename or 'run').stem)


def assign_work_dir(cfg: Config, resume: bool) -> None:
    """Set ``work_dir`` in a config that a run saved, so that only a resumed run uses a directory with a checkpoint.

    Any other config is left unchanged.

    Args:
        cfg: A config that was loaded from a file and migrated.
        resume: Whether the command line asks to resume.
    """
    if not is_saved_config(cfg):
        return
    resume = resume or bool(cfg.get('resume'))
    file = Path(cfg.filename)
    is_original = file.name == RUN_CONFIG_FILE or list(file.parent.glob('*.py')) == [file]
    if resume and is_original and WorkDir(file.parent).has_checkpoint():
        cfg.work_dir = str(file.parent)
    elif not cfg.get('work_dir') or (WorkDir(cfg.work_dir).has_checkpoint() and not resume):
        cfg.work_dir = str(_choose_numbered_directory(get_default_work_dir(cfg), resume))


def _choose_numbered_directory(base: Path, resume: bool) -> Path:
    """Return the first of ``base``, ``base_2``, ... without a checkpoint or, to resume, the one before it."""
    latest = None
    candidate = base
    suffixes = itertools.count(2)
    while WorkDir(candidate).has_checkpoint():
        latest = candidate
        candidate = Path(f'{base}_{next(suffixes)}')
    return latest if resume and latest else candidate
