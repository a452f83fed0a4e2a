"""The augmentations of the CornerNet paper. Images are BGR ``[H, W, 3]``, in uint8 or float32."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.structures.bbox import autocast_box_type
from numpy.typing import NDArray

from ...image_io.resizing import rescale_image
from ...registry import TRANSFORMS
from ...spec import LEVEL_FACTOR, MAX_SIDE, Tiling
from ..block_cache import BlockImage

DEFAULT_CROP_SIZE = 511
DEFAULT_CROP_RATIOS = (0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.3)
# On the coarser levels of a tiled model, a box with a shorter long side, in output pixels, is not an object.
_MIN_COARSE_BOX_SIDE = 8
# It is a target if it has this fraction of the finer level's overlap there, and otherwise ignored.
_MIN_COARSE_TARGET_RATIO = 0.8
# For a tiled model, the probability that a window without objects is moved onto one, regardless of ``focus``.
_TILED_MIN_FOCUS = 0.5
_PER_BOX_KEYS = ('gt_bboxes_labels', 'gt_ignore_flags')
# The principal components of COCO's colors as columns, in BGR on a scale of 0 to 1, and their eigenvalues.
_COLOR_COMPONENTS = np.array([[-0.5875, -0.6956, 0.4134], [-0.5833, 0.0099, -0.8122], [-0.5609, 0.7183, 0.4116]])
_COLOR_EIGENVALUES = np.array([0.2142, 0.0182, 0.0034])

# A point or a size, as (x, y).
_Point = NDArray[np.integer] | NDArray[np.floating]


def _ensure_bgr(image: cv2.typing.MatLike) -> cv2.typing.MatLike:
    if image.ndim == 3 and image.shape[2] == 3:
        return image
    return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)


def _balance_objects(boxes: NDArray[np.float32], labels: NDArray[np.int64], cell_side: int) -> NDArray[np.float64]:
    """Return the probability of each box ``[N, 4]`` to be a crop's focus.

    With equal probabilities, the densest regions and the most frequent class of a large photo would get most crops.
    """
    cells = ((boxes[:, :2] + boxes[:, 2:]) / 2 / cell_side + np.random.rand(2)).astype(np.int64)
    _, cell_indices, cell_counts = np.unique(cells @ [1, 2**32], return_inverse=True, return_counts=True)
    weights = 1 / cell_counts[cell_indices]
    weights /= np.sqrt(np.bincount(labels, weights)[labels])
    return weights / weights.sum()


def get_level_scales(tiling: Tiling, ratios: Sequence[float]) -> list[float]:
    """Return, for each level, the lowest scale of an image at which no crop with ``ratios`` loses detail."""
    return [min(magnification / min(ratios), 1) for magnification in tiling.level_magnifications]


@TRANSFORMS.register_module()
class RandomScaledCrop(BaseTransform):
    """Crops a random square window and resizes it to ``size``.

    A window that contains no object is moved onto one, so the transform never retries. With ``tiling``, some stay.

    Args:
        size: The side of the output image.
        ratios: The window's side is ``size`` times a random one of these.
        long_side: Crop as if the image had first been resized to this long side. By default it keeps its resolution.
        border: The minimum distance from the window's center to the image's edges, at most a quarter of each side.
        pad_value: The BGR color outside the image.
        max_side: Without ``long_side``, crop as if a larger image had first been downscaled to this long side, as it
            is at test time.
        inside: Keep the window within the image where it fits, so that no computation is spent on padding.
        focus: The probability of moving a window onto an object although it already contains one.
        min_visible: A box is dropped if at most this fraction of its area is in the window.
        overhang: With ``inside``, the number of output pixels by which the window may extend past the image's edge.
            The model then sees image borders in training, as it does with a ``test_margin``.
        by_centre: Keep only the boxes whose center is in the window, as MMDetection's CornerNet does.
        tiling: The model's ``tiling``, which the Runner copies here. It replaces ``long_side``: each crop is taken at
            the magnification of one level, whatever the image's size.
        coarse_prob: With ``tiling``, the probability of a level other than the finest.
    """

    def __init__(
        self,
        size: int = DEFAULT_CROP_SIZE,
        ratios: Sequence[float] = DEFAULT_CROP_RATIOS,
        long_side: int | None = None,
        border: int = 128,
        pad_value: Sequence[int] = (104, 116, 124),
        max_side: int = MAX_SIDE,
        inside: bool = False,
        focus: float = 0.0,
        min_visible: float = 0.0,
        overhang: int = 0,
        by_centre: bool = False,
        tiling: dict[str, Any] | None = None,
        coarse_prob: float = 0.1,
    ) -> None:
        if size < 1 or not ratios or min(ratios) <= 0:
            raise ValueError(f'RandomScaledCrop needs a positive size and ratios, got {size=} and {ratios=}.')
        self.size = size
        self.ratios = tuple(ratios)
        self.long_side = long_side
        self.border = border
        self.pad_value = tuple(pad_value)
        self.max_side = max_side
        self.inside = inside
        self.focus = focus
        self.min_visible = min_visible
        self.overhang = overhang
        self.by_centre = by_centre
        self.tiling = Tiling.from_dict(tiling) if tiling else None
        self.coarse_prob = coarse_prob

    @autocast_box_type()
    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = results['img']
        boxes = results['gt_bboxes'].tensor.numpy() if 'gt_bboxes' in results else np.zeros((0, 4), np.float32)
        is_crowd = np.asarray(results.get('gt_ignore_flags', np.zeros(len(boxes))), bool)
        is_focus = ~is_crowd
        is_large_enough = np.ones(len(boxes), bool)
        level_scale = np.ones(2)
        if self.tiling:
            level = 0
            if self.tiling.levels > 1 and np.random.rand() < self.coarse_prob:
                level = np.random.randint(1, self.tiling.levels)
            magnification = self.tiling.level_magnifications[level]
            if level:
                output_sides = (boxes[:, 2:] - boxes[:, :2]).max(1) * magnification
                is_focus &= output_sides > _MIN_COARSE_TARGET_RATIO * self.tiling.overlap / LEVEL_FACTOR
                # Smaller objects belong to a finer level. As targets, they would outnumber those of all other crops.
                results['gt_ignore_flags'] = ~is_focus
                is_large_enough = output_sides >= _MIN_COARSE_BOX_SIDE
            scale = get_level_scales(self.tiling, self.ratios)[level]
            image = image.levels[level] if isinstance(image, BlockImage) else rescale_image(image, scale)
            level_scale = np.divide(image.shape[1::-1], results['img'].shape[1::-1])
            boxes = boxes * np.tile(level_scale, 2).astype(np.float32)
            pixel_scale = scale / magnification
        else:
            image_long_side = max(image.shape[:2])
            pixel_scale = image_long_side / (self.long_side or min(image_long_side, self.max_side))
        image_size = np.array(image.shape[1::-1])
        labels = np.asarray(results.get('gt_bboxes_labels', np.zeros(len(boxes))), int)
        origin, side = self._sample_window(image_size, boxes[is_focus], labels[is_focus], pixel_scale)

        # The region that image and window share, as [[x1, y1], [x2, y2]] in input pixels and in output pixels.
        source = np.array([origin, origin + side]).clip(0, image_size)
        target = np.round((source - origin) * self.size / side).astype(int)
        target[0] = np.minimum(target[0], self.size - 1)
        target[1] = np.maximum(target[1], target[0] + 1)
        (left, top), (right, bottom) = target.tolist()
        (x1, y1), (x2, y2) = source.tolist()
        region = cv2.resize(_ensure_bgr(image[y1:y2, x1:x2]), (right - left, bottom - top))
        borders = (top, self.size - bottom, left, self.size - right)
        results['img'] = cv2.copyMakeBorder(region, *borders, cv2.BORDER_CONSTANT, value=self.pad_value)
        results['img_shape'] = (self.size, self.size)
        # As in MMDetection's transforms, this maps the pixels of the loaded image to those of the output.
        homography = np.diag([*(target[1] - target[0]) / (source[1] - source[0]), 1])
        homography[:2, 2] = target[0] - homography[:2, :2] @ source[0]
        homography[:2, :2] *= level_scale
        results['homography_matrix'] = homography @ results.get('homography_matrix', np.eye(3))

        if 'gt_bboxes' in results:
            cropped_boxes, keep_mask = self._crop_boxes(boxes, is_crowd, source, target)
            keep_mask &= is_large_enough
            results['gt_bboxes'] = type(results['gt_bboxes'])(torch.from_numpy(cropped_boxes[keep_mask]))
            results.update({key: results[key][keep_mask] for key in _PER_BOX_KEYS if key in results})
        return results

    def _sample_window(
        self, image_size: NDArray[np.int64], boxes: NDArray[np.float32], labels: NDArray[np.int64], pixel_scale: float
    ) -> tuple[NDArray[np.int64], int]:
        """Return the window's top-left (x, y) and its side, in the pixels of an image of size (width, height).

        ``pixel_scale`` is the number of those pixels per output pixel, at a ratio of 1.
        """
        side = max(round(self.size * pixel_scale * self.ratios[np.random.randint(len(self.ratios))]), 1)
        margin = np.minimum(self.border * pixel_scale, image_size / 4)
        origin = np.floor(np.random.uniform(margin, image_size - margin) - side / 2)

        is_in_image = self._find_visible_boxes(boxes, np.zeros(2), image_size)
        is_in_window = self._find_visible_boxes(boxes, np.maximum(origin, 0), np.minimum(origin + side, image_size))
        # A large photo may be mostly background, which the model must also see.
        leaves_empty_window = not is_in_window.any() and (not self.tiling or np.random.rand() < _TILED_MIN_FOCUS)
        if is_in_image.any() and (leaves_empty_window or (self.focus and np.random.rand() < self.focus)):
            probabilities = _balance_objects(boxes[is_in_image], labels[is_in_image], 2 * side) if self.tiling else None
            box = (
                boxes[np.random.choice(np.flatnonzero(is_in_image), p=probabilities)].reshape(2, 2).clip(0, image_size)
            )
            origin = np.floor(box.mean(0) - side * np.random.uniform(0.2, 0.8, 2))
        if self.inside:
            # For a window larger than the image, the two bounds change places.
            start_bound = -round(self.overhang * side / self.size)
            end_bound = image_size - side - start_bound
            origin = origin.clip(np.minimum(start_bound, end_bound), np.maximum(start_bound, end_bound))
        return origin.astype(np.int64), side

    def _find_visible_boxes(
        self, boxes: NDArray[np.float32], top_left: _Point, bottom_right: _Point
    ) -> NDArray[np.bool_]:
        """Return the mask of the ``boxes`` ``[N, 4]`` that count as inside the rectangle between two corners."""
        box_starts = boxes[:, :2]
        box_ends = boxes[:, 2:]
        overlap_starts = np.maximum(box_starts, top_left)
        overlap_ends = np.minimum(box_ends, bottom_right)
        overlap_sides = overlap_ends - overlap_starts
        is_visible = np.all(overlap_sides >= 1, axis=1)
        if self.by_centre:
            centers = (box_starts + box_ends) / 2
            is_visible &= np.all((centers >= top_left) & (centers < bottom_right), axis=1)
        return is_visible

    def _crop_boxes(
        self,
        boxes: NDArray[np.float32],
        is_crowd: NDArray[np.bool_],
        source: NDArray[np.int64],
        target: NDArray[np.int64],
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Map ``boxes`` ``[N, 4]`` from the region ``source`` to ``target``. Return them clipped, and a keep mask."""
        scale = (target[1] - target[0]) / (source[1] - source[0])
        unclipped_corners = (boxes.reshape(-1, 2, 2) - source[0]) * scale + target[0]
        corners = unclipped_corners.clip(target[0], target[1]).astype(np.float32)
        visible_sides = corners[:, 1] - corners[:, 0]
        full_areas = (unclipped_corners[:, 1] - unclipped_corners[:, 0]).prod(1)
        is_visible = visible_sides.prod(1) > self.min_visible * full_areas
        if self.by_centre:
            is_visible &= self._find_visible_boxes(boxes, source[0], source[1])
        return corners.reshape(-1, 4), (visible_sides > 0).all(1) & (is_visible | is_crowd)


