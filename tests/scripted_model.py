"""A real detector with scripted network outputs, for testing preprocessing, decoding and postprocessing."""

import numpy as np
import torch
from mmdet.registry import MODELS
from torch import nn

from cornernet_mmdet.keypoints.structures import PointMaps
from cornernet_mmdet.models.dense_heads.groupings.verifier import encode_box_sizes
from cornernet_mmdet.ops import box_iou

_STRIDE = 4
# The channels of a scripted feature map.
_OFFSET_CHANNELS = slice(0, 2)
_EMBEDDING_CHANNELS = slice(2, 3)
_SIZE_CHANNELS = slice(3, 5)


class _PatchCenterReader(nn.Module):
    """Replaces a ``SparseBranch``, and returns ``channels`` of each 3x3 patch's center cell."""

    def __init__(self, channels):
        super().__init__()
        self.channels = channels

    def forward(self, patches):
        return patches.unflatten(-1, (9, -1))[:, :, 4, self.channels]


def build_scripted_model(find_objects, classes=3, grouping='EmbeddingGrouping', **test_cfg):
    """Build a detector whose network reports the objects that ``find_objects(view)`` returns.

    ``view`` is one image as the network receives it. An object is a row of x1, y1, x2, y2, label and score, in the
    pixels of that view. Each object gets a unique embedding and its exact size.
    """
    cfg = dict(
        type='cornernet_mmdet.CornerNet',
        fast=False,
        data_preprocessor=dict(type='cornernet_mmdet.CornerDataPreprocessor', pad_size_divisor=128, pad_size_offset=-1),
        backbone=dict(type=nn.Identity),
        bbox_head=dict(
            type='cornernet_mmdet.CornerHead',
            num_classes=classes,
            in_channels=4,
            grouping=dict(type=f'cornernet_mmdet.{grouping}'),
        ),
        test_cfg=test_cfg,
    )
    model = MODELS.build(cfg).eval()
    stack = model.bbox_head.stacks[0]
    views = None

    def run_backbone(images):
        nonlocal views
        views = images
        return [images.new_zeros(len(images), 4, *(-(-side // _STRIDE) for side in images.shape[2:]))]

    def make_branch_forward(get_keypoint):
        def forward(features):
            batch_size, _, height, width = features.shape
            scale = torch.tensor([width / views.shape[3], height / views.shape[2]]).repeat(2)
            logits = torch.full((batch_size, stack.heatmap_channels, height, width), -40.0)
            values = torch.zeros(batch_size, 5, height, width)
            for image_index, view in enumerate(views):
                rows = torch.tensor(find_objects(view), dtype=torch.float32).reshape(-1, 6)
                boxes = rows[:, :4] * scale
                points = get_keypoint(boxes)
                cells = torch.minimum(points.long(), torch.tensor([width - 1, height - 1]))
                x, y = cells.T
                logits[image_index, rows[:, 4].long() % stack.heatmap_channels, y, x] = rows[:, 5].logit()
                embeddings = torch.arange(1.0, len(rows) + 1)[:, None]
                sizes = encode_box_sizes(boxes[:, 2:] - boxes[:, :2])
                values[image_index, :, y, x] = torch.cat([points - cells, embeddings, sizes], 1).T
            return PointMaps(values, logits)

        return forward

    def score_boxes(maps, boxes):
        """Give each box a probability of 1 for the class of the first view's object that it matches."""
        rows = torch.tensor(find_objects(views[0]))
        iou, matched_indices = box_iou(_STRIDE * boxes, rows[None, :, :4]).max(2)
        is_class = (rows[matched_indices, 4, None] == torch.arange(classes)) & (iou[..., None] > 0.5)
        return torch.where(is_class, 20.0, -20.0), torch.zeros_like(boxes)

    model.backbone.forward = run_backbone
    branches = {stack.top_left: lambda boxes: boxes[:, :2], stack.bottom_right: lambda boxes: boxes[:, 2:]}
    if grouping == 'TripletGrouping':
        branches[stack.grouping.centre] = lambda boxes: (boxes[:, :2] + boxes[:, 2:]) / 2
    for branch, get_keypoint in branches.items():
        branch.forward = make_branch_forward(get_keypoint)
        branch.offset = _PatchCenterReader(_OFFSET_CHANNELS)
    for name, _ in stack.grouping.named_children():
        if name in ('top_left_embedding', 'bottom_right_embedding'):
            setattr(stack.grouping, name, _PatchCenterReader(_EMBEDDING_CHANNELS))
        elif name in ('top_left_size', 'bottom_right_size'):
            setattr(stack.grouping, name, _PatchCenterReader(_SIZE_CHANNELS))
    if grouping == 'VerifierGrouping':
        nn.init.constant_(stack.grouping.rating.bias, 20)
    elif grouping == 'SharedVerifierGrouping':
        stack.grouping._score_boxes = score_boxes
    return model


def find_white_rectangle(view):
    """Return the single white object of ``view``. It is located by its pixels, so padding, scale and flip all apply."""
    is_white = view[0] > 0.1
    xs = is_white.any(0).nonzero().flatten().tolist()
    ys = is_white.any(1).nonzero().flatten().tolist()
    return [[xs[0], ys[0], xs[-1] + 1, ys[-1] + 1, 0, 0.9]]


def draw_white_rectangle(width, height, box):
    image = np.zeros((height, width, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    return image
