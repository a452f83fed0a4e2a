"""Apply a config's top-level data settings to its data loaders, evaluators and head."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..annotations.dataset_reader import DatasetReader
from ..spec import SPLIT_VERSION
from ..utils.config_search import find_configs
from ..utils.errors import InputError
from .dataset import LabelledImages

_SPLITS = ('train', 'val', 'test')


def apply_dataset_overrides(cfg: Config) -> None:
    """Write ``data_root``, ``class_names`` and ``unlabelled`` of ``cfg`` into its data loaders, evaluators and head.

    The three settings are then cleared, so that the saved config is an ordinary MMDetection config. ``data_root`` may
    be a list of datasets. Without ``class_names``, the classes are those of the training split.
    """
    data_root = cfg.get('data_root')
    class_names = cfg.get('class_names')
    unlabelled = cfg.pop('unlabelled', None)
    if not data_root and not class_names and not unlabelled:
        return
    roots = [str(root) for root in _to_list(data_root)]
    datasets = _get_datasets_by_split(cfg)
    if unlabelled:
        for dataset in datasets.values():
            dataset.unlabelled = unlabelled
    if all(dataset.get('data_root') == data_root and 'more_roots' not in dataset for dataset in datasets.values()):
        data_root = None  # it is a variable that the datasets already use, as in MMDetection's configs
    if not data_root and not class_names:
        return
    if class_names:
        class_names = [str(name) for name in _to_list(class_names)]
    else:
        class_names = _read_class_names(roots, next(iter(datasets.values())).get('unlabelled'))

    for split, dataset in datasets.items():
        dataset.metainfo = dict(classes=class_names)
        if data_root:
            _set_dataset_roots(dataset, split, roots)
            _replace_coco_metrics(cfg.get(f'{split}_evaluator', []))
    cfg.model.get('module', cfg.model).bbox_head.num_classes = len(class_names)
    cfg.data_root = cfg.class_names = None


def _to_list(setting: Any) -> list[Any]:
    return list(setting) if isinstance(setting, list | tuple) else [setting]


def _get_datasets_by_split(cfg: Config) -> dict[str, Any]:
    """Return the innermost dataset config of each split that has a data loader."""
    datasets = {}
    for split in _SPLITS:
        if loader := cfg.get(f'{split}_dataloader'):
            if 'datasets' in loader.dataset:
                raise InputError(
                    f'data_root and class_names cannot be applied to the ConcatDataset of {split}_dataloader. '
                    'Configure its member datasets instead.'
                )
            datasets[split] = get_innermost_dataset(loader.dataset)
    return datasets


def _read_class_names(roots: list[str], unlabelled: str | None) -> list[str]:
    """Return the datasets' classes. COCO's classes are put in the order of the published checkpoints."""
    class_names = DatasetReader(roots, unlabelled=unlabelled).get_classes()
    coco_names = LabelledImages.METAINFO['classes']
    return list(coco_names) if set(class_names) == set(coco_names) else class_names


def _set_dataset_roots(dataset: Any, loader_split: str, roots: list[str]) -> None:
    """Make the config ``dataset`` a ``LabelledImages`` that reads ``roots``."""
    if not str(dataset.type).startswith('cornernet_mmdet.'):  # an MMDetection dataset, with COCO's paths
        dataset.pop('ann_file', None)
        dataset.pop('data_prefix', None)
    split = 'train' if loader_split == 'train' else dataset.get('split', 'val')
    first_root, *more_roots = (str(Path(root).expanduser().absolute()) for root in roots)
    dataset.update(type='cornernet_mmdet.LabelledImages', data_root=first_root, split=split)
    if more_roots:
        dataset.more_roots = more_roots
    else:
        dataset.pop('more_roots', None)


def _replace_coco_metrics(evaluators: Any) -> None:
    """Replace each ``CocoMetric`` config by ours, which takes the ground truth from the dataset."""
    for evaluator in _to_list(evaluators):
        if str(evaluator['type']).endswith('CocoMetric'):
            evaluator.update(type='cornernet_mmdet.CocoMetric', ann_file=None)


def get_innermost_dataset(dataset: Any) -> Any:
    """Return the dataset config inside wrappers such as ``RepeatDataset``; in a ``ConcatDataset``, the first one."""
    wrapped_dataset = dataset['datasets'][0] if 'datasets' in dataset else dataset.get('dataset')
    return get_innermost_dataset(wrapped_dataset) if wrapped_dataset else dataset


def _find_package_datasets(loader: Any) -> list[dict[str, Any]]:
    return [dataset for name in ('LabelledImages', 'GeneratedScenes') for dataset in find_configs(loader, name)]


def get_split_version(cfg: Mapping[str, Any]) -> int:
    """Return the ``split_version`` of the training dataset in ``cfg``."""
    datasets = _find_package_datasets(cfg.get('train_dataloader'))
    return next((dataset['split_version'] for dataset in datasets if 'split_version' in dataset), SPLIT_VERSION)


def set_split_version(cfg: Mapping[str, Any], split_version: int) -> None:
    """Set ``split_version`` in each dataset of ``cfg`` that has none."""
    for split in _SPLITS:
        for dataset in _find_package_datasets(cfg.get(f'{split}_dataloader')):
            dataset.setdefault('split_version', split_version)
