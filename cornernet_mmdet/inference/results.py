"""The results of prediction. Boxes are x1, y1, x2, y2 in the pixels of the upright image."""

import importlib
import io
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..utils.errors import InputError
from .image_cache import ImageCache, ImageLoader, compute_checksum, load_no_image
from .sources import load_pixels
from .thresholds import ClassFilter, ScoreThreshold, resolve_labels, resolve_thresholds
from .visualization import draw_detections

_MAX_NOTEBOOK_IMAGE_SIDE = 1280
_SOURCE_COLUMN_DTYPES = dict(file='string', frame='Int64', time='float64')
_BOX_COLUMN_DTYPES = dict(
    x1='float64', y1='float64', x2='float64', y2='float64', score='float64', class_id='Int64', class_name='string'
)


@dataclass(frozen=True)
class ImageOrigin:
    """Metadata about the image and the detector that produced a :class:`Detections`."""

    classes: Sequence[str] = ()  # the detector's class names
    size: tuple[int, int] | None = None
    file: str | None = None
    frame: int | None = None
    time: float | None = None
    tiled: bool = False
    reload: ImageLoader = load_no_image
    cache: ImageCache | None = None
    cache_key: int = -1
    checksum: int | None = None  # verifies the result of ``reload``


def check_max_boxes(max_boxes: int | None) -> None:
    if max_boxes is not None and not (isinstance(max_boxes, numbers.Integral) and max_boxes >= 1):
        raise InputError(f'max_boxes must be an integer of at least 1, got {max_boxes!r}.')


def _import_optional(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f'This method requires {package}: run `pip install {package}`.', name=package
        ) from None


class _DetectionFields(NamedTuple):
    boxes: NDArray[np.floating]  # [N, 4]
    scores: NDArray[np.floating]  # [N]
    labels: NDArray[np.integer]  # [N], indices into the detector's classes
    names: list[str]  # [N]


class Detections(_DetectionFields):
    """The N boxes that a ``Detector`` returns for one image, in descending order of score.

    It unpacks as ``boxes, scores, labels, names``, and is falsy if there are no boxes.
    """

    origin = ImageOrigin()

    def __bool__(self) -> bool:
        return len(self.scores) > 0

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, bool):  # the result of `detections.names == 'name'`
            raise InputError("To select a class by name, use filter(classes='name').")
        if isinstance(key, np.ndarray | list):
            return self.filter(key)
        return super().__getitem__(key)

    @property
    def file(self) -> str | None:
        """The path of the image or video, if the image came from a file."""
        return self.origin.file

    @property
    def frame(self) -> int | None:
        """The index of the image in its video, batch or iterable."""
        return self.origin.frame

    @property
    def time(self) -> float | None:
        """The timestamp of a video frame, in seconds since the first frame."""
        return self.origin.time

    @property
    def size(self) -> tuple[int, int] | None:
        """The width and height of the image."""
        return self.origin.size

    @property
    def image(self) -> NDArray[np.uint8]:
        """The image as BGR ``[H, W, 3]``, from the detector's cache or loaded again from its source."""
        origin = self.origin
        if origin.cache is not None and (cached_pixels := origin.cache.get(origin.cache_key)) is not None:
            return cached_pixels
        pixels = origin.reload()
        if pixels is None or compute_checksum(pixels) != origin.checksum:
            raise InputError('The image of this result is no longer available or has changed. Pass it to draw(image).')
        return pixels

    def copy_with_origin(self, origin: ImageOrigin) -> 'Detections':
        """Return a shallow copy whose metadata is ``origin``."""
        detections = Detections(*self)
        detections.origin = origin
        return detections

    def filter(
        self,
        mask: Any = None,
        *,
        classes: ClassFilter | None = None,
        score_thr: ScoreThreshold | None = None,
        max_boxes: int | None = None,
    ) -> 'Detections':
        """Return the detections that meet all given conditions.

        Args:
            mask: N booleans, ``True`` for the boxes to keep.
            classes: The classes to keep, by name or by label.
            score_thr: The minimum score, or a mapping from classes to theirs.
            max_boxes: The maximum number of boxes. It is applied last, and keeps the highest scores.
        """
        check_max_boxes(max_boxes)
        # Detections that a program has built have no class list, and take only a single threshold.
        thresholds = resolve_thresholds(score_thr, self.origin.classes or [''], 0)
        keep_mask = self.scores >= thresholds.take(self.labels, mode='clip')
        if mask is not None:
            mask = np.array(mask)
            if mask.shape != self.scores.shape or (mask.dtype != bool and mask.size):
                raise InputError(f'mask must be {len(self.scores)} booleans, got {mask.dtype} {list(mask.shape)}.')
            keep_mask &= mask.astype(bool)
        if classes is not None:
            keep_mask &= np.isin(self.labels, resolve_labels(classes, self.origin.classes))
        rows = np.flatnonzero(keep_mask)[:max_boxes]
        names = [self.names[row] for row in rows]
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], names).copy_with_origin(self.origin)

    def draw(self, image: Any = None) -> Image.Image:
        """Draw the boxes on a copy of ``image``, or by default on a copy of :attr:`image`."""
        pixels = self.image if image is None else load_pixels(image)
        height, width = pixels.shape[:2]
        if self.size and (width, height) != self.size:
            raise InputError(
                f'image must have the size of the detected image, {self.size[0]}x{self.size[1]}, got {width}x{height}.'
            )
        return Image.fromarray(draw_detections(pixels, self.boxes, self.scores, self.labels, self.names)[..., ::-1])

    def _repr_jpeg_(self) -> bytes | None:
        """Return the image that a Jupyter notebook displays."""
        try:
            image = self.draw()
        except InputError:
            return None
        image.thumbnail((_MAX_NOTEBOOK_IMAGE_SIDE, _MAX_NOTEBOOK_IMAGE_SIDE))
        buffer = io.BytesIO()
        image.save(buffer, 'JPEG', quality=90)
        return buffer.getvalue()

    def to_pandas(self) -> Any:
        """Return a ``DataFrame`` with one row per box."""
        return _build_dataframe([self], include_empty_images=False)

    def to_supervision(self) -> Any:
        """Return a ``supervision.Detections``, for use with that library's trackers, zones and annotators."""
        return _import_optional('supervision').Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.labels.astype(int),
            data=dict(class_name=np.array(self.names, str)),
        )