@TRANSFORMS.register_module()
class ColourJitter(BaseTransform):
    """Applies random brightness, contrast, saturation and PCA lighting as a single affine color transform.

    Args:
        strength: The brightness, contrast and saturation factors are each uniform in ``1 +- strength``.
        lighting: The standard deviation of the shift along each principal component, in units of its eigenvalue.
    """

    def __init__(self, strength: float = 0.4, lighting: float = 0.1) -> None:
        self.strength = strength
        self.lighting = lighting

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = _ensure_bgr(results['img'])
        brightness, contrast, saturation = 1 + np.random.uniform(-self.strength, self.strength, 3)
        gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        gain = brightness * contrast
        lighting_shifts = 255 * _COLOR_COMPONENTS @ (_COLOR_EIGENVALUES * np.random.normal(0, self.lighting, 3))
        shifts = brightness * (1 - contrast) * cv2.mean(gray)[0] + lighting_shifts
        # The output is channel-first in memory, which saves PackDetInputs a copy.
        planes = np.empty((3, *gray.shape), image.dtype)
        for plane, channel, shift in zip(planes, cv2.split(image), shifts, strict=True):
            cv2.addWeighted(channel, gain * saturation, gray, gain * (1 - saturation), shift, plane)
        results['img'] = planes.transpose(1, 2, 0)
        return results
