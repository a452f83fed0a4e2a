"""Compare our head's AP with that of MMDetection's heads at equal steps: ``python -m benchmarks.against_mmdet DATA``.

DATA contains ``bccd`` and ``tables``. Each model keeps its own config, scaled down in the same way for a CPU.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from mmengine.config import Config

from cornernet_mmdet.data.config_overrides import get_innermost_dataset

from .training_runs import ROOT, TrainingRun, run_benchmark
from .workload import build_mmdet_cornernet_config, build_plugin_config, load_mmdet_config

# The paper's model, in both implementations. The image size, crop size and crop border are a quarter of the original.
_PAPER_STEPS = 1000
_PAPER_LONG_SIDE = 160
_PAPER_CROP_SIZE = 127
_PAPER_CROP_BORDER = 32
_HOURGLASS_SETTINGS = dict(
    num_stacks=1, downsample_times=3, stage_channels=[32, 48, 64, 96], stage_blocks=[1] * 4, feat_channel=32
)

# Other MMDetection detectors ("hosts"), each with its original head and with ours.
_HOST_STEPS = 600
_HOST_LONG_SIDE = 256
_HOST_CHANNELS = 64
_RESNET_INIT_CFG = dict(type='Pretrained', checkpoint='hf://timm/resnet18.a1_in1k')
_HOST_CONFIGS = dict(
    retinanet_r50_fpn='retinanet/retinanet_r50_fpn_1x_coco.py',
    fcos_r50_fpn='fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
    centernet_r18='centernet/centernet_r18_8xb16-crop512-140e_coco.py',
    rtmdet_tiny='rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
)


def _configure_short_run(cfg: Config, steps: int) -> None:
    """Warm up for a tenth of ``steps``, and divide the learning rate by 10 for the last seventh."""
    cfg.param_scheduler = [
        dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=steps // 10),
        dict(type='MultiStepLR', by_epoch=False, milestones=[steps * 6 // 7], gamma=0.1),
    ]
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
    cfg.val_evaluator = dict(type='cornernet_mmdet.CocoMetric')
    cfg.update(test_cfg=None, test_dataloader=None, test_evaluator=None)


def _build_paper_config(implementation: str) -> Config:
    """Return the paper's model on a small hourglass. ``implementation`` is ``'mmdet'`` or ``'ours'``."""
    cfg = build_mmdet_cornernet_config() if implementation == 'mmdet' else build_plugin_config('hg104')
    cfg.model.backbone.update(_HOURGLASS_SETTINGS)
    cfg.optim_wrapper.optimizer.lr = 2e-3
    head = cfg.model.bbox_head
    head.in_channels = _HOURGLASS_SETTINGS['feat_channel']
    pipeline = cfg.train_dataloader.dataset.pipeline
    if implementation == 'mmdet':
        head.num_feat_levels = 1
        pipeline[3].update(crop_size=(_PAPER_CROP_SIZE,) * 2, border=_PAPER_CROP_BORDER)
        pipeline[4].scale = (_PAPER_CROP_SIZE,) * 2
        cfg.val_dataloader.dataset.pipeline[1].test_pad_mode = ['logical_or', 31]
    else:
        # MMDetection's head hard-codes these channel counts.
        head.update(in_indices=[0], feat_channels=256, pooling=dict(channels=128))
        pipeline[2].update(size=_PAPER_CROP_SIZE, border=_PAPER_CROP_BORDER)
        cfg.model.data_preprocessor.pad_size_divisor = 32
    cfg.env_cfg.cudnn_benchmark = False
    _configure_short_run(cfg, _PAPER_STEPS)
    return cfg


def _build_crossed_config() -> Config:
    """Return our model with MMDetection's pipeline, to separate the effect of augmentation from that of the head."""
    cfg = _build_paper_config('ours')
    cfg.train_dataloader.dataset.pipeline = _build_paper_config('mmdet').train_dataloader.dataset.pipeline
    return cfg


def _scale_pipeline(pipeline: list[dict[str, Any]], factor: float) -> None:
    # CenterNet's crops are not padded, so its feature map is misaligned unless the strides divide the crop size.
    divisor = 32 if any(transform['type'] == 'RandomCenterCropPad' for transform in pipeline) else 1
    for transform in pipeline:
        for key in ('scale', 'img_scale', 'crop_size', 'size'):
            if transform.get(key):
                transform[key] = tuple(divisor * round(side * factor / divisor) for side in transform[key])
        if transform['type'] == 'RandomCenterCropPad' and not transform.get('test_mode'):
            transform['border'] = round(128 * factor)


def _build_host_config(name: str, use_corner_head: bool) -> Config:
    """Return a scaled-down config of the detector ``name``, with our head or its original one."""
    if use_corner_head:
        cfg = Config.fromfile(ROOT / f'configs/swap/{name}.py')
    else:
        cfg = load_mmdet_config(_HOST_CONFIGS[name])
    model = cfg.model
    model.backbone.init_cfg = None
    if model.backbone.type == 'ResNet':
        model.backbone.update(depth=18, style='pytorch', init_cfg=_RESNET_INIT_CFG)
        model.data_preprocessor.update(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True)
    if model.neck.type == 'FPN':
        model.neck.update(in_channels=[64, 128, 256, 512], out_channels=_HOST_CHANNELS)
        model.bbox_head.update(in_channels=_HOST_CHANNELS, feat_channels=_HOST_CHANNELS)
    if model.bbox_head.get('loss_cls', {}).get('type') == 'FocalLoss':
        model.bbox_head.loss_cls.type = 'PlainFocalLoss'
        cfg.custom_imports = dict(imports=['cornernet_mmdet', 'benchmarks.plain_focal_loss'])
    # The pipelines of the FPN detectors enlarge a 640x480 image to 1067x800.
    factor = _HOST_LONG_SIDE / (1067 if model.neck.type == 'FPN' else 640)
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        _scale_pipeline(get_innermost_dataset(loader.dataset).pipeline, factor)
    cfg.train_dataloader.update(batch_size=4, batch_sampler=None)
    cfg.custom_hooks = []  # RTMDet's EMA and pipeline switch hooks are configured for 300 epochs
    _configure_short_run(cfg, _HOST_STEPS)
    return cfg


def _generate_runs() -> Iterator[TrainingRun]:
    for seed in range(3):
        for dataset in ('bccd', 'tables'):
            for implementation in ('mmdet', 'ours'):
                build_config = partial(_build_paper_config, implementation)
                yield TrainingRun(
                    f'paper, {implementation}', build_config, dataset, _PAPER_STEPS, seed, _PAPER_LONG_SIDE
                )
        yield TrainingRun('paper, crossed', _build_crossed_config, 'tables', _PAPER_STEPS, seed, _PAPER_LONG_SIDE)
    for name in _HOST_CONFIGS:
        for head_name in ('host', 'ours'):
            build_config = partial(_build_host_config, name, use_corner_head=head_name == 'ours')
            yield TrainingRun(f'{name}, {head_name}', build_config, 'bccd', _HOST_STEPS, long_side=_HOST_LONG_SIDE)


if __name__ == '__main__':
    run_benchmark('against_mmdet', __doc__, _generate_runs())