def _build_dataframe(results: Iterable[Detections], include_empty_images: bool) -> Any:
    pandas = _import_optional('pandas')
    rows = []
    for detections in results:
        source_values = (detections.file, detections.frame, detections.time)
        fields = detections.boxes.tolist(), detections.scores.tolist(), detections.labels.tolist(), detections.names
        for box, score, label, name in zip(*fields, strict=True):
            rows.append((*source_values, *box, score, label, name))
        if include_empty_images and not detections:
            rows.append((*source_values, *[None] * len(_BOX_COLUMN_DTYPES)))
    dtypes = _SOURCE_COLUMN_DTYPES | _BOX_COLUMN_DTYPES
    return pandas.DataFrame(rows, columns=list(dtypes), dtype=object).astype(dtypes)


class DetectionsList(list[Detections]):
    """The results for a list or a batch of images."""

    def to_pandas(self) -> Any:
        """Return a ``DataFrame`` with one row per box. An image without boxes has one row with missing box values."""
        return _build_dataframe(self, include_empty_images=True)


class DetectionsStream(Iterator[Detections]):
    """Results that are computed on demand, one per image. After an error, every further read raises it again."""

    def __init__(self, results: Iterator[Detections]) -> None:
        self._results = results
        self._has_started = False
        self._error: Exception | None = None

    def __next__(self) -> Detections:
        if self._error is not None:
            raise self._error
        self._has_started = True
        try:
            return next(self._results)
        except StopIteration:
            raise
        except Exception as error:
            self._error = error
            raise
        except BaseException as error:
            self._error = InputError(f'This stream was interrupted by {type(error).__name__}. Call the detector again.')
            raise

    def close(self) -> None:
        """Release the source, such as a camera. Deleting the last reference to the iterator does the same."""
        self._results = iter(())

    def __bool__(self) -> bool:
        if self._error is not None:
            raise self._error
        raise TypeError('A stream of results has no truth value. To test whether any image has a box, use any(stream).')

    def to_pandas(self) -> Any:
        """Consume the remaining results, and return them as :meth:`DetectionsList.to_pandas` does."""
        had_started = self._has_started
        table = _build_dataframe(self, include_empty_images=True)
        if had_started and table.empty:  # an empty table would be mistaken for a source without objects
            raise InputError('This stream has already been consumed. Call the detector again.')
        return table
