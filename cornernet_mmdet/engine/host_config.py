"""Complete the config of a ``CornerHead`` in one of MMDetection's detectors, from the host's feature maps."""

import copy
import math

import torch
from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope

from ..models.utils import MapShape, infer_output_shapes
from ..utils.config_search import get_type_name

# Large enough for SSD512, whose last layers have no padding.
_PROBE_IMAGE_SIZE = 512
_TARGET_STRIDE = 4
_CONTEXT_STRIDE = 16
_MAX_FEAT_CHANNELS = 128
_MIN_FEAT_CHANNELS = 64
# The head of configs/_base_/swap.py.
_VERIFIER_SETTINGS = dict(
    centroid_radius=2,
    pooling=dict(type='cornernet_mmdet.LightCornerPooling'),
    grouping=dict(type='cornernet_mmdet.SharedVerifierGrouping'),
)


def _infer_host_shapes(model_cfg: ConfigDict) -> list[MapShape]:
    """Build the backbone and the neck, and return the shapes of the maps that the head receives, finest first."""
    with torch.random.fork_rng([]), DefaultScope.overwrite_default_scope('mmdet'):
        module_cfgs = [copy.deepcopy(model_cfg[key]) for key in ('backbone', 'neck') if model_cfg.get(key)]
        body = torch.nn.Sequential(*map(MODELS.build, module_cfgs))
        shapes = infer_output_shapes(body, image_size=_PROBE_IMAGE_SIZE)
    return sorted(shapes, key=lambda shape: shape.stride)


def _count_added_levels(finest: MapShape) -> int:
    """Return how often to halve the stride. Each time takes a quarter of the channels."""
    count = max(round(math.log2(finest.stride / _TARGET_STRIDE)), 0)
    while finest.channels % 4**count:
        count -= 1
    return count


def complete_head_config(cfg: Config) -> None:
    """Fill in a ``CornerHead`` that has no ``in_channels``, in a detector other than this package's.

    The head then merges all of the host's levels, and gets the verifier unless it names a grouping.
    """
    model_cfg = cfg.model.get('module', cfg.model)
    head_cfg = model_cfg.get('bbox_head') or ConfigDict()
    is_our_head = get_type_name(head_cfg) == 'CornerHead' and 'cornernet_mmdet.' in str(head_cfg['type'])
    if not is_our_head or 'in_channels' in head_cfg or 'cornernet_mmdet.' in str(model_cfg['type']):
        return
    if isinstance(model_cfg.get('neck'), dict) and get_type_name(model_cfg.neck) == 'CTResNetNeck':
        model_cfg.neck.type = 'cornernet_mmdet.CenterNetSkipNeck'
        model_cfg.neck.pop('_scope_', None)
    if 'grouping' not in head_cfg:
        head_cfg.update(_VERIFIER_SETTINGS | dict(head_cfg))
    shapes = _infer_host_shapes(model_cfg)
    if 'in_indices' in head_cfg or head_cfg.get('num_levels') == 1:
        head_cfg.in_channels = shapes[0].channels
        return
    shapes = shapes[: head_cfg.pop('num_levels', None)]
    head_cfg.in_channels = [shape.channels for shape in shapes]
    head_cfg.setdefault('feat_channels', min(max(shapes[0].channels, _MIN_FEAT_CHANNELS), _MAX_FEAT_CHANNELS))
    added_levels = head_cfg.setdefault('added_levels', _count_added_levels(shapes[0]))
    if get_type_name(head_cfg.grouping) == 'SharedVerifierGrouping':
        strides = [shapes[0].stride / 2**level for level in range(added_levels, 0, -1)]
        distances = [abs(stride - _CONTEXT_STRIDE) for stride in strides + [shape.stride for shape in shapes]]
        head_cfg.setdefault('context_index', distances.index(min(distances)))
