"""Validate ``test_cfg`` and fill in its defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...keypoints.suppression import NmsSettings
from ...spec import DEFAULT_MAX_BOXES, MAX_BOXES

DEFAULT_TEST_CFG: dict[str, Any] = dict(
    corner_topk=100,
    local_maximum_kernel=3,
    distance_threshold=0.5,
    score_thr=0.001,
    max_per_img=DEFAULT_MAX_BOXES,
    nms=dict(type='soft_nms', iou_threshold=0.5, method='gaussian'),
    flip=False,
)
# The minimum corner_topk if max_per_img sets no limit.
_UNLIMITED_CORNER_TOPK = 1000


@dataclass(frozen=True)
class DecodeSettings:
    """The settings for decoding heatmaps into boxes. They are hashable, to be part of a CUDA graph's cache key."""

    corner_topk: int
    local_maximum_kernel: int
    distance_threshold: float
    nms: NmsSettings
    flip: bool

    @property
    def pairs(self) -> int:
        """The number of candidate boxes for one view, that is, one scale and flip of an image."""
        return max(1000, 10 * self.corner_topk)

    @classmethod
    def from_cfg(cls, test_cfg: Mapping[str, Any] | None) -> 'DecodeSettings':
        """Parse the keys of MMDetection's CornerNet, and ``flip``. Other keys are the detector's, and ignored."""
        cfg = {**DEFAULT_TEST_CFG, **(test_cfg or {})}
        corner_topk = cfg['corner_topk']
        max_per_img = cfg['max_per_img']
        kernel_size = cfg['local_maximum_kernel']
        if not 1 <= corner_topk <= MAX_BOXES:
            raise ValueError(f'test_cfg.corner_topk must be 1 to {MAX_BOXES}, got {corner_topk}.')
        if max_per_img > MAX_BOXES:
            raise ValueError(f'test_cfg.max_per_img must be at most {MAX_BOXES}, got {max_per_img}.')
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError(f'test_cfg.local_maximum_kernel must be odd and positive, got {kernel_size}.')
        if cfg['flip'] not in (True, False):
            raise ValueError(f'test_cfg.flip must be True or False, got {cfg["flip"]!r}.')
        # Every box needs a corner of each type, so a max_per_img above the default also raises corner_topk.
        if max_per_img <= 0:
            corner_topk = max(corner_topk, _UNLIMITED_CORNER_TOPK)
        elif max_per_img > DEFAULT_TEST_CFG['max_per_img']:
            corner_topk = max(corner_topk, max_per_img)
        suppression = _parse_nms_cfg(cfg['nms'], cfg['score_thr'], max_per_img if max_per_img > 0 else None)
        return cls(corner_topk, kernel_size, cfg['distance_threshold'], suppression, bool(cfg['flip']))


def _parse_nms_cfg(nms_cfg: Mapping[str, Any] | None, score_thr: float, max_out: int | None) -> NmsSettings:
    """Parse ``nms_cfg`` as ``mmcv.ops.batched_nms`` does, with the same defaults."""
    options: dict[str, Any] = dict(iou_threshold=1.0) if nms_cfg is None else dict(nms_cfg)
    nms_type = options.pop('type', 'nms')
    if nms_type not in ('nms', 'soft_nms'):
        raise ValueError(f"test_cfg.nms.type must be 'nms' or 'soft_nms', got {nms_type!r}.")
    method = options.pop('method', 'linear')
    settings = NmsSettings(
        method=method if nms_type == 'soft_nms' else 'hard',
        sigma=options.pop('sigma', 0.5),
        iou_threshold=options.pop('iou_threshold', 0.3),
        min_score=max(score_thr, options.pop('min_score', 1e-3 if nms_type == 'soft_nms' else 0)),
        max_out=max_out,
        class_agnostic=options.pop('class_agnostic', False),
    )
    options.pop('split_thr', None)  # only changes how MMCV batches the work
    if options:
        raise ValueError(
            f'test_cfg.nms has unknown keys {sorted(options)}; expected any of type, method, sigma, iou_threshold, '
            'min_score, class_agnostic and split_thr.'
        )
    return settings
