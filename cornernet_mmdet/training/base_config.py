"""Load the config that a new run starts from: a preset's or the user's, with the network of ``--weights`` if set."""

import os
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.migrations import migrate_config
from ..config_files import DEFAULT_PRESET, get_preset_paths
from ..utils.errors import InputError
from .options import TrainOptions
from .provenance import fill_defaults, get_user_value, load_marked_config, mark_as_default, merge_user_values

# The head's arguments that determine its layers. Its other arguments belong to the training recipe.
_HEAD_LAYER_KEYS = (
    'in_indices',
    'num_levels',
    'added_levels',
    'feat_channels',
    'pooling',
    'norm_cfg',
    'context_index',
    'context_channels',
)
# Fine-tuning replaces these groupings by the preset's.
_REPLACED_GROUPINGS = ('.EmbeddingGrouping', '.TripletGrouping')


class BaseConfig(NamedTuple):
    """A config before the options and the automatic settings are applied."""

    cfg: Config  # with its defaults marked; see provenance.py
    checkpoint: Checkpoint | None  # the checkpoint to fine-tune


def load_base_config(options: TrainOptions) -> BaseConfig:
    """Load the config of ``options.model``, or else the preset of ``options.weights``, or else the default preset."""
    if str(options.weights).lower().endswith('.onnx'):
        raise InputError(
            f'--weights cannot fine-tune the ONNX file {options.weights}. Use the checkpoint that it was exported from.'
        )
    checkpoint = Checkpoint.read(options.weights) if options.weights else None
    preset_paths = get_preset_paths()
    model = options.model
    if model and model not in preset_paths:
        cfg = _load_user_config(model)
    else:
        if checkpoint and checkpoint.spec.preset in preset_paths:
            preset = checkpoint.spec.preset
            if model not in (None, preset):
                raise InputError(f'--model is {model}, but {options.weights} has the preset {preset}. Omit --model.')
            model = preset
        cfg = load_marked_config(preset_paths[model or DEFAULT_PRESET])
    if checkpoint:
        _apply_checkpoint_network(cfg, checkpoint)
    return BaseConfig(cfg, checkpoint)


def _load_user_config(path: str) -> Config:
    preset_paths = get_preset_paths()
    if not path.endswith('.py') or not os.path.isfile(path):
        raise InputError(f'--model must be {", ".join(preset_paths)} or a config file, got {path!r}.')
    try:
        cfg = load_marked_config(path)
    except Exception as error:  # a config is the user's program, and may raise anything
        raise InputError(f'{path} cannot be read: {type(error).__name__}: {error}') from error
    if 'preset' not in cfg:
        preset_filenames = ', '.join(file.name for file in preset_paths.values())
        raise InputError(f'{path} has no preset key. It must inherit from one of {preset_filenames}.')
    migrate_config(cfg, reset_resume=True)
    return cfg


def _apply_checkpoint_network(cfg: Config, checkpoint: Checkpoint) -> None:
    """Write the checkpoint's layers, pixel statistics and path into ``cfg``, keeping the user's layer arguments."""
    model = checkpoint.build()  # rejects weights that do not match their spec, before the run starts
    network = mark_as_default(checkpoint.spec.network)
    checkpoint_head = network['bbox_head']
    layer_keys = list(_HEAD_LAYER_KEYS)
    grouping_type = checkpoint_head.get('grouping', {}).get('type', '')
    if grouping_type and not grouping_type.endswith(_REPLACED_GROUPINGS):
        layer_keys.append('grouping')
    head = {key: value for key, value in cfg.model.bbox_head.items() if key not in layer_keys}
    head.update({key: checkpoint_head[key] for key in layer_keys if key in checkpoint_head})
    head['in_channels'] = model.bbox_head.in_channels
    cfg.model.bbox_head = merge_user_values(head, cfg.model.bbox_head)
    for key in ('backbone', 'neck'):
        cfg.model[key] = merge_user_values(network[key] or {}, get_user_value(cfg.model, key) or {}) or None
    preprocessing = checkpoint.spec.preprocessing
    cfg.model.data_preprocessor.update(
        mean=preprocessing.mean, std=preprocessing.std, bgr_to_rgb=preprocessing.bgr_to_rgb
    )
    pyramid = model.bbox_head.pyramid
    has_fpn = 'FPN' in (network['neck'] or {}).get('type', '')
    has_unused_levels = has_fpn and (pyramid.num_levels if pyramid else 1) < len(model.get_feature_shapes())
    fill_defaults(cfg, find_unused_parameters=has_unused_levels)
    cfg.load_from = str(Path(checkpoint.path).absolute())


def get_trained_size(checkpoint: Checkpoint) -> int | None:
    """Return the long side to which ``checkpoint`` resizes images; ``None`` if it has no size or a non-square one."""
    size = checkpoint.spec.preprocessing.size
    return size[0] if size and size[0] == size[1] else None
