"""Conversion of external CornerNet checkpoints, tested with random weights in the layouts of the published files."""

import copy
import json

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, init_detector
from mmengine.registry import init_default_scope

from cornernet_mmdet import Detector
from cornernet_mmdet.checkpoints.checkpoint import Checkpoint
from cornernet_mmdet.keypoints.sampling import gather_patches
from cornernet_mmdet.utils.errors import InputError

from .. import original_weights
from ..dataset_writers import make_coco_dict, write_file, write_images
from ..helpers import CONFIGS
from ..mmdet_cornernet import build_small_mmdet_cornernet
from ..runs import build_checkpointing_runner, invoke_cli
from ..stored import FORMAT_2

# mmengine would substitute an environment variable for the last name, if it reached the config text unescaped.
CLASS_NAMES = ['disc', 'box', 'triangle', 'star', '{{$HOME:x}}']
NORMALIZATION = dict(mean=[10.0, 20.0, 30.0], std=[50.0, 60.0, 70.0])


@pytest.fixture(scope='module')
def image(scenes):
    return cv2.imread(str(scenes / 'val/00001.jpg'))[:100, :141].copy()


@torch.no_grad()
def compute_corner_maps(model, image):
    """Return the last stack's dense maps in the layout of ``original_weights.Network``."""
    inputs = model.data_preprocessor(dict(inputs=[torch.from_numpy(image).permute(2, 0, 1)]))['inputs']
    stack = model.bbox_head.stacks[-1]
    stack_outputs = stack(model.extract_feat(inputs)[-1])
    maps_by_corner = []
    for corner in ('top_left', 'bottom_right'):
        features, logits = getattr(stack_outputs, corner)
        map_size = logits.shape[2:]
        cells = torch.cartesian_prod(*map(torch.arange, map_size)).flip(1)[None]
        patches = gather_patches(features, cells)
        branches = getattr(stack.grouping, f'{corner}_embedding'), getattr(stack, corner).offset
        maps_by_corner.append([logits, *(branch(patches).mT.unflatten(2, map_size) for branch in branches)])
    return maps_by_corner


def build_mmdet_model(stack_count):
    return build_small_mmdet_cornernet(
        **{
            'model.data_preprocessor': dict(NORMALIZATION, bgr_to_rgb=False),
            'model.test_cfg.max_per_img': 7,
            'model.backbone.num_stacks': stack_count,
            'model.bbox_head.num_feat_levels': stack_count,
        }
    )


@pytest.fixture(scope='module')
def mmdet_models():
    """MMDetection's config and CornerNet for each number of stacks."""
    # A module-scoped fixture is set up before the autouse fixture that does this for each test.
    init_default_scope('mmdet')
    torch.manual_seed(0)
    return {stack_count: build_mmdet_model(stack_count) for stack_count in (1, 2)}


def save_mmdet_checkpoint(path, cfg, model, mmdet_version=3, class_names=CLASS_NAMES):
    cfg = copy.deepcopy(cfg)
    if mmdet_version == 2:
        cfg.img_norm_cfg = dict(NORMALIZATION, to_rgb=cfg.model.pop('data_preprocessor').bgr_to_rgb)
        meta = dict(config=cfg.pretty_text, CLASSES=class_names, mmdet_version='2.3.0')
    else:
        meta = dict(cfg=cfg.pretty_text, dataset_meta=dict(classes=class_names))
    torch.save(dict(meta=meta, state_dict=model.state_dict(), optimizer={}), path)
    return path


