"""Patches of, and workarounds for, upstream packages. Each one states the condition for its removal.

There is one module for each upstream package. The modules imported here import that package only inside their
functions, because importing ``cornernet_mmdet`` must load neither torch nor mmdet.
"""

import wrapt

from .mmcv import install_missing_ops, patch_find_loader
from .mmdet import (
    complete_metainfo,
    hide_unused_packages,
    patch_script_environment,
    require_mmdet,
    unwrap_repeat_dataset,
)
from .mmengine_checkpoints import (
    defer_checkpoint_removal,
    force_weights_only,
    is_loading_leniently,
    load_into_model,
    register_safe_globals,
    track_lenient_loading,
)
from .mmengine_configs import copy_as_literal_config, restrict_to_registered_types, transform_config_files
from .mmengine_runner import allow_cpu_ranks, close_runner, force_cpu_device, preserve_default_scope
from .patching import patch_attribute
from .pycocotools import redirect_pycocotools_output
from .torch import (
    convolve_without_stride,
    defer_worker_sigterm,
    has_bf16,
    is_strided_pointwise_conv,
    keep_freed_memory,
    replace_batch_sampler,
    wait_for_gloo_at_exit,
)

__all__ = [
    'allow_cpu_ranks',
    'close_runner',
    'complete_metainfo',
    'convolve_without_stride',
    'copy_as_literal_config',
    'defer_checkpoint_removal',
    'defer_worker_sigterm',
    'force_cpu_device',
    'force_weights_only',
    'has_bf16',
    'hide_unused_packages',
    'install',
    'is_loading_leniently',
    'is_strided_pointwise_conv',
    'keep_freed_memory',
    'load_into_model',
    'patch_attribute',
    'patch_script_environment',
    'preserve_default_scope',
    'redirect_pycocotools_output',
    'replace_batch_sampler',
    'require_mmdet',
    'restrict_to_registered_types',
    'transform_config_files',
    'unwrap_repeat_dataset',
    'wait_for_gloo_at_exit',
]


def install() -> None:
    """Patch torch, mmcv and mmengine when each is imported, or now if it already is."""
    wrapt.register_post_import_hook(register_safe_globals, 'torch')
    wrapt.register_post_import_hook(install_missing_ops, 'mmcv')
    for module_name in ('mmengine.utils.dl_utils.misc', 'mmcv.utils.ext_loader'):
        wrapt.register_post_import_hook(patch_find_loader, module_name)
    wrapt.register_post_import_hook(track_lenient_loading, 'mmengine.runner.checkpoint')
