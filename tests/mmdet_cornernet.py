"""A small version of MMDetection's CornerNet, the reference implementation for the tests."""

from importlib.resources import files

import torch
from mmdet.registry import MODELS
from mmengine.config import Config

from .helpers import calibrate_batch_norms, make_sample

MMDET_CONFIG = files('mmdet') / '.mim/configs/cornernet/cornernet_hourglass104_8xb6-210e-mstest_coco.py'
# MMDetection's head always has 256 channels, so only the backbone can be made small.
SMALL_OVERRIDES = {
    'model.backbone.downsample_times': 2,
    'model.backbone.stage_channels': [16, 24, 32],
    'model.backbone.stage_blocks': [1, 1, 1],
    'model.bbox_head.num_classes': 5,
}


def load_mmdet_cornernet_config(**overrides):
    cfg = Config.fromfile(str(MMDET_CONFIG))
    cfg.merge_from_dict(overrides)
    return cfg


def make_training_batch():
    boxes = [[[5.5, 9, 50, 40], [20, 22.2, 63, 63], [30, 2, 41, 14]], [[0, 0, 33, 57.7]], []]
    labels = [[0, 0, 3], [4], []]
    samples = [make_sample(*annotations, (63, 63)) for annotations in zip(boxes, labels, strict=True)]
    return dict(inputs=list(torch.randint(256, (3, 3, 63, 63), dtype=torch.uint8)), data_samples=samples)


def build_small_mmdet_cornernet(**overrides):
    """Return the config, and a model with calibrated batch norm statistics."""
    cfg = load_mmdet_cornernet_config(**SMALL_OVERRIDES | overrides)
    model = MODELS.build(cfg.model)
    model.init_weights()
    return cfg, calibrate_batch_norms(model, make_training_batch())
