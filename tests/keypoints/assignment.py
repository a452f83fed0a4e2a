"""Target assignment for one image, which several test modules use."""

import torch

from cornernet_mmdet.models import CornerAssigner
from cornernet_mmdet.models.utils import pad_ground_truth

from ..helpers import make_sample


def assign_targets(boxes, labels=None, side=64, crowd=None, **assigner_args):
    """Return the targets of two classes at stride 4, for a square image with the given ``side``."""
    sample = make_sample(boxes, labels)
    if crowd is not None:
        sample.ignored_instances = crowd
    ground_truth = pad_ground_truth([sample], 2, torch.device('cpu'))
    return CornerAssigner(**assigner_args).assign(ground_truth, (2, side // 4, side // 4), (side, side))
