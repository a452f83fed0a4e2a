"""Multi-scale test-time augmentation."""

from typing import Any

import torch
from mmdet.structures import SampleList
from mmengine.model import BaseTTAModel

from ...keypoints.structures import Candidates, concatenate_candidates
from ...keypoints.suppression import apply_nms
from ...registry import MODELS
from ...utils.errors import InputError
from ..network import Network
from ..task_modules import DecodeSettings
from ..utils import get_image_transforms, to_instances
from .cornernet import CornerNet


@MODELS.register_module()
class MultiScaleModel(BaseTTAModel):
    """Collects the candidates of every view from ``tta_pipeline``, runs NMS once, and averages overlapping boxes.

    It wraps any single-stage detector with a ``CornerHead``. Flips come from ``test_cfg.flip``, not from the pipeline.
    """

    @torch.no_grad()
    def test_step(self, data: dict[str, Any]) -> SampleList:
        if getattr(self.module, 'tiling', None):
            raise InputError('--tta does not support model.tiling. For flip testing, set model.test_cfg.flip=True.')
        views = [
            self.module.data_preprocessor(dict(inputs=inputs, data_samples=samples), False)
            for inputs, samples in zip(data['inputs'], data['data_samples'], strict=True)
        ]
        merged = self.merge_preds([self._decode_view(view['inputs'], view['data_samples']) for view in views])
        return self.module.add_pred_to_datasample(views[0]['data_samples'], to_instances(merged))

    def _get_decode_settings(self) -> DecodeSettings:
        return DecodeSettings.from_cfg(self.module.test_cfg)

    def _decode_view(self, images: torch.Tensor, samples: SampleList) -> Candidates:
        if any(sample.get('flip') for sample in samples):
            raise ValueError(
                'tta_pipeline must not flip images. Remove its RandomFlip, and set model.test_cfg.flip=True.'
            )
        if isinstance(self.module, CornerNet):
            return self.module.detect(images, samples, with_nms=False)
        image_transforms = get_image_transforms(samples, True, images.device)
        return Network(self.module).decode_candidates(images, image_transforms, self._get_decode_settings())

    def merge_preds(self, views: list[Candidates]) -> Candidates:
        return apply_nms(concatenate_candidates(views), self._get_decode_settings().nms, merge=True)
