"""The shipped configs."""

import pytest
import torch
from mmdet.registry import MODELS, RUNNERS
from mmengine.config import Config
from safetensors.torch import save_file

from cornernet_mmdet.data.config_overrides import apply_dataset_overrides
from cornernet_mmdet.data.synthetic import CLASSES
from cornernet_mmdet.models import CornerHead
from cornernet_mmdet.models.backbones import pretrained
from cornernet_mmdet.ops import CornerPool

from ..helpers import CONFIGS, compute_losses, load_config
from ..processes import read_logged_records
from ..runs import make_small_config
from .helpers import shrink_resnet50

CONFIG_NAMES = sorted(
    str(path.relative_to(CONFIGS).with_suffix('')) for path in CONFIGS.rglob('*.py') if path.parent.name != '_base_'
)


def assert_gradient_step_lowers_heatmap_loss(model, batch):
    """Take a step for which the gradient predicts a 0.1% lower loss, and check the actual decrease."""
    params = [param for param in model.bbox_head.parameters() if param.requires_grad]
    torch.manual_seed(0)  # for the same dropout in both passes
    initial_loss = compute_losses(model, batch)['det_loss']
    grads = torch.autograd.grad(initial_loss, params, materialize_grads=True)
    step_size = 1e-3 * initial_loss.detach() / sum(grad.square().sum() for grad in grads)
    with torch.no_grad():
        for param, grad in zip(params, grads, strict=True):
            param -= step_size * grad
        torch.manual_seed(0)
        final_loss = compute_losses(model, batch)['det_loss']
    assert (1 - final_loss / initial_loss).item() == pytest.approx(1e-3, rel=0.5)


@pytest.mark.slow
@pytest.mark.parametrize('name', CONFIG_NAMES)
def test_config_trains_and_predicts_on_custom_dataset(name, scenes, tmp_path):
    cfg = make_small_config(name, scenes, tmp_path)
    shrink_resnet50(cfg)
    cfg.val_dataloader.dataset.indices = 1
    runner = RUNNERS.build(cfg)
    model = runner.train()
    assert type(model.bbox_head) is CornerHead
    assert model.bbox_head.num_classes == len(CLASSES)
    record = read_logged_records(tmp_path)[0]
    loss_terms = [value for key, value in record.items() if key.endswith('_loss')]
    assert len(loss_terms) >= 4
    assert record['loss'] == pytest.approx(sum(loss_terms), rel=1e-4)

    model.train()  # also for prediction, because two steps do not give usable running statistics
    loader = runner.train_dataloader
    assert_gradient_step_lowers_heatmap_loss(model, loader.collate_fn([loader.dataset[0], loader.dataset[1]]))
    model.bbox_head.test_cfg.update(score_thr=0, distance_threshold=1e9, nms=None, corner_topk=300)
    with torch.no_grad():
        results = model.test_step(next(iter(runner.test_dataloader)))
    assert sum(len(result.pred_instances) for result in results) > 0
    assert all((result.pred_instances.bboxes <= torch.tensor([320, 240] * 2)).all() for result in results)


@pytest.mark.parametrize('name', CONFIG_NAMES)
def test_config_imports_package_and_only_swaps_inherit_from_mmdet(name):
    cfg = load_config(name)
    assert cfg.custom_imports.imports == ['cornernet_mmdet']
    assert cfg.default_scope == 'mmdet'
    assert ('mmdet::' in (CONFIGS / f'{name}.py').read_text()) == name.startswith('swap')


def build_head(config_name):
    with torch.device('meta'):
        return MODELS.build(load_config(config_name).model.bbox_head)


def count_corner_pools(config_name):
    return sum(isinstance(module, CornerPool) for module in build_head(config_name).modules())


def test_ablation_configs_change_their_setting():
    assert count_corner_pools('cornernet_hg104') == 8
    assert count_corner_pools('ablations/no_corner_pooling') == 0
    assert build_head('ablations/no_gaussian').assigner.radius == 0
    assert build_head('ablations/fixed_radius').assigner.radius == 2.5
    head = build_head('ablations/first_version')
    assert (head.assigner.min_iou, head.assigner.sigma, head.stacks[0].grouping.per_class) == (0.7, 'r/3', True)


