"""Convert between MMDetection's data samples and padded tensors."""

from collections.abc import Sequence

import torch
from mmdet.structures import DetDataSample, SampleList
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...keypoints.structures import Candidates, GroundTruth


def _copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy ``tensor`` to ``device`` without blocking the host."""
    if device.type == 'cuda' and tensor.device.type == 'cpu':
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def pad_ground_truth(samples: SampleList, num_classes: int, device: torch.device) -> GroundTruth:
    """Stack the objects and crowd regions of a batch, padded to the largest count and to at least one slot."""
    rows = []
    for sample in samples:
        sample_rows = [_to_rows(sample.gt_instances, is_crowd=False)]
        if 'bboxes' in sample.get('ignored_instances', ()):
            sample_rows.append(_to_rows(sample.ignored_instances, is_crowd=True))
        rows.append(torch.cat(sample_rows))
    table = pad_sequence([*rows, rows[0].new_zeros(1, 6)], batch_first=True)[:-1]
    labels = table[..., 4]
    # Labels that are already on a GPU are not validated, because reading them would synchronize with it.
    if table.device.type == 'cpu' and not 0 <= labels.min() <= labels.max() < num_classes:
        raise ValueError(
            f'The batch has labels from {labels.min():.0f} to {labels.max():.0f}, but num_classes is {num_classes}, '
            f'which allows 0 to {num_classes - 1}.'
        )
    table = _copy_to_device(table, device)
    return GroundTruth(table[..., :4], table[..., 4].long(), table[..., 5] > 0)


def _to_rows(instances: InstanceData, is_crowd: bool) -> Tensor:
    """Return ``Tensor[N, 6]`` with the columns x1, y1, x2, y2, label, is_crowd."""
    boxes = get_box_tensor(instances.bboxes).float().reshape(-1, 4)
    return torch.cat([boxes, instances.labels[:, None].to(boxes), torch.full_like(boxes[:, :1], is_crowd)], 1)


def make_data_sample(size: Sequence[int], resized_size: Sequence[int]) -> DetDataSample:
    """Create the data sample of an image that was resized from ``size`` to ``resized_size``, both (height, width)."""
    scale_factor = (resized_size[1] / size[1], resized_size[0] / size[0])
    return DetDataSample(metainfo=dict(ori_shape=size, scale_factor=scale_factor))


def get_input_size(samples: SampleList) -> tuple[int, int]:
    """Return the height and width of the network's input."""
    height, width = samples[0].batch_input_shape
    return height, width


def get_image_transforms(samples: SampleList, rescale: bool, device: torch.device) -> Tensor:
    """Return each image's origin, scale factor and size as ``Tensor[B, 3, 2]``, for ``coordinates.map_to_image``.

    With ``rescale``, boxes are mapped to the original image. Without it, they are mapped to the pipeline's resized one.
    """
    transforms = []
    for sample in samples:
        # MMDetection's RandomCenterCropPad sets ``border``; CornerDataPreprocessor sets ``padding`` and ``shrink``.
        top, _, left, _ = sample.get('border', (0, 0, 0, 0))
        padding = sample.get('padding', (0, 0))
        scale = tuple(sample.get('scale_factor', (1, 1)))
        if 'ori_shape' in sample:
            height, width = sample.ori_shape[:2]
        else:
            height, width = sample.get('img_shape', get_input_size(samples))[:2]
            height = height / scale[1]
            width = width / scale[0]
        if not rescale:
            width *= scale[0]
            height *= scale[1]
            scale = (1, 1)
        shrink_x, shrink_y = sample.get('shrink', (1, 1))
        origin = (left * shrink_x + padding[0], top * shrink_y + padding[1])
        transforms.append((origin, (scale[0] * shrink_x, scale[1] * shrink_y), (width, height)))
    return _copy_to_device(torch.tensor(transforms, dtype=torch.float32), device)


def to_instances(detections: Candidates) -> list[InstanceData]:
    """Return each image's detections without the padding. This synchronizes with the device."""
    counts = (detections.scores >= 0).sum(1).tolist()
    return [
        InstanceData(bboxes=boxes[:count], scores=scores[:count], labels=labels[:count])
        for boxes, scores, labels, count in zip(*detections[:3], counts, strict=True)
    ]
