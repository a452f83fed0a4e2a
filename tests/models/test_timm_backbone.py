"""The timm backbone, its pretrained weights, and its fused copy."""

import pytest
import timm
import torch
from mmdet.registry import MODELS
from safetensors.torch import save_file

from cornernet_mmdet.checkpoints.model_builder import build_model
from cornernet_mmdet.checkpoints.spec_builder import build_spec_from_config
from cornernet_mmdet.models import TimmBackbone
from cornernet_mmdet.utils.errors import InputError

from ..helpers import (
    calibrate_batch_norms,
    compute_losses,
    compute_match_ratio,
    load_config,
    make_random_batch,
    predict_instances,
)
from ..processes import needs_real_data


def build_mobile_model(checkpoint=None):
    cfg = load_config('cornernet_mobile').model
    cfg.backbone.init_cfg = checkpoint and dict(type='Pretrained', checkpoint=str(checkpoint))
    cfg.bbox_head.num_classes = 3
    model = MODELS.build(cfg)
    model.init_weights()
    return model


def test_pretrained_weights_give_features_of_timm_classifier(tmp_path):
    classifier = timm.create_model('mobilenetv4_conv_small').eval()
    save_file(classifier.state_dict(), tmp_path / 'model.safetensors')
    backbone = build_mobile_model(tmp_path / 'model.safetensors').backbone.eval()
    images = torch.randn(1, 3, 64, 96)
    expected = classifier.forward_intermediates(images, [2, 3], intermediates_only=True)
    torch.testing.assert_close(list(backbone(images)[:2]), expected, rtol=0, atol=0)

    save_file({'conv1.weight': torch.ones(4, 4)}, tmp_path / 'other.safetensors')
    with pytest.raises(InputError, match='do not fit'):
        build_mobile_model(tmp_path / 'other.safetensors')


def test_frozen_layers_get_no_gradient_and_keep_statistics():
    model = build_mobile_model().train()
    sum(compute_losses(model, make_random_batch()).values()).backward()
    network = model.backbone.network
    block = network.blocks[2][0]
    assert [conv.weight.grad is None for conv in (network.conv_stem, block.dw_mid.conv, block.pw_exp.conv)] == [
        True,
        True,
        False,
    ]
    assert (network.bn1.num_batches_tracked, block.pw_exp.bn.num_batches_tracked) == (0, 1)
    assert all(param.grad is not None for param in model.parameters() if param.requires_grad)  # as DDP requires


def test_fused_copy_folds_norms_and_matches_plain_layers(float32):
    batch = make_random_batch(size=(80, 112))
    model = calibrate_batch_norms(build_mobile_model(), batch)
    model.test_cfg.score_thr = 0
    fused = predict_instances(model, batch)
    assert not any(hasattr(module, 'running_mean') for module in model._fast_inference.folded.network.modules())
    model.fast = False
    for expected, actual in zip(predict_instances(model, batch), fused, strict=True):
        assert compute_match_ratio(expected, actual, pixels=0.1, score=1e-3) > 0.9


@pytest.mark.parametrize(
    'architecture', ['hf-hub:timm/resnet18.a1_in1k', 'local-dir:/tmp', 'timm/resnet18', 'resnet18.a1_in1k', 'unknown']
)
def test_checkpoint_cannot_name_a_model_to_download(architecture, monkeypatch):
    monkeypatch.setattr(timm, 'create_model', lambda *args, **kwargs: pytest.fail('create_model was called'))
    cfg = load_config('cornernet_mobile', **{'model.backbone.architecture': architecture})
    with pytest.raises(ValueError, match=r'could name a file|timm\.list_models'):
        build_model(build_spec_from_config(cfg.to_dict(), ['a'], {}), {})


def test_unknown_submodule_is_rejected():
    with pytest.raises(ValueError, match=r"no submodules named \['layer9'\]"):
        TimmBackbone('resnet10t', frozen_modules=['layer1', 'layer9'])


@needs_real_data
def test_pinned_hub_weights_load():
    backbone = MODELS.build(load_config('cornernet_mobile').model.backbone)
    try:
        backbone.init_weights()
    except OSError:
        pytest.skip('the hub cannot be reached')
    assert all((module.running_var != 1).all() for module in backbone.modules() if hasattr(module, 'running_var'))
