"""Decide whether a checkpoint whose head has more classes than names is usable."""

import contextlib
from collections.abc import Sequence

from ..data.config_overrides import get_innermost_dataset
from ..spec import MALFORMED_DATA_ERRORS
from .checkpoint_io import CheckpointDict, get_class_names
from .config_parser import parse_config_text

_COCO_CLASS_COUNT = 80


def has_unused_classes(content: CheckpointDict, names: Sequence[str], class_count: int) -> bool:
    """Return whether training used only the first ``len(names)`` of the head's ``class_count`` classes.

    That happens when ``num_classes`` is too high. Otherwise names are missing, and the remaining names may belong to
    other labels. It is assumed if the stored config lists exactly ``names``, or if it lists no classes and
    ``num_classes`` has COCO's default.
    """
    if len(names) >= class_count or get_class_names(content) != list(names):
        return False
    configured_names = _read_configured_classes(content)
    if configured_names is None:
        return class_count == _COCO_CLASS_COUNT
    return configured_names == list(names)


def _read_configured_classes(content: CheckpointDict) -> list[str] | None:
    """Return the ``metainfo`` classes of the training dataset in the checkpoint's config text, if it has any."""
    with contextlib.suppress(*MALFORMED_DATA_ERRORS):
        loader = parse_config_text(content['meta']['cfg'], 'train_dataloader')['train_dataloader']
        classes = get_innermost_dataset(loader['dataset'])['metainfo']['classes']
        return [classes] if isinstance(classes, str) else list(classes)
    return None
