"""Decoding from pixels to boxes, mostly with scripted network outputs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import MODELS
from mmengine.dataset import Compose, pseudo_collate

from ..helpers import (
    GROUPINGS,
    build_small_model,
    calibrate_batch_norms,
    compute_match_ratio,
    load_config,
    make_random_batch,
    make_sample,
    predict_instances,
)
from ..scripted_model import build_scripted_model, draw_white_rectangle, find_white_rectangle


@pytest.fixture(scope='module')
def rectangle_models():
    """Detectors of a white rectangle, keyed by ``test_cfg.flip``."""
    return {flip: build_scripted_model(find_white_rectangle, flip=flip) for flip in (False, True)}


def make_batch(images, *transforms):
    pipeline = Compose([dict(type='LoadImageFromNDArray'), *transforms, dict(type='PackDetInputs')])
    return pseudo_collate([pipeline(dict(img=image)) for image in images])


def detect_scripted_objects(objects, size=(127, 127), **settings):
    """Return the detections on a blank image for which the network reports ``objects``."""
    model = build_scripted_model(lambda view: objects, **settings)
    (detections,) = predict_instances(model, make_batch([np.zeros((*size, 3), np.uint8)]))
    return detections


def assert_boxes_close(detections, expected, atol=1e-3):
    torch.testing.assert_close(detections.bboxes, torch.tensor(expected, dtype=torch.float32), atol=atol, rtol=0)


def make_object_grid(count):
    origins = [(4 + 24 * (index % 40), 4 + 24 * (index // 40)) for index in range(count)]
    return [[x, y, x + 14, y + 14, 0, 0.9] for x, y in origins]


@pytest.mark.parametrize('grouping', GROUPINGS)
def test_scripted_objects_are_decoded(grouping):
    detections = detect_scripted_objects([[8.5, 9, 40, 41.5, 2, 0.9], [60, 20, 100, 90, 0, 0.7]], grouping=grouping)
    assert_boxes_close(detections, [[8.5, 9, 40, 41.5], [60, 20, 100, 90]])
    assert detections.labels.tolist() == [2, 0]
    # The verifiers' class score is 1 here, so a box's score is a root of its pair's score.
    exponent = dict(VerifierGrouping=2, SharedVerifierGrouping=2.5).get(grouping, 1)
    assert (detections.scores**exponent).tolist() == pytest.approx([0.9, 0.7], abs=1e-4)


def test_shared_verifier_returns_second_class_with_lower_score():
    model = build_scripted_model(lambda view: [[8, 8, 40, 40, 0, 0.9]], grouping='SharedVerifierGrouping')

    def score_boxes(maps, boxes):
        return torch.tensor([0.2, 0.8, 0.4]).logit().expand(*boxes.shape[:2], 3), torch.zeros_like(boxes)

    model.bbox_head.stacks[0].grouping._score_boxes = score_boxes
    (detections,) = predict_instances(model, make_batch([np.zeros((127, 127, 3), np.uint8)]))
    top_score = 0.9**0.4 * 0.8**0.6
    assert detections.labels.tolist() == [1, 2]
    assert detections.scores.tolist() == pytest.approx([top_score, top_score / 4], abs=1e-3)


def test_score_thr_drops_boxes():
    objects = [[8, 8, 40, 40, 0, 0.95], [60, 60, 100, 100, 0, 0.85]]
    assert detect_scripted_objects(objects, score_thr=0.9).scores.tolist() == pytest.approx([0.95])
    assert detect_scripted_objects(objects, score_thr=0.99).bboxes.shape == (0, 4)


def test_corners_in_padding_are_clipped_and_empty_boxes_dropped():
    objects = [[39, 39, 123, 70, 0, 0.9], [100, 100, 120, 120, 1, 0.8], [2, 2, 20, 20, 1, 0.8]]
    assert_boxes_close(detect_scripted_objects(objects, size=(64, 64)), [[8, 8, 64, 39]])


def test_labels_match_boxes_without_max_per_img():
    objects = [[8, 8, 48, 48, 0, 0.9], [16, 8, 56, 48, 0, 0.8], [70, 70, 100, 100, 2, 0.7]]
    detections = detect_scripted_objects(objects, max_per_img=-1, score_thr=0.1)
    assert_boxes_close(detections, [objects[index][:4] for index in (0, 2, 1)])
    assert detections.labels.tolist() == [0, 2, 0]


@pytest.mark.parametrize('grouping', GROUPINGS)
@pytest.mark.parametrize('corner_topk', [1, 20, 100])
def test_corner_topk_works_below_and_above_heatmap_size(grouping, corner_topk):
    test_cfg = dict(corner_topk=corner_topk, score_thr=0, distance_threshold=1e9)
    model = build_small_model(grouping, test_cfg=test_cfg, **{'bbox_head.num_classes': 1}).eval()
    (detections,) = predict_instances(model, make_random_batch([0], (32, 32)))  # one class and 64 cells
    assert len(detections) <= corner_topk**2
    assert (detections.bboxes[:, 2:] > detections.bboxes[:, :2]).all()
    detections = detect_scripted_objects([[8, 8, 40, 40, 0, 0.9]], corner_topk=corner_topk, grouping=grouping)
    assert_boxes_close(detections, [[8, 8, 40, 40]])


def test_pipeline_resize_is_undone(rectangle_models):
    batch = make_batch([draw_white_rectangle(128, 128, (16, 16, 80, 80))], dict(type='Resize', scale_factor=0.5))
    assert_boxes_close(predict_instances(rectangle_models[False], batch)[0], [[16, 16, 80, 80]])


@given(data=st.data(), flip=st.booleans(), scale=st.sampled_from([0.5, 1.0, 1.5]))
def test_boxes_map_to_each_image_of_a_mixed_size_batch(rectangle_models, data, flip, scale):
    boxes = []
    images = []
    for _ in range(2):
        width, height = data.draw(st.integers(60, 300)), data.draw(st.integers(60, 300))
        x, y = data.draw(st.integers(0, width - 30)), data.draw(st.integers(0, height - 30))
        boxes.append([x, y, data.draw(st.integers(x + 30, width)), data.draw(st.integers(y + 30, height))])
        images.append(draw_white_rectangle(width, height, boxes[-1]))
    results = predict_instances(rectangle_models[flip], make_batch(images, dict(type='Resize', scale_factor=scale)))
    view_count = 2 if flip else 1
    for detections, box in zip(results, boxes, strict=True):
        assert_boxes_close(detections, [box] * view_count, atol=1e-3 if scale == 1 else 1 / scale + 0.1)


def test_random_center_crop_pad_border_is_undone(rectangle_models):
    pad = dict(mean=[0] * 3, std=[1] * 3, to_rgb=False, crop_size=None, ratios=None, border=None, test_mode=True)
    image = draw_white_rectangle(70, 50, (10, 12, 40, 44)).astype(np.float32)
    results = Compose([dict(type='LoadImageFromNDArray'), dict(pad, type='RandomCenterCropPad')])(dict(img=image))
    sample = make_sample(size=(50, 70), border=results['border'])
    batch = dict(inputs=[torch.from_numpy(results['img']).permute(2, 0, 1)], data_samples=[sample])
    assert_boxes_close(predict_instances(rectangle_models[False], batch)[0], [[10, 12, 40, 44]])


def test_flip_runs_nms_once():
    def find_objects(view):
        is_flipped = view[0, 0, 0] < 0
        return [] if is_flipped else [[8, 8, 68, 48, 0, 0.9], [28, 8, 88, 48, 0, 0.8]]

    batch = make_batch([draw_white_rectangle(127, 127, (0, 0, 4, 4))])
    (detections,) = predict_instances(build_scripted_model(find_objects, flip=True), batch)
    assert detections.scores.tolist() == pytest.approx([0.9, 0.485], abs=1e-3)


def test_multi_scale_views_are_merged(rectangle_models):
    cfg = load_config('cornernet_hg104')
    pipeline = Compose([dict(type='LoadImageFromNDArray'), cfg.tta_pipeline[1]])
    views = pipeline(dict(img=draw_white_rectangle(200, 120, (40, 24, 160, 96))))
    model = MODELS.build(dict(cfg.tta_model, module=rectangle_models[True]))
    (detections,) = predict_instances(model, pseudo_collate([views]))
    assert sorted(view.shape[2] for view in views['inputs']) == [100, 150, 200, 250, 300]
    assert_boxes_close(detections[:1], [[40, 24, 160, 96]], atol=0.2)
    assert detections.scores[:3].tolist() == pytest.approx([0.9, 0.9 * np.exp(-2), 0.9 * np.exp(-4)], abs=5e-3)


@pytest.mark.parametrize('grouping', GROUPINGS)
@pytest.mark.parametrize('count, max_per_img', [(150, 300), (1000, 1000), (1000, -1)])
def test_crowded_image_returns_every_object(grouping, count, max_per_img):
    objects = make_object_grid(count)
    settings = dict(max_per_img=max_per_img, score_thr=0.8, grouping=grouping)
    detections = detect_scripted_objects(objects, size=(639, 1023), **settings)
    assert sorted(detections.bboxes.round().tolist()) == sorted(row[:4] for row in objects)


@pytest.mark.parametrize('settings', [dict(dimensions=2), dict(per_class=True), dict(per_class=True, dimensions=3)])
def test_embedding_variants_produce_boxes(settings):
    model = build_small_model(**{'bbox_head.grouping': settings})
    batch = make_random_batch()
    assert all(len(detections) for detections in predict_instances(calibrate_batch_norms(model, batch), batch))


def test_per_class_embedding_is_selected_by_label():
    model = build_small_model(**{'bbox_head.grouping': dict(per_class=True, dimensions=2)})
    grouping = model.bbox_head.stacks[0].grouping
    embeddings = grouping._select_embeddings(torch.arange(6).expand(1, 2, 6), torch.tensor([[2, 0]]))
    assert embeddings.tolist() == [[[4, 5], [0, 1]]]


def test_channels_last_features_give_same_boxes():
    head = build_small_model(fast=False).bbox_head.eval()
    features = torch.randn(1, 16, 16, 16)
    with torch.no_grad():
        (expected,) = head.predict([features], [make_sample()])
        (actual,) = head.predict([features.contiguous(memory_format=torch.channels_last)], [make_sample()])
    assert len(expected) > 10
    assert compute_match_ratio(expected, actual) == 1


def test_prediction_runs_only_last_stack():
    model = build_small_model(stacks=2, fast=False).eval()
    model.bbox_head.stacks[0] = None
    assert len(predict_instances(model, make_random_batch())) == 2


@pytest.mark.parametrize(
    'test_cfg, message',
    [
        (dict(corner_top_k=5), 'corner_top_k'),
        (dict(corner_topk=0), 'corner_topk'),
        (dict(max_per_img=10**6), 'max_per_img'),
        (dict(local_maximum_kernel=4), 'odd'),
        (dict(flip='no'), 'flip'),
        (dict(nms=dict(type='nms_rotated')), 'nms_rotated'),
        (dict(nms=dict(type='nms', iou_thr=0.5)), r"\['iou_thr'\]"),
    ],
)
def test_invalid_test_cfg_raises_at_build_time(test_cfg, message):
    with pytest.raises(ValueError, match=message):
        build_small_model(test_cfg=test_cfg)


def test_image_above_max_side_is_downscaled_and_boxes_are_mapped_back(rectangle_models):
    model = rectangle_models[False]
    data = model.data_preprocessor(make_batch([draw_white_rectangle(4000, 3000, (400, 600, 2000, 2400))]))
    assert data['inputs'].shape[2:] == (1151, 1535)
    for rescale in (True, False):
        (sample,) = model.predict(data['inputs'], data['data_samples'], rescale)
        assert_boxes_close(sample.pred_instances, [[400, 600, 2000, 2400]], atol=3)


@given(st.data(), st.booleans(), st.sampled_from([1, 4, 32, 128]), st.integers(0, 20), st.integers(70, 300))
def test_boxes_map_back_through_any_resize_padding_and_max_side(data, flip, divisor, margin, max_side):
    width, height, *resized = (data.draw(st.integers(100, 200)) for _ in range(4))
    x, y = data.draw(st.integers(0, width - 60)), data.draw(st.integers(0, height - 60))
    box = [x, y, data.draw(st.integers(x + 60, width)), data.draw(st.integers(y + 60, height))]
    model = build_scripted_model(find_white_rectangle, flip=flip)
    vars(model.data_preprocessor).update(pad_size_divisor=divisor, test_margin=margin, max_side=max_side)
    batch = make_batch([draw_white_rectangle(width, height, box)], dict(type='Resize', scale=tuple(resized)))
    (detections,) = predict_instances(model, batch)
    # Each of the two resizes can move an edge by one of its output pixels.
    tolerance = max(width / resized[0], height / resized[1]) * (1 + max(max(resized) / max_side, 1))
    view_count = 2 if flip else 1
    assert_boxes_close(detections, [box] * view_count, atol=tolerance)
