"""The CornerNet detector."""

import inspect
from operator import attrgetter
from typing import Any

import torch
from mmdet.models import BaseDetector, SingleStageDetector
from mmdet.registry import MODELS as MMDET_MODELS
from mmdet.structures import SampleList
from mmdet.utils import ConfigType, OptConfigType, OptMultiConfig
from mmengine.config import ConfigDict
from torch import Tensor, nn

from ... import compat
from ...keypoints.structures import Candidates
from ...registry import MODELS
from ...spec import Tiling
from ..backbones.pretrained import verify_pretrained_weights
from ..dense_heads import CornerHead
from ..distillation import FeatureDistillation
from ..fast import FastInference, FastTraining
from ..layers import WinogradConv2d
from ..network import Network
from ..task_modules import DEFAULT_TEST_CFG, DecodeSettings
from ..utils import MapShape, get_image_transforms, infer_output_shapes, pad_ground_truth, to_instances
from .array_inference import predict_in_tiles


@MODELS.register_module()
class CornerNet(SingleStageDetector):
    """A backbone, an optional neck and a :class:`CornerHead`, with flip testing and fused fast paths.

    Args:
        fast: Whether to use channels-last, fused layers and, on a GPU, half precision and CUDA graphs. ``False`` runs
            plain float32 PyTorch.
        distillation: The arguments of a :class:`FeatureDistillation` loss. ``cornernet train --teacher`` sets them.
        tiling: The arguments of :class:`~cornernet_mmdet.spec.Tiling`. With them, validation and testing take images
            at their own size, and predict in tiles.

    The other arguments are those of MMDetection's ``SingleStageDetector``. If the neck or the head omits
    ``in_channels``, it is inferred from the preceding module.
    """

    def __init__(
        self,
        backbone: ConfigType,
        bbox_head: ConfigType,
        neck: OptConfigType = None,
        train_cfg: OptConfigType = None,
        test_cfg: OptConfigType = None,
        data_preprocessor: OptConfigType = dict(type='cornernet_mmdet.CornerDataPreprocessor'),
        init_cfg: OptMultiConfig = None,
        fast: bool = True,
        distillation: OptConfigType = None,
        tiling: OptConfigType = None,
    ) -> None:
        test_cfg = ConfigDict({**DEFAULT_TEST_CFG, **(test_cfg or {})})
        if unknown_keys := sorted(test_cfg.keys() - DEFAULT_TEST_CFG.keys()):
            raise ValueError(f'test_cfg has unknown keys {unknown_keys}; expected any of {list(DEFAULT_TEST_CFG)}.')
        if isinstance(data_preprocessor, dict):  # mmengine's own registry finds ours only under a default scope
            data_preprocessor = MMDET_MODELS.build(data_preprocessor)
        BaseDetector.__init__(self, data_preprocessor, init_cfg)
        self.train_cfg = train_cfg
        self.test_cfg = test_cfg
        self.backbone = MMDET_MODELS.build(backbone)
        if neck is not None:
            self.neck = MMDET_MODELS.build(self._fill_neck_channels(neck))
        self.bbox_head = MMDET_MODELS.build(
            dict(self._fill_head_channels(bbox_head), train_cfg=train_cfg, test_cfg=test_cfg)
        )
        if not isinstance(self.bbox_head, CornerHead):
            raise TypeError(f"bbox_head.type must be 'cornernet_mmdet.CornerHead', got {bbox_head['type']!r}.")
        self.bbox_head.test_cfg = self.test_cfg  # the same object, so that a change to either takes effect
        self.distillation = FeatureDistillation(self.get_feature_shapes(), **distillation) if distillation else None
        self.tiling = Tiling.from_dict(tiling) if tiling else None
        self.fast = fast
        self._fast_training = FastTraining()
        self._fast_inference = FastInference()

    def _fill_neck_channels(self, neck: ConfigType) -> ConfigType:
        neck_class = MMDET_MODELS.get(neck['type']) if isinstance(neck['type'], str) else neck['type']
        if 'in_channels' in neck or 'in_channels' not in inspect.signature(neck_class).parameters:
            return neck
        return dict(neck, in_channels=[shape.channels for shape in infer_output_shapes(self.backbone)])

    def _fill_head_channels(self, head: ConfigType) -> ConfigType:
        needs_context_channels = head.get('context_index') is not None and 'context_channels' not in head
        has_pyramid = head.get('num_levels', 1) > 1 or isinstance(head.get('in_channels'), list | tuple)
        needs_context_channels = needs_context_channels and not has_pyramid  # which provides the context
        if 'in_channels' in head and not needs_context_channels:
            return head
        shapes = self.get_feature_shapes()
        shape = shapes[head['in_indices'][-1]] if head.get('in_indices') else min(shapes, key=attrgetter('stride'))
        channels = dict(in_channels=shape.channels)
        if needs_context_channels:
            channels['context_channels'] = shapes[head['context_index']].channels
        return channels | dict(head)

    def get_feature_shapes(self, **options: Any) -> list[MapShape]:
        """Return the channels and stride of each map that the head receives. See ``infer_output_shapes``."""
        shapes = infer_output_shapes(self.backbone, **options)
        return infer_output_shapes(self.neck, shapes, **options) if self.with_neck else shapes

    def init_weights(self) -> None:
        with verify_pretrained_weights(self):
            super().init_weights()

    def prepare_for_training(self) -> None:
        """If ``fast``, convert the convolutions to :class:`WinogradConv2d` and the weights to channels-last.

        This package's Runner calls it before it builds DDP and the optimizer. Without the call, the model's rounding
        is that of MMDetection's CornerNet.
        """
        if not self.fast:
            return
        convolutions = [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]
        for layer in convolutions:
            if type(layer) is nn.Conv2d and layer.padding_mode == 'zeros':
                # As in torch.nn.utils.parametrize, the class is changed in place. A replacement module would lose the
                # layer's hooks, and any reference that a backbone holds outside its registered children.
                layer.__class__ = WinogradConv2d
        # oneDNN crashes on a strided 1x1 convolution in channels-last, and only WinogradConv2d avoids that kernel.
        if all(isinstance(layer, WinogradConv2d) for layer in convolutions if compat.is_strided_pointwise_conv(layer)):
            self.to(memory_format=torch.channels_last)

    def _should_use_fast_path(self, images: Tensor) -> bool:
        return self.fast and (not images.is_cuda or getattr(self.backbone, 'allows_graphs', True))

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        ground_truth = pad_ground_truth(batch_data_samples, self.bbox_head.num_classes, batch_inputs.device)
        if self.distillation is not None:
            features = self.extract_feat(batch_inputs)
            input_size = (batch_inputs.shape[2], batch_inputs.shape[3])
            losses = self.bbox_head.compute_losses(features, ground_truth, input_size)
            return losses | dict(distill_loss=self.distillation(features, batch_data_samples, input_size))
        is_gpu_training = self.training and batch_inputs.is_cuda and torch.is_grad_enabled()
        if is_gpu_training and self._should_use_fast_path(batch_inputs):
            images = batch_inputs.contiguous(memory_format=torch.channels_last)
            return self._fast_training(Network(self), images, ground_truth)
        return Network(self).loss(batch_inputs, ground_truth)

    def test_step(self, data: dict[str, Any]) -> SampleList:
        return predict_in_tiles(self, data, self.tiling) if self.tiling else super().test_step(data)

    def val_step(self, data: dict[str, Any]) -> SampleList:
        return self.test_step(data)

    def predict(self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True) -> SampleList:
        detections = self.detect(batch_inputs, batch_data_samples, rescale)
        return self.add_pred_to_datasample(batch_data_samples, to_instances(detections))

    @torch.no_grad()
    def detect(
        self,
        images: Tensor,
        samples: SampleList,
        rescale: bool = True,
        with_nms: bool = True,
        max_boxes: int = 0,
        min_score: float = 0,
    ) -> Candidates:
        """Detect objects, and return the boxes as padded tensors.

        Args:
            images: A normalized and padded ``Tensor[B, 3, H, W]``.
            samples: The data sample of each image.
            rescale: Whether to return boxes in the pixels of the original images rather than the resized ones.
            with_nms: Whether to run NMS.
            max_boxes: If not 0, it overrides ``test_cfg.max_per_img``.
            min_score: Boxes with a lower score may be omitted.
        """
        cfg = dict(self.test_cfg)
        if max_boxes:
            cfg['max_per_img'] = max_boxes
        # A higher threshold ends NMS sooner. On a GPU, each threshold would need a separate CUDA graph.
        if min_score and images.is_cpu:
            cfg['score_thr'] = max(cfg['score_thr'], min_score)
        settings = DecodeSettings.from_cfg(cfg)
        image_transforms = get_image_transforms(samples, rescale, images.device)
        if self._should_use_fast_path(images) and not self.training:
            self._fast_training.release_memory()
            images = images.contiguous(memory_format=torch.channels_last)
            return self._fast_inference(self, images, image_transforms, settings, with_nms)
        return Network(self)(images, image_transforms, settings, with_nms)

    def train(self, mode: bool = True) -> Any:
        if mode:
            self._fast_inference.release_memory()
        return super().train(mode)
