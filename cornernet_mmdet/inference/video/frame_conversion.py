"""Convert decoded video frames to BGR arrays, cropped and oriented by the same filters as in ``ffmpeg``."""

import math
import struct
from typing import Any

import av
import numpy as np
from av.filter import Graph
from numpy.typing import NDArray

_MAX_ASPECT_RATIO = 4
# Matrix coefficients, numbered as in ITU-T H.273.
_UNSPECIFIED = 2
_YCGCO = 8
_SUPPORTED_MATRICES = (0, 1, _UNSPECIFIED, 4, 5, 6, 7, _YCGCO, 9)
# libswscale rejects the reserved value and BT.2020 with constant luminance, so the nearest matrix is used.
_NEAREST_MATRIX = {3: _UNSPECIFIED, 10: 9}
_FULL_RANGE = 2

#: The name and the arguments of an FFmpeg filter.
type Filter = tuple[str, str]


def _select_orientation_filters(display_matrix: bytes) -> list[Filter]:
    """Return the filters that apply a 3x3 display matrix. PyAV's ``frame.rotation`` would omit a reflection."""
    a, b, _, c, d = struct.unpack_from('=5i', display_matrix)  # a point (x, y) moves to (ax + cy, bx + dy)
    if not (a or c) or not (b or d):
        return []
    degrees = round(math.degrees(math.atan2(b / math.hypot(b, d), a / math.hypot(a, c))))
    if degrees % 90:
        return [('rotate', str(math.radians(degrees)))]
    if degrees % 180:
        direction = {
            (True, True): 'cclock_flip',
            (True, False): 'clock',
            (False, True): 'cclock',
            (False, False): 'clock_flip',
        }[b > 0, c > 0]
        return [('transpose', direction)]
    return [(name, '') for name, scale in (('hflip', a), ('vflip', d)) if scale < 0]


def _select_color_filters(frame: av.VideoFrame) -> list[Filter]:
    """Convert YCgCo, which libswscale rejects, to BT.709. The primaries and transfer curve are not changed."""
    if frame.colorspace != _YCGCO:
        return []
    input_range = 'pc' if frame.color_range == _FULL_RANGE else 'tv'
    return [
        ('setparams', 'colorspace=unknown'),
        ('colorspace', f'iall=bt709:ispace=ycgco:irange={input_range}:all=bt709:range={input_range}:fast=1'),
    ]


class FrameConverter:
    """Converts the frames of one stream, whose size, format and orientation may change from frame to frame.

    Args:
        cropping: The stream's ``frame_cropping`` side data, which holds the crop that the container specifies.
    """

    def __init__(self, cropping: bytes | None) -> None:
        self._cropping = cropping
        self._orientation_filters: list[Filter] = []
        self._graph: Any = None
        self._graph_filters: list[Filter] = []

    def convert_frame(self, frame: av.VideoFrame, aspect_ratio: float) -> NDArray[np.uint8]:
        """Return the upright BGR image ``[H, W, 3]``.

        The stored width is multiplied by the sample ``aspect_ratio``, so that pixels are square.
        """
        if frame.format.is_rgb or len(frame.format.components) < 3:
            frame.colorspace = _UNSPECIFIED  # no matrix applies
        frame.colorspace = _NEAREST_MATRIX.get(frame.colorspace, frame.colorspace)
        if frame.colorspace not in _SUPPORTED_MATRICES:
            raise ValueError(f'FFmpeg cannot convert matrix_coefficients={frame.colorspace}; re-encode it as BT.709')
        if (display_matrix := frame.side_data.get('DISPLAYMATRIX')) is not None:
            # A matrix in the bitstream is attached only to key frames, and also applies to the frames after them.
            self._orientation_filters = _select_orientation_filters(bytes(display_matrix))
        filters = _select_color_filters(frame) + self._select_crop_filters(frame) + self._orientation_filters
        aspect_ratio = min(aspect_ratio, _MAX_ASPECT_RATIO)
        is_transposed = 'transpose' in dict(filters)
        size = f'w=iw:h=round(ih*{aspect_ratio})' if is_transposed else f'w=round(iw*{aspect_ratio}):h=ih'
        filters += [('scale', size), ('format', 'bgr24')]
        return np.ascontiguousarray(self._apply_filters(frame, filters).to_ndarray(), np.uint8)

    def _select_crop_filters(self, frame: av.VideoFrame) -> list[Filter]:
        if not self._cropping:
            return []
        top, bottom, left, right = struct.unpack_from('<4I', self._cropping)
        return [('crop', f'w={frame.width - left - right}:h={frame.height - top - bottom}:x={left}:y={top}')]

    def _apply_filters(self, frame: av.VideoFrame, filters: list[Filter]) -> av.VideoFrame:
        buffer_args = (
            f'video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1'
            f':colorspace={frame.colorspace}:range={frame.color_range}'
        )
        filters = [('buffer', buffer_args), *filters, ('buffersink', '')]
        if filters != self._graph_filters:
            self._graph = Graph()
            self._graph.link_nodes(*(self._graph.add(name, args) for name, args in filters)).configure()
            self._graph_filters = filters
        self._graph.vpush(frame)
        return self._graph.vpull()
