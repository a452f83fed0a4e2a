"""Class sets that differ between the train, val and test splits and the model."""

import json

import pytest
import torch
from mmdet.registry import METRICS

from cornernet_mmdet import evaluate
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.data import LabelledImages
from cornernet_mmdet.data.config_overrides import apply_dataset_overrides
from cornernet_mmdet.training.config_builder import build_training_config
from cornernet_mmdet.training.options import TrainOptions
from cornernet_mmdet.utils.errors import InputError

from ..dataset_writers import make_coco_dict, write_file, write_images
from ..helpers import load_config
from ..runs import invoke_cli
from ..stored import FORMAT_1

BOX = (4, 4, 40, 40)


def write_dataset(root, **classes_by_split):
    """Write one image per split, with one box per class. Each annotation file declares only its split's classes."""
    for split, names in classes_by_split.items():
        images = {f'{split}.jpg': ((64, 64), [(name, *BOX) for name in names])}
        write_images(root / split, images)
        write_file(root / f'annotations/{split}.json', json.dumps(make_coco_dict(images, names)))
    return root


def load_labels(dataset_config):
    dataset = LabelledImages(**{key: value for key, value in dataset_config.items() if key != 'type'})
    return [instance['bbox_label'] for instance in dataset.get_data_info(0)['instances']]


@pytest.mark.parametrize('split', ['val', 'test'])
def test_check_reports_class_missing_from_train(split, tmp_path):
    write_dataset(tmp_path, **dict(train=['disc', 'box'], val=['disc']) | {split: ['disc', 'bird']})
    result = invoke_cli('check', tmp_path)
    assert result.exit_code == 0
    assert f"The {split} split has 1 box of 'bird', which train lacks" in result.stdout


@pytest.mark.parametrize('dataset_count', [1, 2])
def test_training_ignores_val_class_missing_from_train(dataset_count, tmp_path):
    roots = [write_dataset(tmp_path / 'a', train=['disc', 'box'], val=['disc', 'bird'])]
    roots += [write_dataset(tmp_path / 'b', train=['disc'], val=['fish'])]
    cfg = build_training_config(DatasetReader(roots[:dataset_count]), TrainOptions('tiny', gpus=0))
    assert cfg.val_dataloader.dataset.metainfo.classes == ['box', 'disc']
    assert load_labels(cfg.val_dataloader.dataset) == [1]


@pytest.mark.parametrize('split', ['val', 'test'])
def test_test_dataloader_reports_unscored_class(split, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr('cornernet_mmdet.data.dataset.print_log', lambda message, *_: messages.append(message))
    write_dataset(tmp_path, train=['disc', 'box'], val=['disc', 'bird'], test=['bird', 'disc'])
    cfg = load_config('cornernet_tiny', data_root=str(tmp_path))
    cfg.test_dataloader.dataset.split = split
    apply_dataset_overrides(cfg)
    assert load_labels(cfg.test_dataloader.dataset) == [1]
    assert "The model has no class 'bird', so those objects are not scored." in messages


def test_val_without_any_train_class_is_refused(tmp_path):
    result = invoke_cli('check', write_dataset(tmp_path, train=['disc'], val=['bird']))
    assert result.exit_code == 1
    assert "has only the classes 'bird'" in result.stderr


def test_class_names_may_include_val_only_class_but_no_unknown_name(tmp_path):
    write_dataset(tmp_path, train=['disc', 'box'], val=['disc', 'bird'])
    assert load_labels(dict(data_root=str(tmp_path), metainfo=dict(classes=['bird', 'disc']))) == [1]
    with pytest.raises(InputError, match=r"'box', which class_names lacks, and has no 'bxo'"):
        load_labels(dict(data_root=str(tmp_path), metainfo=dict(classes=['bxo', 'disc'])))


def test_evaluate_scores_classes_shared_by_model_and_data(tmp_path, capsys):
    summary = evaluate(FORMAT_1, write_dataset(tmp_path / 'data', val=['disc', 'bird']))
    assert list(summary['classes']) == ['disc']
    assert "no class 'bird'" in capsys.readouterr().err


def test_metric_scores_classes_shared_by_model_and_ann_file(tmp_path):
    ann_file = write_dataset(tmp_path, val=['bird', 'Disc']) / 'annotations/val.json'
    metric_options = dict(ann_file=str(ann_file), outfile_prefix=str(tmp_path / 'result'))
    metric = METRICS.build(dict(type='cornernet_mmdet.CocoMetric', **metric_options))
    predictions = dict(bboxes=torch.tensor([BOX, BOX]).float(), scores=torch.ones(2), labels=torch.tensor([0, 1]))
    samples = [dict(img_id=0, ori_shape=(64, 64), pred_instances=predictions)]
    metric.dataset_meta = dict(classes=['disc', 'box'])
    metric.process({}, samples)
    assert metric.evaluate(1)['coco/bbox_mAP'] == 1
    assert [box['category_id'] for box in json.loads((tmp_path / 'result.bbox.json').read_text())] == [1, 3]
    metric.dataset_meta = dict(classes=['cat', 'dog'])
    metric.process({}, samples)
    with pytest.raises(InputError, match="expected at least one of 'cat', 'dog'"):
        metric.evaluate(1)