def test_center_pooling_takes_column_and_row_maximum():
    pooling = build_head('cornernet_hg104_triplet').stacks[0].grouping.centre.pooling
    features = torch.randn(1, 2, 5, 6)
    assert torch.equal(pooling.vertical_pool(features), features.amax(2, keepdim=True).expand_as(features))
    assert torch.equal(pooling.horizontal_pool(features), features.amax(3, keepdim=True).expand_as(features))


def test_derived_config_sets_data_root_and_class_names(scenes, tmp_path):
    (tmp_path / 'derived.py').write_text(
        f'_base_ = [{str(CONFIGS / "cornernet_hg104.py")!r}]\n'
        f'data_root = {str(scenes)!r}\nclass_names = ["star", "box"]\n'
    )
    cfg = Config.fromfile(tmp_path / 'derived.py')
    apply_dataset_overrides(cfg)
    assert cfg.model.bbox_head.num_classes == 2
    assert cfg.test_evaluator.ann_file is None
    assert cfg.val_dataloader.dataset.metainfo.classes == ['star', 'box']
    assert cfg.data_root is None


def test_data_root_that_datasets_already_use_changes_nothing():
    dataset = dict(data_root='custom', ann_file='labels.json', metainfo=dict(classes=['a']))
    overrides = {f'{split}_dataloader.dataset': dataset for split in ('train', 'val', 'test')}
    cfg = load_config('cornernet_r18', data_root='custom', **overrides)
    expected = cfg.to_dict()
    apply_dataset_overrides(cfg)
    assert cfg.to_dict() == expected


def list_timm_resnet18_shapes():
    """Return the tensor shapes of the hub file, derived from the architecture rather than from the model under test."""
    filter_shapes = {('conv1', 'bn1'): (64, 3, 7, 7)}
    for stage, (channels, in_channels) in enumerate([(64, 64), (128, 64), (256, 128), (512, 256)], 1):
        for block, index in [(0, 1), (0, 2), (1, 1), (1, 2)]:
            names = f'layer{stage}.{block}.conv{index}', f'layer{stage}.{block}.bn{index}'
            filter_shapes[names] = (channels, in_channels if (block, index) == (0, 1) else channels, 3, 3)
        if stage > 1:
            names = f'layer{stage}.0.downsample.0', f'layer{stage}.0.downsample.1'
            filter_shapes[names] = (channels, in_channels, 1, 1)
    shapes = {'fc.weight': (1000, 512), 'fc.bias': (1000,)}
    for (conv, norm), shape in filter_shapes.items():
        shapes[f'{conv}.weight'] = shape
        shapes |= {f'{norm}.{name}': shape[:1] for name in ('weight', 'bias', 'running_mean', 'running_var')}
    return shapes


def test_backbone_weights_load_from_hub_or_file(tmp_path, monkeypatch):
    backbone_cfg = load_config('cornernet_r18').model.backbone
    weights = {name: torch.rand(shape) for name, shape in list_timm_resnet18_shapes().items()}
    file = tmp_path / 'model.safetensors'
    save_file(weights, file)
    monkeypatch.setattr(
        'huggingface_hub.hf_hub_download', lambda repo, name, revision: {'timm/resnet18.a1_in1k': str(file)}[repo]
    )
    for source in (backbone_cfg.init_cfg.checkpoint, str(file)):
        backbone = MODELS.build(backbone_cfg | dict(init_cfg=dict(type='Pretrained', checkpoint=source)))
        backbone.init_weights()
        assert all(torch.equal(param, weights[name]) for name, param in backbone.named_parameters())
        assert torch.equal(backbone.layer4[1].bn2.running_var, weights['layer4.1.bn2.running_var'])


def test_offline_download_error_names_checkpoint_setting(tmp_path, monkeypatch):
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(tmp_path))
    with pytest.raises(OSError, match=r'model\.backbone\.init_cfg\.checkpoint=/path/to/model\.safetensors'):
        pretrained.load_from_hub('hf://timm/resnet18.a1_in1k')
