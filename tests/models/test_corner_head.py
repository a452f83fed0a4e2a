"""How ``CornerHead`` selects its feature maps, and which weights it accepts."""

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.runner import load_checkpoint

from cornernet_mmdet.utils.errors import InputError

from ..helpers import build_small_model, build_test_optim_wrapper, make_small_model_cfg


def build_head(**settings):
    return MODELS.build(dict(type='cornernet_mmdet.CornerHead', num_classes=1, in_channels=8) | settings).eval()


def get_heatmap_side(head, sides=(2, 4, 8), widths=(8, 8, 8)):
    return head([torch.zeros(1, width, side, side) for side, width in zip(sides, widths, strict=True)])[0][0].shape[2]


@pytest.mark.parametrize('settings, expected_side', [(dict(num_levels=3), 16), (dict(num_levels=2), 16), ({}, 8)])
def test_levels_are_ordered_by_stride(settings, expected_side):
    head = build_head(**settings)
    maps = [torch.randn(1, 8, side, side) for side in (8, 4, 2)]
    assert get_heatmap_side(head) == expected_side
    assert torch.equal(head(maps)[0][0], head(maps[::-1])[0][0])


def test_in_indices_and_in_channels_select_feature_map():
    assert get_heatmap_side(build_head(in_indices=[0])) == 2
    assert get_heatmap_side(build_head(), widths=(8, 8, 4)) == 4
    with pytest.raises(ValueError, match=r'in_channels is 8, but the feature maps have \[4, 4, 4\]'):
        get_heatmap_side(build_head(), widths=(4, 4, 4))


def test_state_dict_version_1_keeps_neck_order_after_resaving():
    weights = build_head(num_levels=3).state_dict()
    weights._metadata['']['version'] = 1
    for _ in range(2):
        (head := build_head(num_levels=3)).load_state_dict(weights)
        assert get_heatmap_side(head) == 4
        weights = head.state_dict()


def test_head_in_yolov3_predicts_on_finest_map():
    backbone = dict(type='MobileNetV2', out_indices=(2, 4, 6), widen_factor=0.25)
    neck = dict(type='YOLOV3Neck', num_scales=3, in_channels=[80, 24, 8], out_channels=[8] * 3)
    head = dict(type='cornernet_mmdet.CornerHead', num_classes=1, in_channels=8, num_levels=3)
    model = MODELS.build(dict(type='YOLOV3', backbone=backbone, neck=neck, bbox_head=head)).eval()
    assert model(torch.zeros(1, 3, 320, 320))[0][0].shape[2:] == (80, 80)


@pytest.mark.parametrize('detector_type', ['cornernet_mmdet.CornerNet', 'SingleStageDetector'])
def test_strict_loading_rejects_class_count_mismatch_at_any_depth(detector_type, tmp_path):
    def build_wrapped_detector(class_count):
        cfg = make_small_model_cfg(type=detector_type, **{'bbox_head.num_classes': class_count})
        return torch.nn.ModuleDict(dict(detector=MODELS.build(cfg)))

    model = build_wrapped_detector(7)
    torch.save(weights := build_wrapped_detector(4).state_dict(), tmp_path / 'a.pth')
    with pytest.raises(RuntimeError, match='size mismatch'):
        model.load_state_dict(weights)
    with pytest.raises(RuntimeError, match='size mismatch'):
        model.detector.load_state_dict(build_wrapped_detector(4).detector.state_dict())
    with pytest.raises(RuntimeError, match='size mismatch'):
        load_checkpoint(model, str(tmp_path / 'a.pth'), strict=True)
    assert model.detector.bbox_head.num_classes == 7


def test_lenient_loading_adopts_checkpoint_class_count(tmp_path):
    torch.save(build_small_model().state_dict(), tmp_path / 'a.pth')
    load_checkpoint(model := build_small_model(**{'bbox_head.num_classes': 7}), str(tmp_path / 'a.pth'))
    assert model.bbox_head.num_classes == 3


@pytest.mark.parametrize('detector_type', ['cornernet_mmdet.CornerNet', 'SingleStageDetector'])
@pytest.mark.parametrize('num_classes', [1, 3])
def test_lenient_loading_rejects_per_class_corners_for_shared_head(detector_type, num_classes, tmp_path):
    overrides = {'type': detector_type, 'bbox_head.num_classes': num_classes}
    torch.save(build_small_model('VerifierGrouping', **overrides).state_dict(), tmp_path / 'a.pth')
    with pytest.raises(InputError, match=r'cornernet_mmdet\.Detector, or with the config that its run saved'):
        load_checkpoint(build_small_model('SharedVerifierGrouping', **overrides), str(tmp_path / 'a.pth'))


def test_strict_loading_and_optimizer_construction_keep_modules_and_layout():
    model = build_small_model()

    def get_structure():
        modules = [(id(module), type(module)) for module in model.modules()]
        return modules, [weight.stride() for weight in model.parameters()]

    expected = get_structure()
    with pytest.raises(RuntimeError, match='size mismatch'):
        model.load_state_dict(build_small_model(**{'bbox_head.num_classes': 5}).state_dict())
    build_test_optim_wrapper(model, prepare=False)
    assert get_structure() == expected
