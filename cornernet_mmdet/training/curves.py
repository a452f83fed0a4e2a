"""Read a run's loss and AP curves from mmengine's logs, for the PNG plots and for the report."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

# The legend name of each logged AP metric.
_AP_NAMES = {'coco/bbox_mAP': 'AP', 'coco/bbox_mAP_50': 'AP50'}


class Curve(NamedTuple):
    """The logged values of one scalar."""

    name: str
    steps: list[float]
    values: list[float]


class TrainingCurves(NamedTuple):
    losses: list[Curve]
    val_aps: list[Curve]  # from 0 to 1


def _read_log_records(run_directory: Path) -> list[dict[str, float]]:
    """Return the records of all logs in step order. For a step that a resumed run repeated, the later record wins."""
    records = {}
    for file in sorted(run_directory.glob('*/vis_data/scalars.json')):
        for line in file.read_text().splitlines():
            with contextlib.suppress(json.JSONDecodeError):  # a killed process may leave a truncated line
                record = json.loads(line)
                is_train_record = 'loss' in record
                records[record['step'], is_train_record] = record
    return [records[key] for key in sorted(records)]


def _extract_curve(records: list[dict[str, float]], key: str, name: str) -> Curve:
    records = [record for record in records if key in record]
    return Curve(name, [record['step'] for record in records], [record[key] for record in records])


def read_training_curves(run_directory: Path) -> TrainingCurves:
    records = _read_log_records(run_directory)
    loss_keys = dict.fromkeys(key for record in records for key in record if key.endswith('loss'))
    return TrainingCurves(
        losses=[_extract_curve(records, key, key) for key in loss_keys],
        val_aps=[_extract_curve(records, key, name) for key, name in _AP_NAMES.items()],
    )
