"""Upgrade the configs, checkpoints and ONNX metadata that earlier releases stored.

No other module knows what a release wrote. Code that reads a stored file calls one of the ``migrate_*`` functions,
and then handles the current layout only. This module imports neither torch nor OpenMMLab.

==========  ==================  ==================  =====================================================
Release     ``format_version``  ``config_version``  Added
==========  ==================  ==================  =====================================================
0.2.0       1 (not stored)      1 (not stored)
0.3.0       2                   1 (not stored)      The spec, which also holds the score threshold
0.4.0       2                   2                   ``split_version`` and ``config_version``
==========  ==================  ==================  =====================================================

To change a layout, increment its version and add a step to the table of that kind of file. A new key that earlier
releases can safely ignore needs no new version, only a default in the step of the current version.
"""

import json
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from ..spec import SPEC_KEY, DataProfile, ModelSpec
from ..utils.config_search import list_pipeline_sizes
from ..utils.errors import InputError
from ..utils.logging import logger
from ..version import __version__

#: The version of the checkpoint layout, stored as ``meta['format_version']``.
FORMAT_VERSION = 2
#: The version of the config layout. Every config that a run saves stores it under ``CONFIG_VERSION_KEY``.
CONFIG_VERSION = 2
CONFIG_VERSION_KEY = 'config_version'
#: The key in a checkpoint's ``meta``, and in a stored spec, for the split rules of its training.
SPLIT_VERSION_KEY = 'split_version'

# Configs of version 1 store no version. tools/train.py added ``launcher``, and ``cornernet train`` added ``request``.
_UNVERSIONED_CONFIG_KEYS = ('launcher', 'request')
_INITIAL_SPLIT_VERSION = 1
# Release 0.2.0 scaled every high-bit-depth image as 16-bit data.
_FORMAT_1_PIXEL_RANGE = (0, 2**16)


def is_saved_config(cfg: Container[str]) -> bool:
    """Return whether a run saved ``cfg`` or a config from which it inherits.

    Args:
        cfg: A config as loaded from its file, or only its top-level keys.
    """
    return any(key in cfg for key in (CONFIG_VERSION_KEY, *_UNVERSIONED_CONFIG_KEYS))


def migrate_config(cfg: Any, *, reset_resume: bool = False) -> None:
    """Upgrade a saved config to ``CONFIG_VERSION``, in place. Any other config is left unchanged.

    The function is idempotent.

    Args:
        cfg: An ``mmengine.Config``.
        reset_resume: Whether to reset the ``resume='auto'`` that release 0.2.0 saved, with which a copy of the
            config would continue the original run. Pass ``True`` only before any override is merged into ``cfg``,
            because ``--resume`` sets the same value.

    Raises:
        InputError: If a later release saved the config.
    """
    if not is_saved_config(cfg):
        return
    version = cfg.get(CONFIG_VERSION_KEY, 1)
    if type(version) is not int or not 1 <= version <= CONFIG_VERSION:
        raise InputError(
            f'{cfg.filename or "The config"} has {CONFIG_VERSION_KEY}={version!r}, but cornernet_mmdet {__version__} '
            f'reads versions 1 to {CONFIG_VERSION}. Upgrade the package.'
        )
    if reset_resume and version == 1 and cfg.get('resume') == 'auto':
        cfg.resume = False
    for source_version in range(version, CONFIG_VERSION):
        for step in _CONFIG_STEPS[source_version]:
            step(cfg)
    cfg[CONFIG_VERSION_KEY] = CONFIG_VERSION


def _add_unlabelled_option(cfg: Any) -> None:
    """Release 0.2.0 had no ``--unlabelled`` option, and treated images without a label file as background."""
    if 'request' in cfg:
        cfg.request.setdefault('unlabelled', 'background')


def _remove_val_steps(cfg: Any) -> None:
    """Release 0.3.0 passed an estimate of the validation cost to ``TimedLoop``, which now measures it."""
    loop = cfg.get('train_cfg') or {}
    if str(loop.get('type')).endswith('TimedLoop'):
        loop.pop('val_steps', None)


