"""``Detector``, the public API for prediction."""

import numbers
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..utils.errors import InputError
from .backends import Backend, load_backend
from .image_cache import ImageCache, compute_checksum
from .pipeline import PredictionPipeline
from .predictor import Predictor
from .results import Detections, DetectionsList, DetectionsStream
from .sources import InputImage, can_prefetch, is_batch, is_single_image, iter_images, load_pixels, read_stream_images
from .stream_source import DEFAULT_TIMEOUT, parse_stream_source
from .thresholds import ClassFilter, ScoreThreshold


class Detector(Predictor):
    """A trained model that maps images to boxes: ``Detector('best.pth')('photo.jpg').boxes``.

    Args:
        checkpoint: A checkpoint from training, an ONNX file from ``cornernet export``, or any file that
            ``cornernet convert`` accepts.
        device: A name such as ``'cpu'`` or ``'cuda:1'``, a ``torch.device``, or a GPU index. The device must be
            available. The default is a CUDA GPU if there is one, else the CPU.
        size: The long side to which images are resized. The default is that of training.
        flip: Whether to also predict on the mirrored image, which takes twice as long. The default is the model's.
    """

    def __init__(
        self,
        checkpoint: Path | str | Backend,
        device: object = None,
        *,
        size: int | None = None,
        flip: bool | None = None,
    ) -> None:
        if flip not in (None, True, False):
            raise InputError(f'flip must be True or False, got {flip!r}.')
        if not isinstance(checkpoint, Backend):
            backend = load_backend(Path(checkpoint), device)
        elif device is None:
            backend = checkpoint
        else:
            raise InputError(f'device must be None for a backend that is already loaded, got {device!r}.')
        backend.apply_settings(size, flip)
        super().__init__(backend)
        self._image_cache = ImageCache()

    @property
    def model(self) -> Any:
        """The PyTorch module. A detector for an ONNX file has none."""
        return self.backend.model  # type: ignore[attr-defined]

    def __call__(
        self,
        image: Any,
        score_thr: ScoreThreshold | None = None,
        tile: bool | None = None,
        *,
        classes: ClassFilter | None = None,
        max_boxes: int | None = None,
        every: int = 1,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Any:
        """Detect objects in one image or in several.

        Args:
            image: A path, a PIL image, an array ``[H, W]`` or ``[H, W, channels]`` in OpenCV's BGR order, or a tensor
                ``[channels, H, W]`` in RGB order. For several images: a list, a batch, a directory, a video, a
                video URL, a camera index or any iterable.
            score_thr: The minimum score, or a mapping from classes to theirs. The default is the model's threshold.
            tile: Whether to run the model on overlapping tiles, at the scale of the training images. By default,
                tiles are used only for an image that is much larger than the training images and benefits from them.
            classes: The classes to keep, by name or by label. By default, all are kept.
            max_boxes: The maximum number of boxes per image. The highest scores are kept.
            every: The stride between the frames of a video, a URL or a camera that are predicted.
            timeout: The seconds without a frame after which a URL or a camera raises an error.

        Returns:
            :class:`Detections` for one image, a list of them for a list or a batch, and otherwise the iterator that
            :meth:`stream` returns.
        """
        results = self.stream(
            image, score_thr, tile, classes=classes, max_boxes=max_boxes, every=every, timeout=timeout
        )
        if parse_stream_source(image):
            return results
        if is_single_image(image):
            return next(results)
        if is_batch(image):
            return DetectionsList(results)
        return results

    def stream(
        self,
        source: Any,
        score_thr: ScoreThreshold | None = None,
        tile: bool | None = None,
        *,
        classes: ClassFilter | None = None,
        max_boxes: int | None = None,
        every: int = 1,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> DetectionsStream:
        """Return a lazy iterator over the :class:`Detections` of each image in ``source``. Its memory use is bounded.

        The arguments are those of :meth:`__call__`.
        """
        pipeline = PredictionPipeline(self, score_thr, tile, classes, max_boxes)
        if not isinstance(every, numbers.Integral) or every < 1:
            raise InputError(f'every must be an integer of at least 1, got {every!r}.')
        if stream_source := parse_stream_source(source, timeout):
            return DetectionsStream(
                self._generate_detections(pipeline, read_stream_images(stream_source, every), False)
            )
        images = iter_images(source, self.spec.pixel_range, every)
        return DetectionsStream(self._generate_detections(pipeline, images, can_prefetch(source)))

    def compute_heatmaps(self, image: Any) -> NDArray[np.float32]:
        """Return the top-left and bottom-right corner scores ``[2, H, W]`` per image pixel, maximized over classes."""
        return self.compute_corner_scores(load_pixels(image, self.spec.pixel_range))

    def _generate_detections(
        self, pipeline: PredictionPipeline, images: Iterator[InputImage], prefetches: bool
    ) -> Iterator[Detections]:
        if prefetches:
            for image, detections, _ in next(pipeline.predict_sources([images])):
                yield self._cache_image(image, detections)
        else:
            for image in images:
                yield self._cache_image(image, pipeline.predict_image(image))

    def _cache_image(self, image: InputImage, detections: Detections) -> Detections:
        """Add ``image`` to the cache, and return ``detections`` with a reference to it for drawing."""
        # An in-memory image is copied, because a camera may reuse one buffer for all frames.
        cache_key = self._image_cache.add(image.pixels if image.file else image.pixels.copy())
        checksum = compute_checksum(image.pixels)
        origin = replace(detections.origin, cache=self._image_cache, cache_key=cache_key, checksum=checksum)
        return detections.copy_with_origin(origin)
