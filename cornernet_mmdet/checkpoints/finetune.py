"""Transfer a checkpoint's weights to a model with other classes or layers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ..models import CornerHead

_PREPROCESSOR = 'data_preprocessor'


class TransferResult(NamedTuple):
    """The result of :func:`transfer_weights`. Each list of layers may name a parent module in place of its layers."""

    weights: dict[str, Tensor]  # the model's complete state dict
    copied: list[str]  # the layers that were copied from the checkpoint
    reset: list[str]  # the layers that depend on the classes, if those differ
    shared_classes: list[str]  # the classes whose rows in the reset layers were copied
    new: list[str]  # the layers for which the checkpoint has no matching weights
    unused: list[str]  # the checkpoint's layers that the model lacks

    def format_report(self) -> list[str]:
        """Return log lines that name the layers which were not copied."""
        reset_heading = 'Reset for the new classes'
        if self.shared_classes:
            reset_heading += f', except for the classes {", ".join(self.shared_classes)}'
        sections = {reset_heading: self.reset, 'New in the model': self.new, 'Not used from the file': self.unused}
        lines = [f'{heading}: {", ".join(layers)}' for heading, layers in sections.items() if layers]
        return lines or ['All layers are kept.']


def truncate_classes(head: CornerHead, weights: dict[str, Tensor], class_count: int) -> dict[str, Tensor]:
    """Return the ``weights`` of a detector with this ``head``, reduced to its first ``class_count`` classes."""
    truncated = {}
    for key in _get_class_keys(head):
        rows_per_class = len(weights[key]) // head.num_classes
        truncated[key] = weights[key][: rows_per_class * class_count].clone()
    return weights | truncated


def transfer_weights(
    model: nn.Module, weights: dict[str, Tensor], source_classes: Sequence[str] | None, classes: Sequence[str]
) -> TransferResult:
    """Combine the state dict of ``model`` with each layer of ``weights`` whose shapes match. ``model`` is unchanged.

    Args:
        model: An initialized detector with a ``CornerHead``.
        weights: The checkpoint's state dict.
        source_classes: The checkpoint's class names. If they differ from ``classes``, the class-dependent layers keep
            only the rows of the classes in both. If ``None``, those layers are treated like any other.
        classes: The class names of ``model``.
    """
    head = model.bbox_head
    assert isinstance(head, CornerHead)
    model_state = model.state_dict()
    targets = {key: value for key, value in model_state.items() if _get_layer_name(key) != _PREPROCESSOR}
    sources = {key: value for key, value in targets.items() if key.endswith('num_batches_tracked')} | weights
    class_keys = _get_class_keys(head)
    source_labels = _match_classes(source_classes or [], classes)

    mismatched_keys = {key for key in targets if key not in sources or sources[key].shape != targets[key].shape}
    if source_classes and classes and source_labels != {label: label for label in range(len(classes))}:
        mismatched_keys |= class_keys
    # A layer is copied only if all its tensors match. Class rows are copied only if their input width matches.
    remapped_keys = {
        key
        for key in class_keys & mismatched_keys
        if key in weights and weights[key].shape[1:] == targets[key].shape[1:]
    }
    new_layers = {_get_layer_name(key) for key in mismatched_keys - remapped_keys}
    reset_layers = {_get_layer_name(key) for key in remapped_keys} - new_layers
    skipped_layers = new_layers | reset_layers

    merged_state = model_state | _select_pixel_statistics(weights, model_state)
    merged_state |= {key: sources[key] for key in targets if _get_layer_name(key) not in skipped_layers}
    for key in remapped_keys:
        rows_per_class = len(targets[key]) // head.num_classes
        has_every_class = len(weights[key]) >= rows_per_class * len(source_classes or [])
        if _get_layer_name(key) in reset_layers and has_every_class:
            merged_state[key] = _copy_class_rows(weights[key], targets[key], source_labels, rows_per_class)

    model_layers = _list_layer_names(targets)
    source_layers = _list_layer_names(weights)
    return TransferResult(
        merged_state,
        copied=_collapse_layer_names(set(model_layers) - skipped_layers, model_layers),
        reset=[layer for layer in model_layers if layer in reset_layers],
        shared_classes=[classes[label] for label in source_labels],
        new=_collapse_layer_names(new_layers, model_layers),
        unused=_collapse_layer_names(set(source_layers) - set(model_layers), source_layers),
    )


def _get_class_keys(head: CornerHead) -> set[str]:
    return {f'bbox_head.{key}' for key in head.get_class_keys()}


def _select_pixel_statistics(weights: dict[str, Tensor], model_state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the normalization that ``weights`` need. The pad value is omitted: training pads with the config's."""
    return {
        key: value
        for key, value in weights.items()
        if _get_layer_name(key) == _PREPROCESSOR and key in model_state and key != f'{_PREPROCESSOR}.pad_value'
    }


def _match_classes(source_classes: Sequence[str], classes: Sequence[str]) -> dict[int, int]:
    """Map each label of ``classes`` to the source label of the same name, matched exactly or else ignoring case."""
    labels_by_name = {name.casefold(): label for label, name in enumerate(source_classes)}
    labels_by_name |= {name: label for label, name in enumerate(source_classes)}
    source_labels = {}
    for label, name in enumerate(classes):
        source_label = labels_by_name.get(name, labels_by_name.get(name.casefold()))
        if source_label is not None:
            source_labels[label] = source_label
    return source_labels


def _copy_class_rows(source: Tensor, target: Tensor, source_labels: dict[int, int], rows_per_class: int) -> Tensor:
    """Return a copy of ``target`` in which each label of ``source_labels`` has its rows from ``source``."""
    merged = target.clone()
    for label, source_label in source_labels.items():
        source_rows = source[source_label * rows_per_class : (source_label + 1) * rows_per_class]
        merged[label * rows_per_class : (label + 1) * rows_per_class] = source_rows
    return merged


def _get_layer_name(key: str) -> str:
    return key.rpartition('.')[0]


def _list_layer_names(keys: Iterable[str]) -> list[str]:
    """Return the layers of the state-dict ``keys`` in order, without the preprocessor."""
    return [layer for layer in dict.fromkeys(map(_get_layer_name, keys)) if layer != _PREPROCESSOR]


def _list_prefixes(layer: str) -> list[str]:
    """Return ``['a', 'a.b', 'a.b.c']`` for ``'a.b.c'``."""
    return [layer.rsplit('.', depth)[0] for depth in range(layer.count('.'), -1, -1)]


def _collapse_layer_names(selected_layers: set[str], layers: list[str]) -> list[str]:
    """Return the shortest module names that cover ``selected_layers`` and no other of ``layers``, in their order."""
    excluded_prefixes = {prefix for layer in layers if layer not in selected_layers for prefix in _list_prefixes(layer)}
    names = [
        next((prefix for prefix in _list_prefixes(layer) if prefix not in excluded_prefixes), layer)
        for layer in layers
        if layer in selected_layers
    ]
    return list(dict.fromkeys(names))
