"""Verification that a resumed run has the same training and validation data as before."""

import hashlib
import os
from typing import Any, NamedTuple

import numpy as np
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...checkpoints import checkpoint_io
from ...checkpoints.migrations import SPLIT_VERSION_KEY
from ...data import LabelledImages
from ...data.config_overrides import get_split_version
from ...utils.errors import InputError
from ...utils.fileio import compute_file_digest

#: The key in a checkpoint's ``meta`` for the digests of its train and val splits.
DATA_DIGESTS_KEY = 'data_digests'
# The name and file size of every image are hashed, but the content of at most this many.
_MAX_HASHED_FILES = 256


class _ImageRecord(NamedTuple):
    file_name: str
    file_size: int
    box_digest: bytes
    path: str


def read_split_version(checkpoint: str) -> int:
    """Return the version of the split rules with which ``checkpoint`` was trained. See ``spec.SPLIT_VERSION``."""
    return checkpoint_io.read_checkpoint(checkpoint)['meta'][SPLIT_VERSION_KEY]


def _list_image_records(dataset: Any) -> list[_ImageRecord]:
    """Return one record for each distinct image, in an order that does not depend on the dataset's location."""
    records = {}
    indices = dataset.list_image_indices() if isinstance(dataset, LabelledImages) else range(len(dataset))
    for index in indices:
        data_info = dataset.get_data_info(index)
        path = data_info['img_path']
        boxes = [[*instance['bbox'], instance['bbox_label']] for instance in data_info.get('instances', ())]
        box_digest = hashlib.sha256(np.array(sorted(boxes), np.float64).round().tobytes()).digest()
        file_size = os.path.getsize(path) if os.path.isfile(path) else 0
        records[path] = _ImageRecord(os.path.basename(path), file_size, box_digest, path)
    return sorted(records.values())


def compute_split_digests(dataset: Any) -> dict[str, Any]:
    """Return the image ``count`` of an mmengine dataset, and the digests of its ``images`` and its ``labels``."""
    while not hasattr(dataset, 'pipeline') and hasattr(dataset, 'dataset'):  # wrappers that only repeat images
        dataset = dataset.dataset
    records = _list_image_records(dataset)
    sampled_records = records[:: len(records) // _MAX_HASHED_FILES + 1]
    content_digests = [compute_file_digest(record.path) for record in sampled_records if record.file_size]
    names_and_sizes = [(record.file_name, record.file_size) for record in records]
    return dict(
        count=len(records),
        images=hashlib.sha256(repr([names_and_sizes, content_digests]).encode()).hexdigest(),
        labels=hashlib.sha256(b''.join(record.box_digest for record in records)).hexdigest(),
    )


class DataDigestHook(Hook):
    """Stores digests of the train and val splits in each checkpoint, and compares them when a run resumes."""

    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.digests: dict[str, dict[str, Any]] = {}
        #: The digests in the checkpoint that is being resumed. The Runner sets them.
        self.expected_digests: dict[str, dict[str, Any]] = {}

    def before_train(self, runner: Runner) -> None:
        if not is_main_process():
            return
        loaders = dict(train=runner.train_dataloader)
        if runner.val_loop is not None:
            loaders['val'] = runner.val_dataloader
        for split, loader in loaders.items():
            if not hasattr(loader.dataset, 'get_data_info'):
                continue
            actual = self.digests[split] = compute_split_digests(loader.dataset)
            expected = self.expected_digests.get(split, actual)
            for key in ('images', 'labels'):
                if actual[key] != expected[key]:
                    raise InputError(
                        f'The run in {runner.work_dir} cannot resume: its {split} split has other {key} than at the '
                        f'start ({actual["count"]} images now, {expected["count"]} then). Use the original dataset, or '
                        'fine-tune its last checkpoint in a new directory, with --weights or load_from.'
                    )

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint['meta'].update({DATA_DIGESTS_KEY: self.digests, SPLIT_VERSION_KEY: get_split_version(runner.cfg)})
