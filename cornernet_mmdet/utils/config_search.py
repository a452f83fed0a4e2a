"""Search nested configs for transforms and datasets, without importing OpenMMLab."""

from collections.abc import Iterator
from typing import Any


def get_type_name(config: dict[str, Any]) -> str:
    """Return the name of the ``type`` of ``config``, which is a class or a string, without a scope prefix."""
    config_type = config.get('type')
    if isinstance(config_type, type):
        return config_type.__name__
    return str(config_type).rpartition('.')[2]


def find_configs(setting: Any, name: str) -> Iterator[dict[str, Any]]:
    """Yield the configs, at any depth of ``setting``, whose ``type`` is ``name`` in any scope."""
    if isinstance(setting, dict):
        if get_type_name(setting) == name:
            yield setting
        setting = list(setting.values())
    if isinstance(setting, list):
        for item in setting:
            yield from find_configs(item, name)


def get_long_side(resize: dict[str, Any]) -> int | None:
    """Return the long side of a ``Resize`` config's ``scale``, or ``None`` if it has a ``scale_factor`` instead."""
    scale = resize.get('scale')
    return max(scale) if isinstance(scale, list | tuple) else scale


def list_pipeline_sizes(cfg: Any) -> list[Any]:
    """Return each ``RandomScaledCrop.size`` and ``Resize.scale`` in the train and val loaders of ``cfg``."""
    loaders = [cfg.get('train_dataloader'), cfg.get('val_dataloader')]
    crop_sizes = [crop.get('size') for crop in find_configs(loaders, 'RandomScaledCrop')]
    return crop_sizes + [resize.get('scale') for resize in find_configs(loaders, 'Resize')]