@pytest.mark.parametrize('lite', [False, True])
def test_authors_weights_give_same_maps_after_conversion(lite, image, tmp_path):
    network = original_weights.Network(lite)
    expected_maps = network(image)
    source_path = network.save(tmp_path / 'CornerNet_500000.pkl')
    output_path = tmp_path / 'new directory' / 'converted.pth'
    assert "authors'" in invoke_cli('convert', source_path, '--out', output_path).stderr
    assert torch.load(output_path)['meta']['spec']['preset'] == 'tiny'

    detector = Detector(output_path)
    assert detector.classes[:2] == ['person', 'bicycle']
    torch.testing.assert_close(compute_corner_maps(detector.model, image), expected_maps, atol=1e-4, rtol=1e-4)
    boxes = detector(image, 0).boxes
    assert len(boxes) > 0
    assert np.array_equal(Detector(source_path)(image, 0).boxes, boxes)
    inferencer = DetInferencer(weights=str(output_path), device='cpu', show_progress=False)
    (prediction,) = inferencer(image)['predictions']
    assert np.allclose(prediction['bboxes'], boxes)


def test_authors_normalization_overrides_config(image, tmp_path):
    network = original_weights.Network()
    expected_maps = network(image)
    invoke_cli('convert', network.save(tmp_path / 'a.pkl'), '--out', tmp_path / 'a.pth')
    backbone = dict(downsample_times=2, stage_channels=[16, 24, 32], stage_blocks=[2, 2, 3], feat_channel=16)
    options = dict(model=dict(backbone=backbone, bbox_head=dict(in_channels=16)))
    model = init_detector(CONFIGS / 'cornernet_hg104.py', str(tmp_path / 'a.pth'), device='cpu', cfg_options=options)
    torch.testing.assert_close(compute_corner_maps(model, image), expected_maps, atol=1e-4, rtol=1e-4)


def test_full_size_layout_has_parameter_count_of_paper(tmp_path):
    network = original_weights.Network(
        channels=(256, 256, 384, 384, 384, 512), blocks=(2, 2, 2, 2, 2, 4), pooling_channels=128
    )
    with torch.device('meta'):
        network.compute_maps(torch.zeros(1, 3, 255, 255))
    # Each tensor stores a single integer, which keeps the file small and needs no check for finite values.
    network.weights = {
        key: torch.zeros(1, dtype=torch.int8).expand(value.shape) for key, value in network.weights.items()
    }
    weights = Checkpoint.read(network.save(tmp_path / 'a.pkl')).content['state_dict']
    assert sum(value.numel() for key, value in weights.items() if key.endswith(('weight', 'bias'))) == 201_035_212


@pytest.mark.parametrize('mmdet_version, stack_count', [(2, 2), (3, 2), (3, 1)])
def test_mmdet_checkpoint_keeps_classes_and_settings(mmdet_version, stack_count, mmdet_models, image, tmp_path):
    cfg, mmdet_model = mmdet_models[stack_count]
    output_path = tmp_path / 'converted.pth'
    source_path = save_mmdet_checkpoint(tmp_path / 'mmdet.pth', cfg, mmdet_model, mmdet_version)
    invoke_cli('convert', source_path, '--out', output_path)
    detector = Detector(output_path)
    image = np.pad(image, ((0, 26), (0, 0), (0, 0)))[:, :126].copy()
    assert detector.classes == CLASS_NAMES
    assert len(detector(image, 0).boxes) == 7

    # Our preprocessor pads 126 pixels to 127 with the mean color.
    padded_image = cv2.copyMakeBorder(image, 0, 1, 0, 1, cv2.BORDER_CONSTANT, value=NORMALIZATION['mean'])
    batch = mmdet_model.data_preprocessor(dict(inputs=[torch.from_numpy(padded_image).permute(2, 0, 1)]))
    with torch.no_grad():
        outputs = mmdet_model(batch['inputs'])
    expected_maps = [[stack_maps[-1] for stack_maps in outputs[corner_index::2]] for corner_index in range(2)]
    torch.testing.assert_close(compute_corner_maps(detector.model, image), expected_maps, atol=1e-4, rtol=1e-4)
    if mmdet_version == 2:
        for split in ('train', 'val'):
            images = {f'{split}.jpg': ((60, 40), [('disc', 10, 10, 30, 30)])}
            write_file(tmp_path / f'data/annotations/{split}.json', json.dumps(make_coco_dict(images, ['disc'])))
            write_images(tmp_path / 'data' / split, images)
        assert json.loads(invoke_cli('evaluate', output_path, tmp_path / 'data', '--json').stdout)['images'] == 1


