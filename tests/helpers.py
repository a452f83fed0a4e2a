"""Builders of small models, batches and detectors, and metrics for comparing their outputs."""

from pathlib import Path

import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.structures import InstanceData

from cornernet_mmdet import Detector
from cornernet_mmdet.inference.backends.pytorch import TorchBackend
from cornernet_mmdet.spec import ModelSpec, Preprocessing

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / 'configs'
DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'
GROUPINGS = ['EmbeddingGrouping', 'TripletGrouping', 'VerifierGrouping', 'SharedVerifierGrouping']
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA GPU')


def load_config(name, **overrides):
    cfg = Config.fromfile(CONFIGS / f'{name}.py')
    cfg.merge_from_dict(overrides)
    return cfg


def make_small_model_cfg(grouping='EmbeddingGrouping', stacks=1, width=16, **overrides):
    backbone = dict(num_stacks=stacks, downsample_times=2, stage_channels=[width] * 3, stage_blocks=[1] * 3)
    head = dict(num_classes=3, in_channels=width, in_indices=list(range(stacks)), prior=0.1)
    cfg = Config(
        dict(
            type='cornernet_mmdet.CornerNet',
            backbone=dict(backbone, type='cornernet_mmdet.HourglassNet', feat_channel=width),
            bbox_head=dict(head, type='cornernet_mmdet.CornerHead', grouping=dict(type=f'cornernet_mmdet.{grouping}')),
        )
    )
    cfg.merge_from_dict(overrides)
    return cfg.to_dict() | ({'backbone': overrides['backbone']} if 'backbone' in overrides else {})


def build_small_model(*args, **overrides):
    return MODELS.build(make_small_model_cfg(*args, **overrides))


def build_test_optim_wrapper(model, max_norm=0.5, prepare=True, **settings):
    if prepare and hasattr(model, 'prepare_for_training'):  # as the Runner does
        model.prepare_for_training()
    defaults = dict(optimizer=dict(type='AdamW', lr=1e-3, eps=1e-3), clip_grad=dict(max_norm=max_norm), dtype=None)
    return build_optim_wrapper(
        model, dict(defaults | settings, constructor='cornernet_mmdet.FastOptimWrapperConstructor')
    )


def make_instances(boxes, labels=None):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    labels = torch.zeros(len(boxes)) if labels is None else torch.as_tensor(labels)
    return InstanceData(bboxes=boxes, labels=labels.long())


def make_sample(boxes=(), labels=None, size=(64, 64), **meta):
    meta = dict(ori_shape=size, img_shape=size, batch_input_shape=size) | meta
    return DetDataSample(metainfo=meta, gt_instances=make_instances(boxes, labels))


def make_random_boxes(count, side=64):
    corners = torch.rand(count, 2, 2).sort(1).values * (side - 4)
    return (corners + torch.tensor([[0], [4]])).reshape(-1, 4)


def make_random_batch(counts=(3, 5), size=(64, 64), classes=3):
    """Return a batch as a data loader yields it, with ``counts[i]`` boxes in image ``i``."""
    return dict(
        inputs=[torch.randint(256, (3, *size), dtype=torch.uint8) for _ in counts],
        data_samples=[make_sample(make_random_boxes(n, min(size)), torch.randint(classes, (n,)), size) for n in counts],
    )


def compute_losses(model, batch):
    return model(**model.data_preprocessor(batch, True), mode='loss')


def calibrate_batch_norms(model, batch):
    """Give an untrained model running statistics that fit its activations, and put it in eval mode."""
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        compute_losses(model.train(), batch)
    for norm in norms:
        norm.momentum = 0.1
    return model.eval()


def predict_instances(model, batch):
    with torch.no_grad():
        return [result.pred_instances for result in model.test_step(batch)]


def compute_match_ratio(expected, actual, pixels=1e-2, score=1e-4):
    """Return the fraction of ``expected`` detections that ``actual`` has too, within the two tolerances."""
    expected, actual = expected.cpu(), actual.cpu()
    boxes_match = (expected.bboxes[:, None] - actual.bboxes).abs().amax(-1) <= pixels
    scores_match = (expected.labels[:, None] == actual.labels) & (
        (expected.scores[:, None] - actual.scores).abs() <= score
    )
    return (boxes_match & scores_match).any(1).float().mean().item()


def compute_relative_error(actual, expected):
    actual, expected = (torch.cat([t.flatten() for t in x]) if isinstance(x, list) else x for x in (actual, expected))
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-12)).item()


def make_detector(model, classes='abc', size=(320, 320)):
    spec = ModelSpec(tuple(classes), Preprocessing(size), decoding=dict(model.test_cfg))
    return Detector(TorchBackend(model, spec))
