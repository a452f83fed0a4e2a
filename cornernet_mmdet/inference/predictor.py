"""Predict the boxes of decoded images with a backend, adding batching, tiling and higher box limits for crowds."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..spec import ModelSpec
from ..tiling.merging import merge_views
from ..tiling.pyramid import compute_tiled_heatmaps, detect_in_tiles
from ..utils.box_predictions import BoxPredictions
from ..utils.errors import InputError
from ..utils.logging import logger
from . import auto_tiling, box_limits
from .backends import DEFAULT_SCORE_THR, Backend
from .results import Detections


def log_tiling(spec: ModelSpec, tile: bool | None) -> None:
    """Log the magnification of a tiled model, or warn if ``tile`` is ``False``."""
    if spec.tiling and tile is False:
        logger.warning(
            f'Without tiles, images are reduced to {spec.preprocessing.max_side} pixels, and small objects too.'
        )
    elif spec.tiling:
        logger.info(f'Predicting in tiles, at magnification {spec.tiling.magnification:.3g}.')


class Predictor:
    """The part of ``Detector`` that works on BGR arrays ``[H, W, 3]``, without any file or format handling."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.classes = list(self.spec.classes)
        self.score_thr = self.spec.score_thr or DEFAULT_SCORE_THR
        self._fixed_box_limit: int | None = None

    @property
    def spec(self) -> ModelSpec:
        return self.backend.spec

    def detect(
        self,
        pixels: NDArray[np.uint8],
        score_thr: float | None,
        tile: bool | None,
        full_view: BoxPredictions | None = None,
    ) -> tuple[Detections, bool]:
        """Return the detections in one image, and whether tiles were used.

        Args:
            pixels: The image.
            score_thr: The minimum score, or ``None`` for the model's threshold.
            tile: Whether to use tiles, or ``None`` to decide automatically.
            full_view: The result of :meth:`predict_full_views` for this image, if it was already computed in a batch.
        """
        if score_thr is None:
            score_thr = self.score_thr
        if tiling := self.backend.tiling:
            is_tiled = tile is not False
            if is_tiled:
                detect_tiles = functools.partial(self.predict_untiled, score_thr=score_thr, scale_factor=1)
                predictions = detect_in_tiles(pixels, tiling, detect_tiles)
            else:
                scale_factor = min(tiling.magnification, self.spec.preprocessing.max_side / max(pixels.shape[:2]))
                [predictions] = self.predict_untiled([pixels], score_thr, scale_factor)
        else:
            if full_view is None:
                [full_view] = self.predict_untiled([pixels], score_thr)
            views = [full_view]
            if tile and not self.spec.preprocessing.keep_ratio:
                raise InputError('tile=True needs a model that keeps the aspect ratio, got keep_ratio=False.')
            if tile is not False and self.spec.preprocessing.keep_ratio:
                detect_tiles = functools.partial(
                    self.predict_untiled, score_thr=score_thr, scale_factor=self.spec.magnification
                )
                tiler = auto_tiling.AutoTiler(self.spec, self.backend.tile_side, detect_tiles, self.score_thr)
                views = tiler.predict_views(pixels, full_view, force_tiles=bool(tile))
            is_tiled = len(views) > 1
            predictions = merge_views(views) if is_tiled else full_view
        predictions = predictions.select(predictions.scores >= score_thr)
        return Detections(*predictions, [self.classes[label] for label in predictions.labels]), is_tiled

    def predict_full_views(
        self, images: Sequence[NDArray[np.uint8]], score_thr: float | None
    ) -> Sequence[BoxPredictions | None]:
        """Return the ``full_view`` argument of :meth:`detect` for images of equal size. A tiled model needs none."""
        return [None] * len(images) if self.backend.tiling else self.predict_untiled(images, score_thr)

    def compute_corner_scores(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the top-left and bottom-right corner scores ``[2, H, W]`` per image pixel, maximized over classes."""
        if tiling := self.backend.tiling:
            return compute_tiled_heatmaps(pixels, tiling, self.backend.compute_heatmaps)
        return self.backend.compute_heatmaps(pixels)

    def predict_untiled(
        self, images: Sequence[NDArray[np.uint8]], score_thr: float | None, scale_factor: float | None = None
    ) -> list[BoxPredictions]:
        """Predict the boxes of each image in batches, without tiling.

        Args:
            images: Images or tiles of equal size.
            score_thr: The minimum score that the caller needs, or ``None`` for the model's threshold. Boxes with
                lower scores may be included.
            scale_factor: The factor by which to resize the images, or ``None`` to resize them to the model's size.
        """
        if not images:
            return []
        # The decisions about tiling and crowds must see the same boxes for any score_thr.
        min_score = min(self.score_thr, auto_tiling.SKIP_TILING_SCORE)
        if score_thr is not None:
            min_score = min(score_thr, min_score)
        detect = functools.partial(self.backend.detect, scale_factor=scale_factor, min_score=min_score)
        box_limit = self._fixed_box_limit or self.backend.get_box_limit()
        batch_size = self.backend.get_batch_size(images[0].shape, scale_factor)
        views = []
        for start in range(0, len(images), batch_size):
            batch = images[start : start + batch_size]
            for pixels, (predictions, corner_cutoff) in zip(batch, detect(batch, max_boxes=box_limit), strict=True):
                views.append(self._retry_if_crowded(pixels, predictions, corner_cutoff, box_limit, detect))
        return views

    def copy_with_box_limit(self, box_count: int) -> Self:
        """Return a shallow copy with a fixed box limit that is sufficient for ``box_count``, as validation uses."""
        predictor = copy.copy(self)
        predictor._fixed_box_limit = self.backend.get_box_limit(box_count)
        return predictor

    def _retry_if_crowded(
        self,
        pixels: NDArray[np.uint8],
        predictions: BoxPredictions,
        corner_cutoff: float,
        box_limit: int,
        detect: Callable[..., list[tuple[BoxPredictions, float]]],
    ) -> BoxPredictions:
        """Run a crowded image again with higher box limits, as long as that gives more confident boxes."""
        if self._fixed_box_limit or not self.backend.can_raise_box_limit:
            return predictions
        while (next_limit := box_limits.get_next_box_limit(box_limit)) > box_limit:
            confident = predictions.select(predictions.scores >= self.score_thr)
            if not box_limits.is_crowded(confident, corner_cutoff, box_limit, pixels.shape[0] * pixels.shape[1]):
                break
            [(next_predictions, corner_cutoff)] = detect([pixels], max_boxes=next_limit)
            if (next_predictions.scores >= self.score_thr).sum() <= len(confident.scores):
                break
            predictions = next_predictions
            box_limit = next_limit
        return predictions
