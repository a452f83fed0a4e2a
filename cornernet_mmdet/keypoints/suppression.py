"""Non-maximum suppression of candidate boxes, with optional box voting."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import box_iou, soft_nms
from ..ops.boxes import find_finite_boxes
from ..ops.nms import compute_decay
from .pairing import get_chunk_rows
from .structures import REJECTED, Candidates, gather_rows

PARALLEL_METHOD = 'parallel'
_MERGE_EXPONENT = 10
# The number of selected boxes that are merged at once. It bounds the memory.
_MERGE_CHUNK_SIZE = 128


@dataclass(frozen=True)
class NmsSettings:
    """The arguments of :func:`cornernet_mmdet.ops.soft_nms`, and whether it ignores the labels.

    ``method`` may also be ``PARALLEL_METHOD``, which selects :func:`_apply_parallel_nms`.
    """

    method: str = 'gaussian'
    sigma: float = 0.5
    iou_threshold: float = 0.5
    min_score: float = 1e-3
    max_out: int | None = 100
    class_agnostic: bool = False


def apply_nms(candidates: Candidates, settings: NmsSettings, merge: bool = False) -> Candidates:
    """Run NMS, and return each image's boxes by descending score, padded with the score ``REJECTED``.

    With ``merge``, each selected box is replaced by the weighted mean of itself and the boxes that it suppressed.
    """
    labels = torch.zeros_like(candidates.labels) if settings.class_agnostic else candidates.labels
    if settings.method == PARALLEL_METHOD:
        if not merge:
            return _apply_parallel_nms(candidates, labels, settings)
        settings = replace(settings, method='gaussian')  # merging needs the order in which the loop selects boxes
    scores, indices = soft_nms(
        candidates.boxes,
        candidates.scores,
        labels,
        method=settings.method,
        sigma=settings.sigma,
        iou_threshold=settings.iou_threshold,
        min_score=max(settings.min_score, 0),
        max_out=settings.max_out,
    )
    selected = candidates.gather_boxes(indices.clamp(min=0))
    selected = selected._replace(scores=torch.where(indices >= 0, scores, REJECTED))
    if merge:
        return selected._replace(boxes=_merge_boxes(candidates, selected, indices, settings))
    return selected


def _apply_parallel_nms(candidates: Candidates, labels: Tensor, settings: NmsSettings) -> Candidates:
    """Run Gaussian soft-NMS without a loop.

    Every box with a higher initial score decays a box, whereas in soft-NMS only those with a higher final score do.
    The cost is quadratic, so only the top half of the candidates take part, or twice ``max_out`` if that is more.
    """
    if settings.sigma <= 0:
        raise ValueError(f'test_cfg.nms.sigma must be positive, got {settings.sigma}.')
    candidate_count = candidates.scores.shape[1]
    max_out = min(settings.max_out or candidate_count, candidate_count)
    count = min(max(candidate_count // 2, 2 * max_out), candidate_count)
    min_score = max(settings.min_score, 0)
    is_valid = find_finite_boxes(candidates.boxes) & (candidates.scores >= min_score)
    scores, order = torch.where(is_valid, candidates.scores.float(), REJECTED).topk(count)
    boxes = gather_rows(candidates.boxes, order).float()
    labels = gather_rows(labels, order)
    ranks = torch.arange(count, device=scores.device)
    valid_count = count
    if scores.is_cpu and not torch.compiler.is_exporting():
        valid_count = min(max(int(is_valid.sum(1).max()), 1), count)

    overlap_sums = []
    chunk_rows = get_chunk_rows(valid_count)
    for start in range(0, valid_count, chunk_rows):
        end = min(start + chunk_rows, valid_count)
        can_suppress = (labels[:, start:end, None] == labels[:, None, :end]) & (ranks[:end] < ranks[start:end, None])
        iou = torch.where(can_suppress, box_iou(boxes[:, start:end], boxes[:, :end]), 0)
        overlap_sums.append((iou * iou).sum(2))
    log_decays = F.pad(torch.cat(overlap_sums, 1), (0, count - valid_count)) / -settings.sigma
    decayed_scores = scores * log_decays.exp()
    is_kept = (scores >= 0) & (decayed_scores >= min_score)
    top_scores, indices = torch.where(is_kept, decayed_scores, REJECTED).topk(max_out)
    return candidates.gather_boxes(gather_rows(order, indices))._replace(scores=top_scores)


def _merge_boxes(candidates: Candidates, selected: Candidates, indices: Tensor, settings: NmsSettings) -> Tensor:
    """Average each corner over the suppressed boxes, weighted by its score and by how much the box was decayed."""
    slot_count = indices.shape[1]
    slots = torch.arange(slot_count, device=indices.device).expand_as(indices)
    # A candidate's rank is the slot in which NMS selected it, or slot_count if it was not selected.
    ranks = torch.full_like(candidates.labels, slot_count)
    ranks.scatter_reduce_(1, indices.clamp(min=0), torch.where(indices >= 0, slots, slot_count), 'amin')
    is_valid = candidates.scores[..., None] >= 0
    corner_weights = torch.where(is_valid, candidates.corner_scores.repeat_interleave(2, -1).clamp(min=1e-6), 0)
    weighted_boxes = torch.where(is_valid, corner_weights * candidates.boxes, 0)
    merged_boxes = []
    for start in range(0, slot_count, _MERGE_CHUNK_SIZE):
        chunk = slice(start, start + _MERGE_CHUNK_SIZE)
        iou = box_iou(selected.boxes[:, chunk], candidates.boxes).nan_to_num(0)
        decay = compute_decay(iou, settings.method, settings.sigma, settings.iou_threshold)
        chunk_slots = slots[:, chunk, None]
        is_same_class = selected.labels[:, chunk, None] == candidates.labels[:, None]
        is_suppressed = (ranks[:, None] > chunk_slots) & is_same_class
        box_weights = (1 - decay).pow(_MERGE_EXPONENT) * is_suppressed + (ranks[:, None] == chunk_slots)
        with torch.autocast(indices.device.type, enabled=False):
            merged_boxes.append(box_weights @ weighted_boxes / (box_weights @ corner_weights).clamp(min=1e-12))
    return torch.cat(merged_boxes, 1)
