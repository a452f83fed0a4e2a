"""Checkpoint rotation that leaves a valid checkpoint after a kill or a full disk at any moment."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from ... import compat
from ...checkpoints.integrity import find_archive_error
from ...utils.errors import InputError
from ...utils.fileio import TEMPORARY_FILE_PATTERN, atomic_write
from ..work_dir import LAST_CHECKPOINT_FILE

# The message hub key for the file names of the checkpoints in the rotation, oldest first.
_CHECKPOINT_NAMES_KEY = 'kept_checkpoints'


def _is_valid_checkpoint(file: Path) -> bool:
    return file.is_file() and not find_archive_error(file)


def find_latest_checkpoint(work_dir: Path | str, log_fallback: Callable[[str], Any] | None = None) -> str | None:
    """Return the latest valid checkpoint of a run, or ``None`` if it never saved one.

    Args:
        work_dir: The run's directory. It may have been moved or copied.
        log_fallback: Called with a message if the latest checkpoint is missing or corrupt and an earlier one is used.

    Raises:
        InputError: If the run saved checkpoints, but none of them is valid.
    """
    pointer_file = Path(work_dir, LAST_CHECKPOINT_FILE)
    if not pointer_file.exists():
        return None
    recorded = pointer_file.read_text().strip()
    if '://' in recorded:
        return recorded
    local_path = Path(work_dir, Path(recorded).name)
    # The recorded path may be in the hook's out_dir. But if its directory has a pointer file, it belongs to the run
    # from which work_dir was copied.
    is_in_run_directory = (Path(recorded).parent / LAST_CHECKPOINT_FILE).exists()
    latest = local_path if local_path.is_file() or is_in_run_directory else Path(recorded)
    if _is_valid_checkpoint(latest):
        return str(latest)

    message = f'{pointer_file} names {recorded!r}, which is missing or corrupt'
    candidates = [file for prefix in ('iter', 'epoch') for file in Path(work_dir).glob(f'{prefix}_*.pth')]
    for candidate in reversed(sorted(candidates, key=os.path.getmtime)):
        if _is_valid_checkpoint(candidate):
            if log_fallback is not None:
                log_fallback(f'{message}. Using {candidate.name} instead.')
            return str(candidate)
    raise InputError(f'{message}, and there is no other checkpoint. Remove it to start a new run.')


class SafeCheckpointHook(CheckpointHook):
    """A CheckpointHook that removes an old checkpoint only after the new one is written.

    A checkpoint at a milestone of the learning rate is never removed, so that training can be extended from there.
    The names to remove are read from a checkpoint, which is untrusted, so only checkpoint files in ``out_dir`` are
    removed.
    """

    file_backend: Any

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        default_names = [self.filename_tmpl.format(step) for step in getattr(self, 'keep_ckpt_ids', ())]
        self.checkpoint_names: list[str] = runner.message_hub.get_info(_CHECKPOINT_NAMES_KEY, default_names)
        self.saved_iter = runner.iter
        self._remove_checkpoints(Path(self.out_dir).glob(TEMPORARY_FILE_PATTERN))
        self._remove_oldest_checkpoints()

    def save_between_steps(self, runner: Runner, completed_steps: int, overwrites: bool = False) -> None:
        """Save a checkpoint outside the hook's interval. One for ``completed_steps`` is kept unless ``overwrites``."""
        if overwrites or completed_steps != self.saved_iter:
            name = f'iter_{completed_steps}.pth' if self.by_epoch else self.filename_tmpl.format(completed_steps)
            self._save_and_rotate(runner, name, dict(epoch=runner.epoch, iter=completed_steps))

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, Any]) -> None:
        is_permanent = step in self._list_milestones(runner)
        self._save_and_rotate(runner, self.filename_tmpl.format(step), meta, is_permanent)

    def _list_milestones(self, runner: Runner) -> list[int]:
        """Return the epochs or steps, in this hook's unit, after which a scheduler drops the learning rate."""
        schedulers = runner.param_schedulers if isinstance(runner.param_schedulers, list) else []
        return [
            scheduler.begin + milestone
            for scheduler in schedulers
            if scheduler.by_epoch == self.by_epoch
            for milestone in getattr(scheduler, 'milestones', ())
        ]

    def _save_and_rotate(self, runner: Runner, name: str, meta: dict[str, Any], is_permanent: bool = False) -> None:
        # The checkpoint stores the list before old files are removed. Otherwise a kill in between would orphan them.
        self.checkpoint_names = [old_name for old_name in self.checkpoint_names if old_name != name]
        if not is_permanent:
            self.checkpoint_names.append(name)
        runner.message_hub.update_info(_CHECKPOINT_NAMES_KEY, self.checkpoint_names)
        options = dict(save_optimizer=self.save_optimizer, save_param_scheduler=self.save_param_scheduler, **self.args)
        runner.save_checkpoint(
            self.out_dir, name, self.file_client_args, meta=meta, backend_args=self.backend_args, **options
        )
        self.last_ckpt = self.file_backend.join_path(self.out_dir, name)
        self.saved_iter = meta['iter']
        runner.message_hub.update_info('last_ckpt', self.last_ckpt)
        if is_main_process():
            with atomic_write(Path(runner.work_dir, LAST_CHECKPOINT_FILE)) as temporary_path:
                temporary_path.write_text(self.last_ckpt)
        self._remove_oldest_checkpoints()

    def _save_best_checkpoint(self, runner: Runner, metrics: dict[str, float]) -> None:
        # save_best='auto' uses the first metric. With ``classwise`` that would be one class's AP, so mAP goes first.
        metrics = dict(sorted(metrics.items(), key=lambda item: not item[0].endswith('mAP')))
        with compat.defer_checkpoint_removal(self) as previous_paths:
            super()._save_best_checkpoint(runner, metrics)
        best_paths = [getattr(self, 'best_ckpt_path', None), *getattr(self, 'best_ckpt_path_dict', {}).values()]
        outdated_names = {Path(path).name for path in previous_paths} - {Path(path).name for path in best_paths if path}
        self._remove_checkpoints(name for name in outdated_names if name.startswith('best_'))

    def _remove_oldest_checkpoints(self) -> None:
        if self.max_keep_ckpts > 0:
            self._remove_checkpoints(self.checkpoint_names[: -self.max_keep_ckpts])
            self.checkpoint_names = self.checkpoint_names[-self.max_keep_ckpts :]

    def _remove_checkpoints(self, paths: Iterable[Path | str]) -> None:
        if not is_main_process():
            return
        for path in list(paths):
            local_path = self.file_backend.join_path(self.out_dir, Path(path).name)
            if local_path.endswith(Path(self.filename_tmpl).suffix) and self.file_backend.isfile(local_path):
                self.file_backend.remove(local_path)
