"""Run a predictor over sequences of images, with batching, prefetching and rendering in background threads."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..utils.box_predictions import BoxPredictions
from ..utils.errors import InputError
from .predictor import Predictor
from .prefetch import map_in_background, prefetch_items
from .results import Detections, ImageOrigin, check_max_boxes
from .sources import InputImage
from .thresholds import ClassFilter, ScoreThreshold, resolve_labels, resolve_thresholds

# The number of video frames after which the automatic tiling decision is made again.
_TILING_DECISION_INTERVAL = 30
# The limit for the images of one batch, before resizing.
_MAX_BATCH_BYTES = 2**26

#: An image, its detections, and the return value of ``render`` for the two (``None`` without ``render``).
type PipelineResult = tuple[InputImage, Detections, Any]


@dataclass
class _WorkItem:
    """An image that passes through the pipeline's stages or, if ``image`` is ``None``, the end of a source."""

    source_index: int
    image: InputImage | None = None
    error: InputError | None = None  # the error that ended the source
    detections: Detections | None = None
    rendered: Any = None


def _iter_work_items(sources: Iterable[Iterable[InputImage]]) -> Iterator[_WorkItem]:
    for source_index, images in enumerate(sources):
        end_item = _WorkItem(source_index)
        try:
            for image in images:
                yield _WorkItem(source_index, image)
        except InputError as error:
            end_item.error = error
        yield end_item


def _iter_results(items: Iterable[_WorkItem]) -> Iterator[PipelineResult]:
    for item in items:
        if item.error:
            raise item.error
        if item.image is None:
            return
        assert item.detections is not None
        yield item.image, item.detections, item.rendered


class PredictionPipeline:
    """Applies the arguments of one ``Detector`` call to many images. They are validated before any image is read."""

    def __init__(
        self,
        predictor: Predictor,
        score_thr: ScoreThreshold | None = None,
        tile: bool | None = None,
        classes: ClassFilter | None = None,
        max_boxes: int | None = None,
    ) -> None:
        check_max_boxes(max_boxes)
        self.predictor = predictor
        self._thresholds = resolve_thresholds(score_thr, predictor.classes, predictor.score_thr)
        self._score_thr = float(self._thresholds.min())
        self._tile = tile
        self._labels = None if classes is None else resolve_labels(classes, predictor.classes)
        self._max_boxes = max_boxes
        self._was_tiled = False
        self._decision_frame_index = 0

    def predict_image(self, image: InputImage, full_view: BoxPredictions | None = None) -> Detections:
        """Return the filtered detections of ``image``, reusing its untiled predictions ``full_view`` if given."""
        tile = self._choose_tile_mode(image)
        detections, self._was_tiled = self.predictor.detect(image.pixels, self._score_thr, tile, full_view)
        height, width = image.pixels.shape[:2]
        origin = ImageOrigin(
            self.predictor.classes, (width, height), image.file, image.frame, image.time, self._was_tiled, image.reload
        )
        keep_mask = detections.scores >= self._thresholds[detections.labels]
        return detections.copy_with_origin(origin).filter(keep_mask, classes=self._labels, max_boxes=self._max_boxes)

    def predict_sources(
        self,
        sources: Iterable[Iterable[InputImage]],
        render: Callable[[InputImage, Detections], Any] | None = None,
        is_live: bool = False,
    ) -> Iterator[Iterator[PipelineResult]]:
        """Return one iterator of results for each source. A batch may span several sources.

        Args:
            sources: Sequences of images, such as the frames of each file. They are prefetched in a background thread.
                If a source raises ``InputError``, its iterator raises that error after its last result.
            render: A function to apply to each image and its detections, in a second background thread.
            is_live: Whether to finish each image before the next is requested, without batches or threads.
        """

        def render_batch(batch: list[_WorkItem]) -> list[_WorkItem]:
            assert render is not None
            for item in batch:
                if item.image is not None and item.detections is not None:
                    item.rendered = render(item.image, item.detections)
            return batch

        items = _iter_work_items(sources)
        if is_live:
            batches = self._predict_batches([item] for item in items)
        else:
            batches = self._predict_batches(prefetch_items(self._group_into_batches(items)))
        if render is not None:
            batches = map(render_batch, batches) if is_live else map_in_background(render_batch, batches)
        items_by_source = itertools.groupby(itertools.chain.from_iterable(batches), lambda item: item.source_index)
        return (_iter_results(items) for _, items in items_by_source)

    def _choose_tile_mode(self, image: InputImage) -> bool | None:
        """Return the ``tile`` argument for ``image``. Consecutive video frames reuse one automatic decision."""
        if self.predictor.spec.tiling:
            return self._tile
        frame_index = 0
        if image.time is not None and image.frame is not None:
            frame_index = image.frame
        if 0 < frame_index - self._decision_frame_index < _TILING_DECISION_INTERVAL:
            return self._was_tiled
        self._decision_frame_index = frame_index
        return self._tile

    def _group_into_batches(self, items: Iterable[_WorkItem]) -> Iterator[list[_WorkItem]]:
        """Group consecutive images of equal size. Padding an image to another's size would change its boxes."""
        batch: list[_WorkItem] = []
        batch_shape = None
        remaining_capacity = 0
        for item in items:
            if item.image is not None:
                pixels = item.image.pixels
                if pixels.shape != batch_shape or remaining_capacity == 0:
                    if batch:
                        yield batch
                    batch = []
                    batch_shape = pixels.shape
                    batch_size = self.predictor.backend.get_batch_size(batch_shape)
                    remaining_capacity = max(min(batch_size, _MAX_BATCH_BYTES // pixels.nbytes), 1)
                remaining_capacity -= 1
            batch.append(item)
        if batch:
            yield batch

    def _predict_batches(self, batches: Iterable[list[_WorkItem]]) -> Iterator[list[_WorkItem]]:
        for batch in batches:
            images = [item.image.pixels for item in batch if item.image is not None]
            full_views = iter(self.predictor.predict_full_views(images, self._score_thr))
            finished_items = []
            try:
                for item in batch:
                    if item.image is not None:
                        item.detections = self.predict_image(item.image, next(full_views))
                    finished_items.append(item)
            finally:  # tiling can take minutes, so the finished images must survive a signal
                yield finished_items
