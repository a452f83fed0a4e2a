"""Write ``best.pth``, the result of a finished run."""

import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..annotations.data_profile import compute_data_profile
from ..annotations.dataset_reader import DatasetReader
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.migrations import migrate_profile
from ..engine.hooks.checkpoint_hook import find_latest_checkpoint
from ..engine.hooks.spec_hook import VALIDATION_KEY
from ..evaluation.evaluator import evaluate_split
from ..inference.backends.pytorch import TorchBackend
from ..inference.detector import Detector
from ..utils.errors import InputError
from ..utils.logging import logger

BEST_FILE = 'best.pth'
# The names that CheckpointHook's save_best uses. A copy of the user's, such as best_so_far.pth, does not match.
_SAVE_BEST_PATTERN = re.compile(r'best_coco_\w+_(iter|epoch)_\d+\.pth')


def _list_save_best_files(run_directory: Path) -> list[Path]:
    """Return the files that ``save_best`` wrote, oldest first."""
    paths = [path for path in run_directory.iterdir() if _SAVE_BEST_PATTERN.fullmatch(path.name)]
    return sorted(paths, key=lambda path: path.stat().st_mtime)


def _read_matching_checkpoint(path: Path, state_dict: dict[str, Tensor]) -> Checkpoint | None:
    """Return the checkpoint at ``path`` if it is readable and its weights equal ``state_dict``."""
    try:
        checkpoint = Checkpoint.read(path)
    except InputError:
        return None
    stored_weights = checkpoint.content['state_dict']
    if stored_weights.keys() != state_dict.keys():
        return None
    return checkpoint if all(stored_weights[key].equal(weight) for key, weight in state_dict.items()) else None


def _rename_to_backup(best_path: Path) -> None:
    candidates = (best_path.with_name(f'best_earlier_{index}.pth') for index in itertools.count(1))
    backup_path = best_path.rename(next(path for path in candidates if not path.exists()))
    logger.warning(f'{best_path} contained different weights, and was renamed to {backup_path}.')


def write_best_checkpoint(run_directory: Path, reader: DatasetReader, device: str) -> dict[str, Any]:
    """Write ``best.pth``, with the weights of the best val AP and the score threshold of the best F1.

    It replaces the files that ``save_best`` wrote, and has no optimizer state.

    Returns:
        The validation metrics of these weights, with the keys of ``cornernet evaluate --json``.
    """
    best_path = run_directory / BEST_FILE
    save_best_paths = _list_save_best_files(run_directory)
    if save_best_paths:
        checkpoint = Checkpoint.read(save_best_paths[-1])
    elif best_path.exists():  # a finished run was resumed
        checkpoint = Checkpoint.read(best_path)
    else:  # the config has no save_best
        checkpoint = Checkpoint.read(str(find_latest_checkpoint(run_directory)))
    spec = migrate_profile(checkpoint.spec, lambda: compute_data_profile(reader.read_split('train')))
    metrics = checkpoint.content['meta'].get(VALIDATION_KEY)
    if not metrics or metrics['AP'] < 0:  # AP is negative if a timed run validated only on images without objects
        metrics = evaluate_split(Detector(TorchBackend(checkpoint.build().to(device), spec)), reader.read_split('val'))

    score_thr = metrics['best_score_thr'] or None
    if best_path.exists():
        if existing_checkpoint := _read_matching_checkpoint(best_path, checkpoint.content['state_dict']):
            # Resuming a finished run keeps its threshold, even if the data has changed.
            score_thr = existing_checkpoint.spec.score_thr or score_thr
        else:
            _rename_to_backup(best_path)
    checkpoint.spec = replace(spec, score_thr=score_thr)
    checkpoint.write_weights(best_path)
    for path in save_best_paths:
        path.unlink()
    return metrics
