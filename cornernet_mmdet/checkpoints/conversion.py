"""Convert an external CornerNet's weights to a checkpoint of this package, with a config inferred from their shapes."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..annotations.annotation_table import normalize_class_name
from ..config_files import load_shipped_config
from ..data import LabelledImages
from ..data.config_overrides import apply_dataset_overrides
from ..utils.errors import InputError, format_items
from .checkpoint_io import CheckpointDict, get_class_names
from .class_count import has_unused_classes
from .external import ExternalCheckpoint, parse_external_checkpoint
from .finetune import truncate_classes
from .migrations import SPLIT_VERSION_KEY
from .model_builder import build_meta_model

#: The key in ``meta`` that names the implementation whose weights were converted.
ORIGIN_KEY = 'converted_from'
#: The origin of weights that this package trained.
NATIVE_ORIGIN = 'cornernet_mmdet'
_TOP_LEFT_PREFIX = 'bbox_head.stacks.0.top_left.'


def convert_external_checkpoint(content: CheckpointDict, classes: Sequence[str] | None = None) -> CheckpointDict:
    """Return ``content`` with this package's state-dict keys, a config text and class names.

    Args:
        content: A checkpoint of the authors' or MMDetection's CornerNet.
        classes: The class names, in place of those that ``content`` stores.

    Raises:
        InputError: With a message that does not name the file.
    """
    file_keys = format_items(list(content['state_dict']))
    external = parse_external_checkpoint(content)
    if external is None:
        raise InputError(f'Unknown weight layout: unexpected keys {file_keys}.')
    try:
        architecture = _infer_architecture(external.weights)
    except KeyError as missing_key:
        raise InputError(f'Unknown weight layout: missing keys {missing_key}. The file has {file_keys}.') from None
    cfg = load_shipped_config('cornernet_hg104')
    cfg.merge_from_dict(dict(model=architecture))
    cfg.merge_from_dict(dict(model=dict(data_preprocessor=external.preprocessor_args, test_cfg=external.test_cfg)))
    model = build_meta_model(cfg.model)
    weights = _complete_state_dict(external, model.state_dict())
    cfg.class_names = class_names = _choose_class_names(content, classes, cfg.model.bbox_head.num_classes)
    apply_dataset_overrides(cfg)
    meta = {
        'cfg': compat.copy_as_literal_config(cfg).pretty_text,
        'dataset_meta': dict(classes=class_names),
        ORIGIN_KEY: external.origin,
        SPLIT_VERSION_KEY: content['meta'][SPLIT_VERSION_KEY],
    }
    return dict(meta=meta, state_dict=truncate_classes(model.bbox_head, weights, len(class_names)))


def _count_modules(weights: dict[str, Tensor], key_template: str) -> int:
    """Count the consecutive indices from 0 for which ``key_template.format(index)`` is a key of ``weights``."""
    return next(index for index in itertools.count() if key_template.format(index) not in weights)


def _infer_architecture(weights: dict[str, Tensor]) -> dict[str, Any]:
    """Return the model settings in which ``weights`` may differ from the paper's. Missing keys raise ``KeyError``."""
    level_prefix = 'backbone.hourglass_modules.0.'
    stage_channels = []
    stage_blocks = []
    while f'{level_prefix}up1.0.conv1.weight' in weights:
        stage_channels.append(len(weights[f'{level_prefix}up1.0.conv1.weight']))
        stage_blocks.append(_count_modules(weights, level_prefix + 'up1.{}.conv1.weight'))
        level_prefix += 'low2.'
    stage_channels.append(len(weights[f'{level_prefix}0.conv1.weight']))
    stage_blocks.append(_count_modules(weights, level_prefix + '{}.conv1.weight'))
    feature_channels = len(weights['backbone.out_convs.0.conv.weight'])
    return dict(
        backbone=dict(
            num_stacks=_count_modules(weights, 'backbone.out_convs.{}.conv.weight'),
            downsample_times=len(stage_channels) - 1,
            stage_channels=stage_channels,
            stage_blocks=stage_blocks,
            feat_channel=feature_channels,
        ),
        bbox_head=dict(
            num_classes=len(weights[f'{_TOP_LEFT_PREFIX}heatmap.out.bias']),
            in_channels=feature_channels,
            in_indices=list(range(_count_modules(weights, 'bbox_head.stacks.{}.top_left.heatmap.out.bias'))),
            feat_channels=len(weights[f'{_TOP_LEFT_PREFIX}heatmap.hidden.conv.bias']),
            pooling=dict(channels=len(weights[f'{_TOP_LEFT_PREFIX}pooling.vertical_conv.conv.weight'])),
            grouping=dict(dimensions=len(weights['bbox_head.stacks.0.grouping.top_left_embedding.out.bias'])),
        ),
    )


def _complete_state_dict(external: ExternalCheckpoint, model_state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the external weights with any missing batch counters, after checking that they match ``model_state``."""
    mismatched_keys = [
        source_key
        for key, source_key in external.source_keys.items()
        if key not in model_state or model_state[key].shape != external.weights[key].shape
    ]
    if mismatched_keys:
        raise InputError(f'Unknown weight layout: unexpected keys or shapes at {format_items(mismatched_keys)}.')
    weights = {key: torch.tensor(0) for key in model_state if key.endswith('num_batches_tracked')} | external.weights
    missing_keys = [key for key in model_state if key not in weights and not key.startswith('data_preprocessor.')]
    if missing_keys:
        raise InputError(f'Unknown weight layout: missing keys {format_items(missing_keys)}.')
    return weights


def _choose_class_names(content: CheckpointDict, user_names: Sequence[str] | None, class_count: int) -> list[str]:
    """Return ``user_names``, else the stored names, else COCO's for 80 classes, else numbered names."""
    if user_names:
        names = [normalize_class_name(name) for name in user_names if name.strip()]
        if len(set(names)) != len(user_names) or len(user_names) != class_count:
            raise InputError(
                f'--classes must have {class_count} distinct names, one for each class of the weights, '
                f'got {format_items(user_names, 10)}.'
            )
        return names
    stored_names = get_class_names(content)
    if stored_names and len(stored_names) <= class_count:
        if len(stored_names) < class_count and not has_unused_classes(content, stored_names, class_count):
            raise InputError(
                f'The checkpoint names {len(stored_names)} classes, and has {class_count}. '
                f'Pass {class_count} names to `cornernet convert --classes`.'
            )
        return stored_names
    coco_names = LabelledImages.METAINFO['classes']
    if class_count == len(coco_names):
        return list(coco_names)
    return [f'class {label}' for label in range(class_count)]