def _clear_size_variable(cfg: Any) -> None:
    """In release 0.2.0, whose configs have no ``preset``, ``size`` was an ordinary variable and not a setting."""
    size = cfg.get('size')
    if 'preset' in cfg or type(size) is not int or size not in list_pipeline_sizes(cfg):
        return
    if f'size = {size}' in cfg.text.splitlines():  # a size from --cfg-options is not in the file's text
        logger.warning(
            f'size = {size} is treated as the variable that set the crop size, and has no effect. '
            'To change the long side, set long_side and scale in the pipelines.'
        )
        cfg.size = None


# The steps that upgrade a config from each version to the next.
_CONFIG_STEPS: dict[int, tuple[Callable[[Any], None], ...]] = {
    1: (_add_unlabelled_option, _remove_val_steps, _clear_size_variable),
}


def migrate_checkpoint_meta(meta: dict[str, Any], source: object) -> None:
    """Add the keys that a checkpoint of an earlier release lacks to its ``meta``, in place.

    The spec of format 1 is left to :func:`migrate_checkpoint_spec`, because a Runner loads such a checkpoint even
    if no spec can describe its model.

    Args:
        meta: The checkpoint's ``meta``.
        source: The checkpoint's path or URL, for the error message.

    Raises:
        InputError: If a later release wrote the checkpoint.
    """
    version = meta.get('format_version', 1)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f'{source} has format version {version!r}, from cornernet_mmdet {meta.get("cornernet_version", "?")}. '
            f'This is {__version__}, which reads up to format {FORMAT_VERSION}. Upgrade the package.'
        )
    _add_split_version(meta)
    if meta.get(SPEC_KEY):
        _add_split_version(meta[SPEC_KEY])


def migrate_checkpoint_spec(meta: dict[str, Any], build_spec: Callable[[], ModelSpec]) -> None:
    """Add the spec that a checkpoint of format 1 lacks to its ``meta``, in place.

    Args:
        meta: The checkpoint's ``meta``, after :func:`migrate_checkpoint_meta`.
        build_spec: Builds the spec from the checkpoint's config text, which needs MMDetection.
    """
    score_thr = meta.pop('score_thr', None)
    if not meta.get(SPEC_KEY):
        spec = replace(build_spec(), score_thr=float(score_thr or 0) or None, split_version=meta[SPLIT_VERSION_KEY])
        meta[SPEC_KEY] = spec.to_dict()


def migrate_profile(spec: ModelSpec, compute_profile: Callable[[], DataProfile]) -> ModelSpec:
    """Return ``spec`` with a data profile, which format 1 did not store.

    Args:
        spec: The spec of a checkpoint.
        compute_profile: Computes the profile of the checkpoint's training split. Called only if ``spec`` has none.
    """
    if spec.profile is not None:
        return spec
    profile = compute_profile()
    if profile.pixel_range is not None:
        profile = replace(profile, pixel_range=_FORMAT_1_PIXEL_RANGE)
    return replace(spec, profile=profile)


def migrate_onnx_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return an ONNX file's metadata with a complete spec, as JSON, under ``SPEC_KEY``.

    Raises:
        LookupError: Or another of ``MALFORMED_DATA_ERRORS``, if ``cornernet export`` did not write the metadata.
    """
    if SPEC_KEY in metadata:
        stored_spec = json.loads(metadata[SPEC_KEY])
        _add_split_version(stored_spec)
    else:
        # Format 1 stores no image size. The default, size=None, leaves the resizing to the graph.
        stored_spec = ModelSpec((), split_version=_INITIAL_SPLIT_VERSION).to_dict()
        stored_spec.update(classes=json.loads(metadata['classes']), score_thr=float(metadata['score_thr']))
    return {**metadata, SPEC_KEY: json.dumps(stored_spec)}


def _add_split_version(record: Any) -> None:
    """Releases up to 0.3.0 had one set of split rules. A malformed ``record`` is left to the spec's validation."""
    if isinstance(record, dict):
        record.setdefault(SPLIT_VERSION_KEY, _INITIAL_SPLIT_VERSION)
