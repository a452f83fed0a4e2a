"""The corner head, which detects each object as a top-left and a bottom-right corner."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from mmdet.structures import SampleList
from mmdet.utils import ConfigType, OptConfigType, OptMultiConfig
from mmengine.logging import print_log
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ... import compat
from ...checkpoints.key_mapping import rename_mmdet_keys
from ...keypoints.coordinates import map_to_image
from ...keypoints.structures import Candidates, GroundTruth, Targets, concatenate_candidates
from ...keypoints.suppression import apply_nms
from ...registry import MODELS, TASK_UTILS
from ...utils.errors import InputError
from ..task_modules import DecodeSettings
from ..utils import get_image_transforms, get_input_size, pad_ground_truth, to_instances
from .corner_stack import CornerStack
from .groupings import SharedVerifierGrouping
from .keypoint_branch import HeadSpec
from .pyramid_fusion import PyramidFusion


def find_finest_level(maps: Sequence[Tensor]) -> int:
    """Return the index of the largest ``Tensor[B, C, H, W]``, the last one if several tie.

    That level makes the predictions, because a coarser one would miss small objects.
    """
    return max(reversed(range(len(maps))), key=lambda index: maps[index].shape[2] + maps[index].shape[3])


@MODELS.register_module()
class CornerHead(BaseModule):
    """Detects objects as pairs of corners. It works in any single-stage detector of MMDetection.

    Args:
        num_classes: The number of classes, excluding the background.
        in_channels: The channel count of each selected feature map. A list has one count for each level that a
            :class:`PyramidFusion` merges, finest first. This package's Runner and detector infer it.
        in_indices: The indices of the feature maps to use, in the neck's order. Each gets its own
            :class:`CornerStack` and loss, and the last of the finest ones makes the predictions. By default the head
            uses the finest feature map that has ``in_channels`` channels.
        feat_channels: The channel count of the hidden layer in each branch; ``in_channels`` by default.
        prior: The initial score of the heatmaps. By default it is derived from ``num_classes``.
        centroid_radius: If positive, a keypoint is the heatmap's centroid within this many cells of its peak. If 0,
            it is the peak itself, as in the paper.
        pooling: The config of the block that precedes each corner's branches.
        grouping: The config of the module that pairs corners into boxes.
        assigner: The config of the module that computes the training targets.
        loss_heatmap: The config of the loss on the corner heatmaps.
        loss_offset: The config of the loss on a corner's position within its cell.
        norm_cfg: The config of the norm layers.
        train_cfg: Ignored. MMDetection's detectors pass theirs, which configures an anchor assigner.
        test_cfg: The decoding settings; see ``DEFAULT_TEST_CFG``.
        init_cfg: MMEngine's initialization config.
        context_index: The index of a coarser feature map from which a grouping may sample a box's content.
        context_channels: The channel count of the feature map at ``context_index``. ``CornerNet`` infers it.
        num_levels: If above 1, the head merges this many of the finest feature maps with a :class:`PyramidFusion` of
            ``feat_channels``. ``context_index`` then indexes the outputs of that module.
        added_levels: The number of times that this module halves the finest stride.
    """

    # PyTorch stores this in a state dict's metadata. With version 1, the head does not sort its inputs by stride.
    _version = 2

    def __init__(
        self,
        num_classes: int,
        in_channels: int | Sequence[int] | None = None,
        in_indices: Sequence[int] | None = None,
        feat_channels: int | None = None,
        prior: float | None = None,
        centroid_radius: int = 0,
        pooling: ConfigType = dict(type='cornernet_mmdet.CornerPooling'),
        grouping: ConfigType = dict(type='cornernet_mmdet.EmbeddingGrouping'),
        assigner: ConfigType = dict(type='cornernet_mmdet.CornerAssigner'),
        loss_heatmap: ConfigType = dict(type='cornernet_mmdet.CornerFocalLoss'),
        loss_offset: ConfigType = dict(type='cornernet_mmdet.RegressionLoss'),
        norm_cfg: ConfigType = dict(type='BN'),
        train_cfg: OptConfigType = None,
        test_cfg: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
        context_index: int | None = None,
        context_channels: int | None = None,
        num_levels: int = 1,
        added_levels: int = 1,
    ) -> None:
        super().__init__(init_cfg)
        self.uses_finest_map = in_indices is None
        self.in_indices = (0,) if in_indices is None else tuple(in_indices)
        if num_classes < 1:
            raise ValueError(f'CornerHead: num_classes must be at least 1, got {num_classes}.')
        if not self.in_indices:
            raise ValueError(f'CornerHead: in_indices must select at least one feature map, got {in_indices}.')
        if not in_channels:
            raise ValueError("CornerHead needs in_channels, unless runner_type is 'cornernet_mmdet.engine.Runner'.")
        self.in_channels = in_channels
        self.pyramid = None
        if isinstance(in_channels, int) and num_levels <= 1:
            feat_channels = feat_channels or in_channels
        else:
            level_channels = [in_channels] * num_levels if isinstance(in_channels, int) else in_channels
            self.pyramid = PyramidFusion(level_channels, feat_channels or level_channels[0], added_levels, norm_cfg)
            if self.in_indices != (0,):
                raise ValueError(
                    f'CornerHead: num_levels={num_levels} selects the feature maps, so leave out {in_indices=}.'
                )
            in_channels = feat_channels = self.pyramid.out_channels[0]
            context_channels = None if context_index is None else self.pyramid.out_channels[context_index]
        if (context_index is None) != (context_channels is None):
            raise ValueError(
                'CornerHead needs both context_index and context_channels, or neither; '
                f'got {context_index=} and {context_channels=}.'
            )
        if prior is None:
            # The focal loss of a constant heatmap is lowest near this score. Starting there saves the first steps.
            prior = 0.05 / num_classes ** (1 / 3)
        self.spec = HeadSpec(
            num_classes=num_classes,
            in_channels=in_channels,
            feat_channels=feat_channels,
            prior=prior,
            centroid_radius=centroid_radius,
            norm_cfg=norm_cfg,
            loss_heatmap=loss_heatmap,
            loss_offset=loss_offset,
            context_channels=context_channels,
        )
        self.context_index = context_index
        self.pooling_cfg = pooling
        self.grouping_cfg = grouping
        self.stacks = self._build_stacks(self.spec)
        self.assigner = TASK_UTILS.build(assigner)
        self.test_cfg = test_cfg
        DecodeSettings.from_cfg(test_cfg)  # raises for an invalid setting now, rather than at the first validation

    @property
    def num_classes(self) -> int:
        return self.spec.num_classes

    @property
    def centroid_radius(self) -> int:
        return self.spec.centroid_radius

    @centroid_radius.setter
    def centroid_radius(self, radius: int) -> None:
        self.spec = replace(self.spec, centroid_radius=radius)
        for module in self.stacks.modules():
            if hasattr(module, 'centroid_radius'):
                module.centroid_radius = radius

    def _build_stacks(self, spec: HeadSpec) -> Any:
        return nn.ModuleList(CornerStack(spec, self.pooling_cfg, self.grouping_cfg) for _ in self.in_indices)

    def get_class_keys(self) -> list[str]:
        """Return the state-dict keys of the tensors whose shape depends on the number of classes."""
        with torch.device('meta'):
            reference = self._build_stacks(replace(self.spec, num_classes=self.num_classes + 1)).state_dict()
        state_dict = self.stacks.state_dict()
        return [f'stacks.{key}' for key, tensor in state_dict.items() if tensor.shape != reference[key].shape]

    def set_num_classes(self, count: int) -> None:
        """Replace all stacks with new, untrained ones for ``count`` classes."""
        self.spec = replace(self.spec, num_classes=count)
        self.stacks = self._build_stacks(self.spec).to(next(self.parameters())).train(self.training)

    def _select_inputs(self, features: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Return the feature map of each stack, and the one at ``context_index``."""
        sorted_features = features
        if self._version >= 2:
            sorted_features = sorted(features, key=lambda level: -level.shape[2] - level.shape[3])
        if self.pyramid is not None:
            features = sorted_features = self.pyramid(sorted_features)
        if not all(-len(features) <= index < len(features) for index in self.in_indices):
            raise ValueError(f'in_indices is {self.in_indices}, but the head was given {len(features)} feature maps.')
        context = None if self.context_index is None else features[self.context_index]
        if not self.uses_finest_map:
            return [features[index] for index in self.in_indices], context
        matching_levels = [level for level in sorted_features if level.shape[1] == self.spec.in_channels]
        if not matching_levels:
            channels = [level.shape[1] for level in features]
            raise ValueError(f'in_channels is {self.in_channels}, but the feature maps have {channels} channels.')
        return matching_levels[:1], context

    def forward(self, features: Sequence[Tensor]) -> tuple[tuple[Tensor, Tensor], ...]:
        """Return each stack's top-left and bottom-right logits ``Tensor[B, C, H, W]``. C is 1 for shared corners."""
        levels, _ = self._select_inputs(features)
        outputs = (stack(level) for stack, level in zip(self.stacks, levels, strict=True))
        return tuple((maps.top_left.logits, maps.bottom_right.logits) for maps in outputs)

    def loss(self, features: Sequence[Tensor], batch_data_samples: SampleList) -> dict[str, Tensor]:
        """Compute the losses, each summed over the stacks."""
        ground_truth = pad_ground_truth(batch_data_samples, self.num_classes, features[0].device)
        return self.compute_losses(features, ground_truth, get_input_size(batch_data_samples))

    def compute_losses(
        self, features: Sequence[Tensor], ground_truth: GroundTruth, input_size: tuple[int, int]
    ) -> dict[str, Tensor]:
        """Compute :meth:`loss` from tensors only, for a network input of ``input_size`` (height, width)."""
        targets_by_shape: dict[tuple[int, ...], Targets] = {}
        losses: dict[str, Tensor] = {}
        levels, context = self._select_inputs(features)
        for stack, level in zip(self.stacks, levels, strict=True):
            shape = (stack.heatmap_channels, *level.shape[2:])
            if shape not in targets_by_shape:
                targets_by_shape[shape] = self.assigner.assign(ground_truth, shape, input_size)
            for name, value in stack.loss(stack(level, context), targets_by_shape[shape]).items():
                losses[name] = losses[name] + value if name in losses else value
        return losses

    def predict(
        self, features: Sequence[Tensor], batch_data_samples: SampleList, rescale: bool = False
    ) -> list[InstanceData]:
        """Return each image's ``bboxes``, ``scores`` and ``labels``; with ``rescale``, in original-image pixels."""
        settings = DecodeSettings.from_cfg(self.test_cfg)
        if settings.flip:
            raise ValueError(
                'test_cfg.flip=True requires the detector cornernet_mmdet.CornerNet. With another detector, use --tta.'
            )
        image_transforms = get_image_transforms(batch_data_samples, rescale, features[0].device)
        candidates = self.decode_candidates(features, image_transforms, get_input_size(batch_data_samples), settings)
        return to_instances(apply_nms(candidates, settings.nms))

    def decode_candidates(
        self,
        features: Sequence[Tensor],
        image_transforms: Tensor,
        input_size: tuple[int, int],
        settings: DecodeSettings,
    ) -> Candidates:
        """Return the boxes before NMS, in image coordinates.

        Args:
            features: The feature maps of B images. With ``settings.flip``, those of their B flips follow in the batch.
            image_transforms: ``Tensor[B, 3, 2]`` from ``get_image_transforms``.
            input_size: The height and width of the network's input.
            settings: The decoding settings.
        """
        levels, context = self._select_inputs(features)
        level_index = find_finest_level(levels)
        level = levels[level_index]
        stack = self.stacks[level_index]
        map_size = (level.shape[2], level.shape[3])
        candidates = stack.decode_boxes(stack(level, context), settings, input_size[1] / map_size[1])
        view_count = 2 if settings.flip else 1
        views = zip(*candidates.map_fields(lambda field: field.unflatten(0, (view_count, -1))), strict=True)
        return concatenate_candidates(
            [
                map_to_image(Candidates(*view), image_transforms, map_size, input_size, is_flipped=index == 1)
                for index, view in enumerate(views)
            ]
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        self._version = local_metadata.get('version', self._version)
        rename_mmdet_keys(state_dict, prefix)
        if self._is_loading_for_inference():
            self._check_corner_sharing(state_dict, f'{prefix}stacks.0.')
            self._adopt_num_classes(state_dict, f'{prefix}stacks.0.')
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def _is_loading_for_inference(self) -> bool:
        """Return whether a non-strict load is filling a model that was built only for inference.

        ``init_detector`` and ``DetInferencer`` load that way, and would predict with random weights wherever the config
        does not match the checkpoint. A model for training is initialized, or is an averaged copy without gradients.
        """
        return compat.is_loading_leniently.get() and not self.is_init and next(self.parameters()).requires_grad

    def _check_corner_sharing(self, state_dict: dict[str, Any], stack_prefix: str) -> None:
        """Raise if the weights of a ``VerifierGrouping`` head are loaded into a ``SharedVerifierGrouping`` head."""
        has_verifier = f'{stack_prefix}grouping.rating.bias' in state_dict
        has_shared_corners = f'{stack_prefix}grouping.from_size.weight' in state_dict
        if has_verifier and not has_shared_corners and isinstance(self.stacks[0].grouping, SharedVerifierGrouping):
            raise InputError(
                'The checkpoint has a VerifierGrouping, but bbox_head.grouping in the config is a '
                'SharedVerifierGrouping. Open the checkpoint with cornernet_mmdet.Detector, or with the config that '
                'its run saved in the work directory.'
            )

    def _adopt_num_classes(self, state_dict: dict[str, Any], stack_prefix: str) -> None:
        """Rebuild the stacks if ``state_dict`` has a different number of classes."""
        class_layer = 'grouping.rating' if self.stacks[0].grouping.shares_corners else 'top_left.heatmap.out'
        bias = state_dict.get(f'{stack_prefix}{class_layer}.bias')
        if bias is None or len(bias) == self.num_classes:
            return
        message = f"The head is rebuilt for the checkpoint's {len(bias)} classes; the config has {self.num_classes}."
        print_log(message, 'current', logging.WARNING)
        self.set_num_classes(len(bias))