def test_too_few_class_names_require_matching_config(mmdet_models, image, tmp_path):
    cfg, model = mmdet_models[1]
    path = save_mmdet_checkpoint(tmp_path / 'mmdet.pth', cfg, model, class_names=CLASS_NAMES[:2])
    with pytest.raises(InputError, match='names 2 classes, and has 5'):
        Detector(path)

    cfg = copy.deepcopy(cfg)
    cfg.train_dataloader.dataset.metainfo = dict(classes=CLASS_NAMES[:2])
    detector = Detector(save_mmdet_checkpoint(path, cfg, model, class_names=CLASS_NAMES[:2]))
    assert detector.model.bbox_head.num_classes == 2
    assert set(detector(image[:, :100], 0).names) <= set(CLASS_NAMES[:2])


def test_bare_weights_get_numbered_or_user_class_names(mmdet_models, tmp_path):
    source_path = tmp_path / 'mmdet.pth'
    output_path = tmp_path / 'converted.pth'
    torch.save(mmdet_models[1][1].state_dict(), source_path)
    assert 'no readable config' in invoke_cli('convert', source_path, '--out', output_path).stderr
    assert Detector(output_path).classes[-1] == 'class 4'
    invoke_cli('convert', source_path, '--out', output_path, '--classes', 'a, b,c d,e,猫')
    assert Detector(output_path).classes == ['a', 'b', 'c d', 'e', '猫']
    with pytest.raises(InputError, match='--classes must have 5 distinct names'):
        invoke_cli('convert', source_path, '--out', output_path, '--classes', 'a,b,c,d,a')
    with pytest.raises(InputError, match='must not be the input'):
        invoke_cli('convert', source_path, '--out', tmp_path / '.' / source_path.name)


def test_class_names_of_native_checkpoint_cannot_be_replaced():
    with pytest.raises(InputError, match='--classes cannot change'):
        Checkpoint.read(FORMAT_2, ['a', 'b', 'c', 'd'])


def replace_all_weights(weights):
    weights.clear()
    weights['fc.weight'] = torch.zeros(1)


@pytest.mark.parametrize(
    'edit, message',
    [
        (lambda weights: weights.update({'ct_heats.0.1.bias': torch.zeros(80)}), "unexpected .* 'ct_heats.0.1.bias'"),
        (lambda weights: weights.update({'br_heats.1.1.bias': torch.zeros(3)}), "unexpected .* 'br_heats.1.1.bias'"),
        (lambda weights: weights.pop('cnvs.1.bn.bias'), "missing keys 'backbone.out_convs.1.bn.bias'"),
        (lambda weights: weights.pop('tl_heats.0.1.bias'), "missing keys '.*heatmap.out.bias'"),
        (replace_all_weights, "unexpected keys 'fc.weight'"),
    ],
)
def test_unknown_layout_is_rejected_with_its_keys(edit, message, tmp_path):
    network = original_weights.Network()
    network.compute_maps(torch.randn(1, 3, 63, 63))
    edit(network.weights)
    with pytest.raises(InputError, match=f'a.pkl: Unknown weight layout: {message}'):
        invoke_cli('convert', network.save(tmp_path / 'a.pkl'), '--out', tmp_path / 'a.pth')
    assert [path.name for path in tmp_path.iterdir()] == ['a.pkl']


def test_mmdet_run_cannot_be_resumed(mmdet_models, scenes, tmp_path):
    path = save_mmdet_checkpoint(tmp_path / 'mmdet.pth', *mmdet_models[1])
    with pytest.raises(InputError, match='use load_from without resume'):
        build_checkpointing_runner(scenes, tmp_path, load_from=str(path), resume=True).train()
