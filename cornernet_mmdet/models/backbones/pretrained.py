"""Load pretrained weights from ``hf://owner/name`` and ``.safetensors`` files, and check that they fit the module."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mmengine.runner import CheckpointLoader
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ...utils.errors import InputError, format_items

_HUB_PREFIX = 'hf://'
_HUB_FILENAME = 'model.safetensors'


@CheckpointLoader.register_scheme(r'[^:]*(:[^/].*)?\.safetensors$')
def load_safetensors(filename: str, map_location: Any = None) -> dict[str, Tensor]:
    """Load the tensors of a local safetensors file onto the CPU."""
    try:
        return load_file(os.path.expanduser(filename))
    except SafetensorError as error:
        raise InputError(f'{filename} is damaged, or is not a safetensors file: {error}') from None


def fetch_pretrained_file(source: str) -> str:
    """Return the cached file for ``hf://owner/name[@revision]``, downloading it if necessary.

    Any other URL or path is returned unchanged, for MMEngine to load.

    Raises:
        InputError: If ``source`` is a local path but not a file.
        OSError: If the download fails.
    """
    if not source.startswith(_HUB_PREFIX):
        if '://' not in source and not os.path.isfile(os.path.expanduser(source)):
            raise InputError(f'The pretrained weights {source} do not exist, or are a directory. Expected a file.')
        return source
    from huggingface_hub import hf_hub_download

    repository, _, revision = source.removeprefix(_HUB_PREFIX).partition('@')
    try:
        return hf_hub_download(repository, _HUB_FILENAME, revision=revision or None)
    except Exception as error:  # the hub's client raises the errors of whichever HTTP library it uses
        raise OSError(
            f'Could not download {repository} ({type(error).__name__}). Either fetch '
            f'https://huggingface.co/{repository}/resolve/{revision or "main"}/{_HUB_FILENAME} elsewhere and add '
            f'--set model.backbone.init_cfg.checkpoint=/path/to/{_HUB_FILENAME} (--cfg-options for tools/train.py), '
            'or train --model tiny, which needs no download.'
        ) from error


@CheckpointLoader.register_scheme(_HUB_PREFIX)
def load_from_hub(filename: str, map_location: Any = None) -> dict[str, Tensor]:
    """Load the weights of a model on the Hugging Face Hub."""
    return load_file(fetch_pretrained_file(filename))


def find_pretrained_modules(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """Map the name of each module with a ``Pretrained`` ``init_cfg`` to that module and its checkpoint."""
    modules = {}
    for name, module in model.named_modules():
        init_cfgs = getattr(module, 'init_cfg', None)
        if not isinstance(init_cfgs, list):
            init_cfgs = [init_cfgs]
        for init_cfg in init_cfgs:
            if isinstance(init_cfg, dict) and init_cfg.get('type') == 'Pretrained':
                modules[name] = module, str(init_cfg.get('checkpoint'))
    return modules


def _validate_weights(source: str, module: nn.Module, weights: dict[str, Any], prefix: str, *args: Any) -> None:
    """Raise unless ``weights`` are finite, and at least half of the smaller set of weight matrices matches."""
    tensors = {key: value for key, value in weights.items() if isinstance(value, Tensor)}
    if non_finite_keys := [key for key, value in tensors.items() if not value.isfinite().all()]:
        raise InputError(f'The pretrained weights {source} are damaged: {non_finite_keys[0]} is not finite.')
    # Only tensors with 2 or more dimensions count, because norm layers of the same width match by chance.
    expected_shapes = {prefix + key: weight.shape for key, weight in module.named_parameters() if weight.dim() > 1}
    actual_shapes = {key: value.shape for key, value in tensors.items() if value.dim() > 1}
    match_count = len(expected_shapes.items() & actual_shapes.items())
    if expected_shapes and 2 * match_count < max(min(len(expected_shapes), len(actual_shapes)), 1):
        raise InputError(
            f'The pretrained weights {source} do not fit {type(module).__name__}: they match {match_count} of its '
            f'{len(expected_shapes)} weight matrices by name and shape. '
            f'Got the keys {format_items(list(weights))}; expected {format_items(list(expected_shapes))}.'
        )


@contextmanager
def verify_pretrained_weights(model: nn.Module) -> Iterator[None]:
    """Raise ``InputError`` if ``init_weights``, called inside this context, loads weights that do not fit.

    MMEngine would only log the mismatched keys, and then train from scratch.
    """
    with ExitStack() as hooks:
        for module, source in find_pretrained_modules(model).values():
            validate = functools.partial(_validate_weights, source)
            hooks.enter_context(module.register_load_state_dict_pre_hook(validate))
        yield
