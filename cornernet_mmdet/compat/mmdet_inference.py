"""Patches that make mmdet's ``inference_detector`` and ``DetInferencer`` decode images as ``Detector`` does.

Both build their pipeline from the config, and ``DetInferencer`` requires it to name ``LoadImageFromFile``. The pixel
range is in the checkpoint. So the loader is replaced at run time, and only for a model with a CornerHead.

Remove when mmdet lets a model choose its loader.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from ..spec import SPEC_KEY
from .patching import ScopedPatch

# The attribute of a model that holds its checkpoint's pixel range.
_PIXEL_RANGE_ATTRIBUTE = 'cornernet_pixel_range'


@functools.cache
def patch_inference_apis() -> None:
    """Apply the patches when ``mmdet.apis`` is imported, or now if it already is.

    They replace only names that mmdet looks up during a call, so a program may have imported its functions earlier.
    """
    wrapt.register_post_import_hook(_patch_inference_detector, 'mmdet.apis.inference')
    wrapt.register_post_import_hook(_patch_det_inferencer, 'mmdet.apis.det_inferencer')


def _store_pixel_range(model: Any, checkpoint: dict[str, Any] | None) -> None:
    value: Any = checkpoint
    for key in ('meta', SPEC_KEY, 'profile', 'pixel_range'):
        value = value.get(key) if isinstance(value, dict) else None
    if value is not None:
        setattr(model, _PIXEL_RANGE_ATTRIBUTE, tuple(value))


def _has_corner_head(model: Any) -> bool:
    from ..models.dense_heads.corner_head import CornerHead

    return any(isinstance(module, CornerHead) for module in model.modules())


def _build_loader(model: Any, **options: Any) -> Any:
    from ..registry import TRANSFORMS

    pixel_range = getattr(model, _PIXEL_RANGE_ATTRIBUTE, None)
    return TRANSFORMS.build(dict(type='cornernet_mmdet.LoadImage', pixel_range=pixel_range, **options))


def _replace_loader(pipeline: Any, model: Any) -> Any:
    """Replace the loader in the built ``pipeline`` by ``LoadImage``, if ``model`` has a CornerHead."""
    if not _has_corner_head(model):
        return pipeline
    from mmcv.transforms import LoadImageFromFile
    from mmdet.datasets.transforms import InferencerLoader, LoadImageFromNDArray

    for index, transform in enumerate(pipeline.transforms):
        loader = transform.from_file if isinstance(transform, InferencerLoader) else transform
        if type(loader) in (LoadImageFromFile, LoadImageFromNDArray) and loader.color_type == 'color':
            options = dict(to_float32=loader.to_float32, backend_args=loader.backend_args)
            pipeline.transforms[index] = _build_loader(model, **options)
    return pipeline


def _patch_inference_detector(module: Any) -> None:
    load_checkpoint = module.load_checkpoint
    compose = module.Compose

    def load_checkpoint_and_range(model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = load_checkpoint(model, *args, **kwargs)
        _store_pixel_range(model, checkpoint)
        return checkpoint

    def compose_pipeline(transforms: Any) -> Any:
        # inference_detector passes its model to no function before the image is read. Wrapping inference_detector
        # itself would miss a program that imported it before this patch was applied.
        model = sys._getframe(1).f_locals.get('model')
        return compose(transforms) if model is None else _replace_loader(compose(transforms), model)

    module.load_checkpoint = load_checkpoint_and_range
    module.Compose = compose_pipeline


def _patch_det_inferencer(module: ModuleType) -> None:
    decoder_patch = ScopedPatch(module.mmcv, 'imfrombytes')

    def load_weights(original: Callable[..., None], _inferencer: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        _store_pixel_range(*args[:2])

    def init_pipeline(original: Callable[..., Any], inferencer: Any, args: Any, kwargs: Any) -> Any:
        return _replace_loader(original(*args, **kwargs), inferencer.model)

    def visualize(original: Callable[..., Any], inferencer: Any, args: Any, kwargs: Any) -> Any:
        """Replace the decoder too, because mmdet decodes each file again to draw on it."""
        if not _has_corner_head(inferencer.model):
            return original(*args, **kwargs)
        with decoder_patch.use_replacement(_build_loader(inferencer.model).decode_content):
            return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(module.DetInferencer, '_load_weights_to_model', load_weights)
    wrapt.wrap_function_wrapper(module.DetInferencer, '_init_pipeline', init_pipeline)
    wrapt.wrap_function_wrapper(module.DetInferencer, 'visualize', visualize)
