"""Reading a run's curves from mmengine's logs."""

import json

from cornernet_mmdet.training.curves import Curve, read_training_curves

from ..dataset_writers import write_file


def format_records(*records):
    return ''.join(f'{json.dumps(record)}\n' for record in records)


def test_resumed_log_replaces_repeated_steps_and_truncated_line_is_skipped(tmp_path):
    first_log = format_records(dict(step=1, loss=3, det_loss=2, lr=0.1), dict(step=2, loss=9, det_loss=9))
    second_log = format_records(dict(step=2, loss=2, det_loss=1), {'step': 2, 'coco/bbox_mAP': 0.5})
    write_file(tmp_path / '20260101_000000/vis_data/scalars.json', first_log + '{"step": 3, "lo')
    write_file(tmp_path / '20260102_000000/vis_data/scalars.json', second_log)
    curves = read_training_curves(tmp_path)
    assert curves.losses == [Curve('loss', [1, 2], [3, 2]), Curve('det_loss', [1, 2], [2, 1])]
    assert curves.val_aps == [Curve('AP', [2], [0.5]), Curve('AP50', [], [])]
