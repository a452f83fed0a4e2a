"""Map boxes from feature-map coordinates to image coordinates."""

import torch
from torch import Tensor

from .structures import REJECTED, Candidates, make_xy_tensor, sides


def map_to_image(
    candidates: Candidates,
    image_transforms: Tensor,
    map_size: tuple[int, int],
    input_size: tuple[int, int],
    is_flipped: bool,
) -> Candidates:
    """Undo the stride, flip, padding and scaling. Clip the boxes to the image, and reject those that become empty.

    Args:
        candidates: Boxes in cells of the feature map.
        image_transforms: ``Tensor[B, 3, 2]``. Each image has three x, y pairs: its origin in the network's input,
            its scale factor, and its size before scaling.
        map_size: The height and width of the feature map.
        input_size: The height and width of the network's input.
        is_flipped: Whether the network's whole input was flipped horizontally.
    """
    boxes = candidates.boxes
    if is_flipped:
        x1, y1, x2, y2 = boxes.unbind(-1)
        boxes = torch.stack([map_size[1] - x2, y1, map_size[1] - x1, y2], -1)
    origin, scale, image_size = image_transforms[:, None, None].unbind(-2)
    stride = make_xy_tensor(boxes, input_size[1] / map_size[1], input_size[0] / map_size[0])
    corners = (boxes.unflatten(-1, (2, 2)) * stride - origin) / scale
    boxes = torch.minimum(corners.clamp(min=0), image_size).flatten(-2)
    scores = torch.where((sides(boxes) > 0).all(-1), candidates.scores, REJECTED)
    return candidates._replace(boxes=boxes, scores=scores)
