"""Weights, losses, gradients and boxes, checked against MMDetection's CornerNet."""

import copy

import numpy as np
import pytest
import torch
from mmdet.models.utils import gaussian_radius
from mmdet.registry import MODELS
from mmengine.dataset import Compose, pseudo_collate
from mmengine.runner import load_checkpoint
from mmengine.structures import InstanceData

from cornernet_mmdet.checkpoints.key_mapping import convert_mmdet_key
from cornernet_mmdet.keypoints.structures import GroundTruth
from cornernet_mmdet.models.task_modules import assigner

from ..helpers import compute_match_ratio, compute_relative_error, load_config, predict_instances
from ..mmdet_cornernet import (
    SMALL_OVERRIDES,
    build_small_mmdet_cornernet,
    load_mmdet_cornernet_config,
    make_training_batch,
)


@pytest.fixture(scope='module')
def shared_models(tmp_path_factory):
    torch.manual_seed(0)
    _, reference = build_small_mmdet_cornernet()
    path = tmp_path_factory.mktemp('mmdet') / 'reference.pth'
    torch.save(dict(state_dict=reference.state_dict()), path)
    model = MODELS.build(load_config('cornernet_hg104', **SMALL_OVERRIDES, **{'model.test_cfg.flip': False}).model)
    load_checkpoint(model, str(path), strict=True)
    return reference, model.eval()


@pytest.fixture
def models(shared_models):
    """MMDetection's CornerNet and this package's, with the same weights."""
    return copy.deepcopy(shared_models)


def make_test_batch(cfg, image):
    loader, *transforms = cfg.test_pipeline
    pipeline = Compose([dict(loader, type='LoadImageFromNDArray'), *transforms])
    return pseudo_collate([pipeline(dict(img=image, img_id=0))])


def test_full_size_state_dict_loads_strictly():
    with torch.device('meta'):
        reference = MODELS.build(load_mmdet_cornernet_config().model)
        model = MODELS.build(load_config('cornernet_hg104').model)
    assert type(reference).__module__.startswith('mmdet.')
    assert type(reference.bbox_head).__module__.startswith('mmdet.')
    assert sum(weight.numel() for weight in model.parameters()) == 201_035_212
    assert model.load_state_dict(reference.state_dict(), assign=True) == ([], [])


@pytest.mark.parametrize('channels_last', [False, True])
def test_losses_and_gradients_match(models, channels_last):
    reference, model = models
    batch = make_training_batch()
    dtype = torch.float32
    if channels_last:
        model.prepare_for_training()
        # This layout rounds differently. In float32 that flips enough ReLUs to make the reference differ from itself.
        dtype = torch.float64
    logs = []
    for detector in (model, reference):
        data = detector.to(dtype).train().data_preprocessor(batch, True)
        loss, log = detector.parse_losses(detector.loss(data['inputs'].to(dtype), data['data_samples']))
        loss.backward()
        logs.append(dict(log))
    torch.testing.assert_close(*logs, rtol=1e-4, atol=0, check_dtype=False)

    parameters = dict(model.named_parameters())
    key_map = {name: name for name in parameters if name.startswith('backbone')}
    for name, _ in reference.bbox_head.named_parameters():
        key_map[f'bbox_head.{name}'] = f'bbox_head.{convert_mmdet_key(name)}'
    assert sorted(key_map.values()) == sorted(parameters)
    gradients = [parameters[key_map[name]].grad for name, _ in reference.named_parameters()]
    assert compute_relative_error(gradients, [weight.grad for weight in reference.parameters()]) < 1e-4


@pytest.mark.parametrize('size', [(126, 126), (100, 190)])
def test_boxes_and_scores_match(models, size, float32):
    reference, model = models
    image = np.random.randint(0, 256, (*size, 3), np.uint8)
    with torch.no_grad():
        data = reference.data_preprocessor(make_test_batch(load_mmdet_cornernet_config(), image))
        metas = [data['data_samples'][0].metainfo]
        (candidates,) = reference.bbox_head.predict_by_feat(*reference(data['inputs']), metas, with_nms=False)
    # MMDetection's CornerNet does not clip boxes that extend into the padding.
    candidates.bboxes = torch.minimum(candidates.bboxes, torch.tensor(size[::-1] * 2))
    candidates = candidates[(candidates.bboxes[:, 2:] > candidates.bboxes[:, :2]).all(1)]
    rows = torch.cat([candidates.bboxes, candidates.scores[:, None]], 1)
    rows, labels = reference.bbox_head._bboxes_nms(rows, candidates.labels, reference.test_cfg)
    expected = InstanceData(bboxes=rows[:, :4], scores=rows[:, 4], labels=labels)

    (actual,) = predict_instances(model, make_test_batch(load_config('cornernet_hg104'), image))
    assert len(actual) == len(expected) > 20
    assert compute_match_ratio(expected, actual) == 1


def test_radius_matches_for_every_box_size(monkeypatch):
    monkeypatch.setattr(assigner, 'compute_point_targets', lambda *args: None)  # heatmaps of 16,384 objects are slow
    sizes = torch.cartesian_prod(torch.arange(1, 129), torch.arange(1, 129))
    boxes = torch.cat([torch.zeros_like(sizes), sizes], 1).float()[None]
    labels = torch.zeros(1, len(sizes), dtype=torch.long)
    targets = assigner.CornerAssigner().assign(GroundTruth(boxes, labels, labels.bool()), (1, 128, 128), (128, 128))
    expected = [int(gaussian_radius((height, width), 0.3)) for width, height in sizes.tolist()]
    assert targets.objects.radii[0].tolist() == expected
