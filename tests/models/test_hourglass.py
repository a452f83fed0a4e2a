"""The options that ``HourglassNet`` adds to MMDetection's class."""

import pytest
import torch
from mmdet.registry import MODELS
from torch import nn

from cornernet_mmdet.models.utils import MapShape, infer_output_shapes

from ..helpers import build_small_model, compute_losses, load_config, make_random_batch


@pytest.mark.parametrize(
    'norm_cfg, norm_class', [(dict(type='GN', num_groups=32), nn.GroupNorm), (dict(type='SyncBN'), nn.SyncBatchNorm)]
)
def test_norm_cfg_applies_to_every_layer(norm_cfg, norm_class):
    with torch.device('meta'):
        backbone = MODELS.build(load_config('cornernet_hg104').model.backbone | dict(norm_cfg=norm_cfg))
    norms = [module for module in backbone.modules() if 'Norm' in type(module).__name__]
    assert len(norms) == 160
    assert all(isinstance(norm, norm_class) for norm in norms)


def test_init_cfg_is_applied():
    backbone = build_small_model(**{'backbone.init_cfg': dict(type='Constant', layer='Conv2d', val=0.5)}).backbone
    backbone.init_weights()
    assert all((layer.weight == 0.5).all() for layer in backbone.modules() if isinstance(layer, nn.Conv2d))


def test_with_cp_preserves_gradients_and_running_statistics():
    plain = build_small_model(stacks=2)
    checkpointed = build_small_model(stacks=2, **{'backbone.with_cp': True})
    checkpointed.load_state_dict(plain.state_dict())
    batch = make_random_batch()
    for model in (plain, checkpointed):
        sum(compute_losses(model, batch).values()).backward()
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (checkpointed, plain)))


def test_reported_output_shapes_match_forward_pass():
    backbone = build_small_model(stacks=2).backbone
    initial_state = {key: value.clone() for key, value in backbone.state_dict().items()}
    assert infer_output_shapes(backbone) == [MapShape(16, 4)] * 2
    # nn.Sequential hides output_shapes, so this call runs the backbone.
    assert infer_output_shapes(nn.Sequential(backbone)) == [MapShape(16, 4)] * 2
    assert backbone.training
    torch.testing.assert_close(backbone.state_dict(), initial_state, rtol=0, atol=0)
