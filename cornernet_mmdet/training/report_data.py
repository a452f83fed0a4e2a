"""Temporary files in a run directory, from which the report is built without another pass over the images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..utils.box_predictions import BoxPredictions
from ..utils.fileio import atomic_write

# The wildcard is 'samples', or the step of a validation.
_FILE_PATTERN = '.report.*.npz'


class TrainingSample(NamedTuple):
    """A training image after augmentation."""

    image: NDArray[np.uint8]  # [H, W, 3], BGR
    objects: NDArray[np.floating]  # [M, 5]: x1, y1, x2, y2, label


def _get_path(run_directory: Path | str, name: object) -> Path:
    return Path(run_directory, _FILE_PATTERN.replace('*', str(name)))


def _save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_write(path) as temporary_path:
        np.savez(temporary_path, **arrays)


def save_samples(run_directory: Path | str, samples: Sequence[TrainingSample]) -> None:
    arrays: dict[str, NDArray[np.generic]] = {}
    for index, sample in enumerate(samples):
        arrays[f'image{index}'] = sample.image
        arrays[f'boxes{index}'] = sample.objects
    _save_arrays(_get_path(run_directory, 'samples'), arrays)


def load_samples(run_directory: Path) -> list[TrainingSample]:
    """Return the saved samples, or an empty list if there are none."""
    path = _get_path(run_directory, 'samples')
    if not path.is_file():
        return []
    with np.load(path) as arrays:
        return [TrainingSample(arrays[f'image{index}'], arrays[f'boxes{index}']) for index in range(len(arrays) // 2)]


def save_predictions(run_directory: Path | str, step: int, predictions: Mapping[Any, BoxPredictions]) -> None:
    """Save the ``predictions``, by image id, of the validation after ``step``."""
    arrays: dict[str, Any] = {
        field: np.concatenate([getattr(prediction, field) for prediction in predictions.values()])
        for field in BoxPredictions._fields
    }
    arrays['ids'] = [str(image_id) for image_id in predictions]
    arrays['counts'] = [len(prediction.scores) for prediction in predictions.values()]
    _save_arrays(_get_path(run_directory, step), arrays)


def load_predictions(run_directory: Path, step: int | None) -> dict[str, BoxPredictions]:
    """Return the predictions of the validation after ``step`` by image id, or an empty dict if none were saved."""
    path = _get_path(run_directory, step)
    if not path.is_file():
        return {}
    with np.load(path) as arrays:
        image_offsets = arrays['counts'].cumsum()[:-1]
        fields = [np.split(arrays[field], image_offsets) for field in BoxPredictions._fields]
        return dict(zip(arrays['ids'].tolist(), map(BoxPredictions, *fields), strict=True))


def delete_report_data(run_directory: Path) -> None:
    for path in run_directory.glob(_FILE_PATTERN):
        path.unlink()
