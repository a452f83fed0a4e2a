"""Draw boxes and corner heatmaps. Images are BGR arrays ``[H, W, 3]``, and boxes are x1, y1, x2, y2 in their pixels."""

import colorsys
import contextlib
import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

_DEFAULT_FONT_FILE = 'mpl-data/fonts/ttf/DejaVuSans.ttf'  # relative to the matplotlib package
_CORNER_COLORS = ((60, 255, 60), (255, 60, 255))  # top-left, bottom-right


@functools.lru_cache(32)
def _load_font(path: str | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@functools.cache
def _select_font(class_name: str) -> tuple[str | None, str]:
    """Return a font file and the text to draw, which is escaped if no installed font covers ``class_name``.

    Without matplotlib, as in the small installation, the file is ``None`` for Pillow's font, which covers only ASCII.
    """
    module_spec = importlib.util.find_spec('matplotlib')  # importing it would be slow
    default_font = str(Path(module_spec.origin or '').parent / _DEFAULT_FONT_FILE) if module_spec else None
    if class_name.isascii() and class_name.isprintable():
        return default_font, class_name
    if not default_font:
        return None, class_name.encode('unicode_escape').decode()
    from matplotlib import font_manager
    from matplotlib.ft2font import FT2Font

    for font_path in [default_font, *sorted(font_manager.findSystemFonts())]:
        with contextlib.suppress(RuntimeError):  # FreeType cannot scale this font
            if all(map(FT2Font(font_path).get_char_index, map(ord, class_name))):
                return font_path, class_name
    return default_font, class_name.encode('unicode_escape').decode()


@functools.lru_cache(2048)
def _render_caption(class_name: str, score_text: str, label: int, font_size: int) -> NDArray[np.uint8]:
    font_path, name_text = _select_font(class_name)
    font = _load_font(font_path, font_size)
    text = f' {name_text} {score_text} '
    caption = Image.new('RGB', (round(font.getlength(text)), round(1.2 * font_size)), tuple(get_class_color(label)))
    ImageDraw.Draw(caption).text((0, caption.height / 2), text, 'black', font, anchor='lm')
    return np.asarray(caption)


def get_class_color(label: int) -> list[int]:
    """Return the BGR color of a class. Hues advance by the golden ratio, which spreads any number of them evenly."""
    return [round(255 * value) for value in colorsys.hsv_to_rgb(label * 0.618 + 0.58, 0.65, 1)]


def _compute_line_width(image: NDArray[np.uint8]) -> int:
    return max(round(max(image.shape) / 400), 1)


def draw_detections(
    image: NDArray[np.uint8],
    boxes: NDArray[np.floating],
    scores: NDArray[np.floating],
    labels: NDArray[np.integer],
    names: Sequence[str],
) -> NDArray[np.uint8]:
    """Return a copy of ``image`` with each box, its class name and its score. Earlier boxes are drawn on top."""
    canvas = image.copy()
    height, width = canvas.shape[:2]
    line_width = _compute_line_width(image)
    font_size = 4 + 5 * line_width
    for box, score, label, name in reversed(list(zip(boxes, scores, labels, names, strict=True))):
        x1, y1, x2, y2 = box.round().astype(int).tolist()
        cv2.rectangle(canvas, (x1, y1), (x2, y2), get_class_color(label), line_width)
        caption = _render_caption(name, f'{score:.2f}', int(label), font_size)[:height, :width]
        caption_height, caption_width = caption.shape[:2]
        left = max(min(x1, width - caption_width), 0)
        top = max(y1 - caption_height, 0)
        canvas[top : top + caption_height, left : left + caption_width] = caption
    return canvas


def draw_explanation(
    image: NDArray[np.uint8], boxes: NDArray[np.floating], labels: NDArray[np.integer], heatmaps: NDArray[np.float32]
) -> NDArray[np.uint8]:
    """Return three panels ``[H, 3 * W, 3]``: the two corner ``heatmaps``, and a line between each box's corners."""
    background = image // 3
    line_width = _compute_line_width(image)
    panels = []
    for heatmap, color in zip(heatmaps, _CORNER_COLORS, strict=True):
        overlay = cv2.merge([cv2.convertScaleAbs(heatmap, alpha=1.5 * value) for value in color])
        panels.append(cv2.add(background, overlay))
    pair_panel = background.copy()
    for box, label in zip(boxes.round().astype(int).tolist(), labels, strict=True):
        cv2.line(pair_panel, box[:2], box[2:], get_class_color(label), line_width, cv2.LINE_AA)
        for corner, color in zip((box[:2], box[2:]), _CORNER_COLORS, strict=True):
            cv2.circle(pair_panel, corner, 2 * line_width, color, -1, cv2.LINE_AA)
    return np.hstack([*panels, pair_panel], dtype=np.uint8)
