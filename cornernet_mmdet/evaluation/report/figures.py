"""Annotated images and line charts of bounded size, as data that the templates render in SVG."""

import base64
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...image_io.decoding import read_image
from ...inference.visualization import get_class_color
from ...spec import PixelRange, compute_resized_shape
from ...utils.errors import InputError

_MAX_OVERLAYS = 150
_MAX_TEXT_LENGTH = 30
_FONT_SIZE = 18
# The average width of a character, divided by the font size.
_CHARACTER_WIDTH_RATIO = 0.58
_JPEG_QUALITIES = (75, 50, 25, 10)
_MAX_BYTES_PER_PIXEL = 0.2
_MAX_LINE_POINTS = 200

#: The name, CSS color, x values and y values of one line in a chart.
Series = tuple[str, str, ArrayLike, ArrayLike]


class BoxOverlay(NamedTuple):
    """A box to draw over an image."""

    box: Sequence[float]  # x1, y1, x2, y2
    css_class: str
    text: str = ''
    color: str = ''  # overrides the color of css_class
    text_position: tuple[int, int] | None = None  # the left end of the baseline; None if the text is not drawn


class Figure(NamedTuple):
    """A resized image with its overlays."""

    jpeg_base64: str
    width: int
    height: int
    overlays: list[BoxOverlay]  # in drawing order, in the pixels of the resized image
    omitted_overlay_count: int
    font_size: int = _FONT_SIZE


class Line(NamedTuple):
    name: str
    color: str
    points: list[tuple[float, float]]  # from 0 to 1 on both axes


class Chart(NamedTuple):
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]  # the position from 0 to 1, and the text
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


def get_css_color(label: int, brightness: float = 1) -> str:
    """Return the color in which ``cornernet predict`` draws the class, as ``#rrggbb``."""
    return '#' + bytes(round(brightness * value) for value in get_class_color(label)[::-1]).hex()


def shorten_text(text: str, max_length: int = 60) -> str:
    """Replace the middle of a text that exceeds ``max_length`` by an ellipsis."""
    if len(text) <= max_length:
        return text
    return f'{text[: max_length // 2]}…{text[1 - max_length // 2 :]}'


def _position_texts(overlays: Iterable[BoxOverlay], width: int, height: int) -> Iterator[BoxOverlay]:
    """Position each text above or else below its box. A text that overlaps earlier ones in both cases is not drawn."""
    occupied_spans: list[tuple[int, int, int]] = []  # left, right, baseline

    def is_free(left: int, right: int, baseline: int) -> bool:
        return all(
            abs(baseline - span_baseline) >= _FONT_SIZE or left >= span_right or right <= span_left
            for span_left, span_right, span_baseline in occupied_spans
        )

    for overlay in overlays:
        x1, y1, _, y2 = map(int, overlay.box)
        text_width = round(_CHARACTER_WIDTH_RATIO * _FONT_SIZE * len(overlay.text))
        left = max(min(x1, width - text_width), 2)
        text_position = None
        for y in (y1 - 4, y2 + _FONT_SIZE):
            baseline = min(max(y, _FONT_SIZE), height - 4)
            if overlay.text and is_free(left, left + text_width, baseline):
                occupied_spans.append((left, left + text_width, baseline))
                text_position = left, baseline
                break
        yield overlay._replace(text_position=text_position)


