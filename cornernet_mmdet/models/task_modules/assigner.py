"""Convert ground-truth boxes to corner targets."""

import torch

from ...keypoints.structures import GroundTruth, Objects, Targets, make_xy_tensor, sides
from ...keypoints.targets import compute_gaussian_radius, compute_point_targets
from ...registry import TASK_UTILS

# Maps each formula to the slope and intercept of sigma as a function of the radius r.
_SIGMA_COEFFICIENTS = {'(2r+1)/6': (1 / 3, 1 / 6), 'r/3': (1 / 3, 0.0)}


@TASK_UTILS.register_module()
class CornerAssigner:
    """Computes the heatmap and offset targets of a whole batch without a loop over its objects.

    Args:
        min_iou: The minimum IoU with the ground truth of a box whose corners lie within the Gaussian's radius.
        sigma: The Gaussian's standard deviation: ``'(2r+1)/6'`` as in the authors' code, or ``'r/3'`` as in the paper.
        radius: A fixed radius in cells for all objects, which replaces ``min_iou``. 0 disables the Gaussian.
    """

    def __init__(self, min_iou: float = 0.3, sigma: str = '(2r+1)/6', radius: float | None = None) -> None:
        if not 0 < min_iou <= 1:
            raise ValueError(f'CornerAssigner: min_iou must be in (0, 1], got {min_iou}.')
        if radius is not None and radius < 0:
            raise ValueError(f'CornerAssigner: radius must be None or at least 0, got {radius}.')
        if sigma not in _SIGMA_COEFFICIENTS:
            raise ValueError(f'CornerAssigner: sigma must be one of {list(_SIGMA_COEFFICIENTS)}, got {sigma!r}.')
        self.min_iou = min_iou
        self.sigma = sigma
        self.radius = radius

    def assign(self, ground_truth: GroundTruth, shape: tuple[int, int, int], input_size: tuple[int, int]) -> Targets:
        """Compute the targets on a heatmap of ``shape`` (C, H, W) for an input of ``input_size`` (height, width).

        A heatmap with one channel holds the corners of all classes.
        """
        channels, height, width = shape
        corners = ground_truth.boxes.unflatten(-1, (2, 2))
        corners = corners * make_xy_tensor(corners, width / input_size[1], height / input_size[0])
        boxes = torch.minimum(corners.nan_to_num().clamp(min=0), make_xy_tensor(corners, width, height)).flatten(-2)
        has_area = (sides(boxes) > 0).all(-1) & ground_truth.boxes.isfinite().all(-1)

        if self.radius is None:
            # Many exact radii are integers, so rounding errors change the floor. float64 matches MMDetection.
            box_sizes = sides(boxes).clamp(min=0).ceil().to(torch.float32 if boxes.is_mps else torch.float64)
            radii = compute_gaussian_radius(box_sizes[..., 0], box_sizes[..., 1], self.min_iou).floor().to(boxes.dtype)
        else:
            radii = torch.full_like(boxes[..., 0], self.radius)
        slope, intercept = _SIGMA_COEFFICIENTS[self.sigma]
        sigmas = (slope * radii + intercept).clamp(min=1e-3)
        objects = Objects(
            boxes, ground_truth.labels, has_area & ~ground_truth.crowd, has_area & ground_truth.crowd, radii, sigmas
        )
        heatmap_objects = objects._replace(labels=torch.zeros_like(ground_truth.labels)) if channels == 1 else objects
        top_left, bottom_right = (
            compute_point_targets(points, heatmap_objects, shape) for points in boxes.split(2, -1)
        )
        return Targets(objects, top_left, bottom_right)
