"""The DINOv2 backbone, its pretrained weights, and the preset that uses it."""

import cv2
import pytest
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from safetensors.torch import save_file

import cornernet_mmdet
from cornernet_mmdet import Detector
from cornernet_mmdet.models import DinoV2
from cornernet_mmdet.models.utils.feature_shapes import infer_output_shapes
from cornernet_mmdet.utils.errors import InputError

from ..helpers import load_config
from ..processes import REAL_DATA_ROOT, needs_real_data
from ..runs import NARROW_DINO, invoke_cli
from .comparison import assert_same_boxes

CHECKPOINT_OPTION = 'model.backbone.init_cfg.checkpoint'


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(tmp_path / 'hub'))


@pytest.mark.parametrize('size', [(64, 96), (50, 37)])
def test_tokens_match_transformers(size, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    reference = Dinov2Model(Dinov2Config(hidden_size=128, num_hidden_layers=3, num_attention_heads=2, image_size=518))
    for weight in reference.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    reference.eval().save_pretrained(tmp_path)
    init_cfg = dict(type='Pretrained', checkpoint=str(tmp_path / 'model.safetensors'))
    backbone = DinoV2(token_channels=128, out_layers=(1, 3), init_cfg=init_cfg)
    backbone.init_weights()
    images = torch.randn(2, 3, *size)
    resized = F.interpolate(images, [14 * -(-side // 16) for side in size], mode='bilinear')
    layers = reference(resized, output_hidden_states=True).hidden_states
    expected = torch.cat([F.layer_norm(layers[index][:, 1:], (128,)) for index in (1, 3)], 2)
    torch.testing.assert_close(backbone.compute_tokens(images).flatten(2).mT, expected, atol=1e-4, rtol=1e-4)
    assert infer_output_shapes(backbone) == infer_output_shapes(torch.nn.Sequential(backbone))


def test_missing_weights_raise_with_hints_and_create_no_directory(offline, scenes, tmp_path):
    with pytest.raises(OSError, match=f'dinov2-small.*--set {CHECKPOINT_OPTION}=.*--model tiny'):
        cornernet_mmdet.train(scenes, tmp_path / 'run')
    with pytest.raises(InputError, match=r'nowhere\.safetensors do not exist'):
        cornernet_mmdet.train(scenes, tmp_path / 'run', set={CHECKPOINT_OPTION: 'nowhere.safetensors'})
    with pytest.raises(InputError, match=f'--set {CHECKPOINT_OPTION}=model.safetensors'):
        cornernet_mmdet.train(scenes, tmp_path / 'run', weights='model.safetensors')
    assert not (tmp_path / 'run').exists()


@pytest.mark.parametrize('content, message', [(b'<!DOCTYPE html>', 'not a safetensors file'), (None, 'do not fit')])
def test_invalid_weights_file_is_rejected(content, message, scenes, tmp_path):
    save_file({'conv1.weight': torch.ones(4, 4)}, path := tmp_path / 'model.safetensors')
    if content:
        path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        cornernet_mmdet.train(scenes, tmp_path / 'run', set={CHECKPOINT_OPTION: path})
    assert not list(tmp_path.glob('run/[!.]*'))


@pytest.mark.slow
def test_local_weights_train_finetune_tile_and_export_offline(offline, scenes, tmp_path, float32):
    frozen = {name: weight for name, weight in DinoV2(**NARROW_DINO).named_parameters() if not weight.requires_grad}
    pretrained = {name: weight + 0.05 * torch.randn_like(weight) for name, weight in frozen.items()}
    save_file(pretrained, weights_path := tmp_path / 'model.safetensors')
    overrides = {f'model.backbone.{key}': value for key, value in NARROW_DINO.items()}
    overrides |= {CHECKPOINT_OPTION: weights_path, 'train_cfg.max_iters': 30}
    initial_checkpoint = cornernet_mmdet.train(scenes, tmp_path / 'a', size=128, seed=0, set=overrides)
    weights_path.unlink()  # later steps must take the weights from the checkpoint
    cornernet_mmdet.train(scenes, tmp_path / 'a', resume=True)
    finetuned_checkpoint = cornernet_mmdet.train(
        scenes, tmp_path / 'b', weights=initial_checkpoint, epochs=2, seed=0, set=['class_names=star,box']
    )

    detector = Detector(finetuned_checkpoint)
    weights = detector.model.backbone.state_dict()
    assert all(torch.equal(weights[name].cpu(), weight) for name, weight in pretrained.items())
    assert (detector.spec.preset, detector.classes) == ('dino', ['star', 'box'])
    image = cv2.imread(str(scenes / 'val/00001.jpg'))
    assert detector(cv2.repeat(image, 3, 3), 0, tile=True).boxes[:, 0].max() > 2 * image.shape[1]
    invoke_cli('export', finetuned_checkpoint, '--out', tmp_path / 'a.onnx')
    for test_image in (image, image[:, :100]):
        assert_same_boxes(detector, Detector(tmp_path / 'a.onnx'), test_image)


@needs_real_data
def test_hub_weights_load_and_separate_datasets():
    backbone = MODELS.build(load_config('cornernet_dino').model.backbone)
    try:
        backbone.init_weights()
    except OSError:
        pytest.skip('the hub cannot be reached')
    assert (backbone.embeddings.cls_token != 0).all()
    assert (backbone.encoder.layer[11].layer_scale2.lambda1 != 1).all()
    paths = [path for name in ('bccd', 'chess') for path in sorted((REAL_DATA_ROOT / name / 'val').glob('*.jpg'))[:2]]
    images = torch.stack([torch.from_numpy(cv2.resize(cv2.imread(str(path)), (128, 128))) for path in paths])
    means = F.normalize(backbone.compute_tokens(images.permute(0, 3, 1, 2) / 64 - 2)[:, -384:].mean((2, 3)))
    similarity = means @ means.T
    assert min(similarity[0, 1], similarity[2, 3]) > similarity[:2, 2:].max() + 0.3