def _encode_jpeg(image: NDArray[np.integer | np.floating], max_bytes: float) -> str:
    """Encode at the highest quality that fits ``max_bytes``, or else at the lowest, and return base64."""
    for quality in _JPEG_QUALITIES:
        jpeg = cv2.imencode('.jpg', image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
        if len(jpeg) <= max_bytes:
            break
    return base64.b64encode(jpeg.tobytes()).decode()


def build_figure(
    image: NDArray[np.uint8], overlays: Sequence[BoxOverlay], long_side: int, crop_box: Sequence[int] | None = None
) -> Figure:
    """Resize and encode an image, and transform its overlays to match.

    Args:
        image: BGR pixels ``[H, W, 3]``.
        overlays: Boxes in the pixels of ``image``, by descending priority. Earlier ones are drawn on top, and later
            ones are omitted if there are too many.
        long_side: The length of the figure's long side, in pixels.
        crop_box: The region of ``image`` to show, as x1, y1, x2, y2. By default, the entire image.
    """
    left, top, right, bottom = crop_box or (0, 0, *image.shape[1::-1])
    crop = image[top:bottom, left:right]
    crop_height, crop_width = crop.shape[:2]
    height, width = compute_resized_shape((crop_height, crop_width), (long_side, long_side))
    interpolation = cv2.INTER_AREA if width < crop_width else cv2.INTER_CUBIC
    resized_crop = cv2.resize(crop, (width, height), interpolation=interpolation)
    jpeg_base64 = _encode_jpeg(resized_crop, _MAX_BYTES_PER_PIXEL * long_side**2)

    scale = np.array([width / crop_width, height / crop_height] * 2)
    scaled_overlays = []
    for overlay in overlays[:_MAX_OVERLAYS]:
        box = ((np.array(overlay.box) - [left, top, left, top]) * scale).round().astype(int).tolist()
        scaled_overlays.append(overlay._replace(box=box, text=shorten_text(overlay.text, _MAX_TEXT_LENGTH)))
    drawn_overlays = list(_position_texts(scaled_overlays, width, height))[::-1]
    return Figure(jpeg_base64, width, height, drawn_overlays, len(overlays) - len(drawn_overlays))


def try_read_image(path: str, pixel_range: PixelRange | None) -> NDArray[np.uint8] | None:
    """Return ``None`` for an unreadable image, so that the report omits it. Dataset validation reports the error."""
    try:
        return read_image(path, pixel_range)
    except InputError:
        return None


def make_path_formatter(paths: Iterable[str]) -> Callable[[str], str]:
    """Return a function that formats a path relative to the deepest directory that contains all ``paths``."""
    directories = {Path(os.path.abspath(path)).parent.parts for path in paths}
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*directories, strict=False))))
    return lambda path: '/'.join(Path(os.path.abspath(path)).parts[common_depth:])


def _choose_tick_values(max_value: float) -> list[float]:
    """Return round values from 0 that reach ``max_value`` in at most five steps."""
    unit = 10 ** np.floor(np.log10(max_value / 5))
    step = next(factor * unit for factor in (1, 2, 2.5, 5, 10) if 5 * factor * unit >= max_value * (1 - 1e-9))
    return [float(step * index) for index in range(int(np.ceil(max_value / step - 1e-9)) + 1)]


def build_chart(x_label: str, y_label: str, series: Iterable[Series], axis_max: float | None = None) -> Chart:
    """Build a line chart, omitting non-finite points. Both axes start at 0, and end at ``axis_max`` if it is set."""
    curves = []
    for name, color, x_values, y_values in series:
        points = np.column_stack([x_values, y_values]).astype(float)
        curves.append((name, color, points[np.isfinite(points).all(1)]))
    max_values = np.vstack([np.zeros(2), *(points for _, _, points in curves)]).max(0)
    tick_values = [_choose_tick_values(axis_max or max_value or 1) for max_value in max_values]
    axis_ends = [values[-1] for values in tick_values]
    lines = []
    for name, color, points in curves:
        indices = np.linspace(0, len(points) - 1, min(len(points), _MAX_LINE_POINTS)).round().astype(int)
        lines.append(Line(name, color, [(x, y) for x, y in (points[indices] / axis_ends).clip(0, 1).tolist()]))
    x_ticks, y_ticks = ([(value / values[-1], f'{value:,.6g}') for value in values] for values in tick_values)
    return Chart(x_label, y_label, x_ticks, y_ticks, lines)
