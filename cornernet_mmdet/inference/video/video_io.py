"""Read and write videos with PyAV, preserving the timestamp of each frame."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from ...image_io.header import check_image_size
from ...utils.errors import InputError
from .frame_conversion import FrameConverter
from .truncation import is_truncated

# Without this allowlist, a playlist with a video suffix would make FFmpeg open other files and URLs.
ALLOWED_CONTAINERS = 'mov,avi,matroska,mpeg,mpegts,mpegvideo,m4v,h264,hevc,mjpeg,asf,flv,ogg,gif'
# These containers leave the sample aspect ratio to the codec, which may change it in mid-stream.
_BROADCAST_CONTAINERS = ('mpeg', 'mpegts', 'mpegvideo')
_ERROR_FLAGGING_DECODERS = ('h264', 'mpeg1video', 'mpeg2video', 'mpeg4')
# The frame count that FFmpeg puts in the header of an AVI file when it writes to a pipe.
_UNKNOWN_FRAME_COUNT = 2**30
_TRUNCATED_MESSAGE = 'the file is truncated'
_DEFAULT_FRAME_RATE = 25
# FFmpeg's enum values for its conversion from BGR: sRGB primaries and transfer curve, BT.601 matrix, limited range.
# Unless all four are set, browsers assume a different matrix for large frames.
_COLOR_TAGS = dict(color_primaries=1, color_trc=13, colorspace=6, color_range=1)
_TIME_BASE = Fraction(1, 90_000)
# The seconds by which an intact file's streams may end before its declared duration.
_DURATION_TOLERANCE = 0.5


class Frame(NamedTuple):
    """A decoded video frame."""

    pixels: NDArray[np.uint8]  # upright BGR [H, W, 3]
    time: float  # in seconds since the first frame
    rate: Fraction  # the video's average number of frames per second


def read_frames(path: Path) -> Iterator[Frame]:
    """Yield every frame that can be decoded.

    Raises:
        InputError: If the file is corrupt or truncated. It is raised after the last decodable frame.
    """
    frame_count = 0
    try:
        with av.open(
            f'file:{path.absolute()}', container_options=dict(format_whitelist=ALLOWED_CONTAINERS)
        ) as container:
            for frame in decode_frames(container, path):
                yield frame
                frame_count += 1
    except (av.FFmpegError, EOFError) as error:
        cause = getattr(error, 'strerror', None) or error
        if is_truncated(path):
            cause = _TRUNCATED_MESSAGE
        raise InputError(f'{path}: the video cannot be read from frame {frame_count} on ({cause})') from None
    except ValueError as error:
        raise InputError(f'{path}: {error}') from None


def decode_frames(container: Any, path: Path | None = None) -> Iterator[Frame]:
    """Yield the frames. Raise ``EOFError`` if frames are missing at the end, or ``ValueError`` for other corruption."""
    if (stream := container.streams.best('video')) is None:
        raise EOFError('it has no video stream')
    if (decoder := stream.codec_context) is None:
        raise ValueError('FFmpeg has no decoder for the video stream')
    check_image_size((decoder.width, decoder.height))
    rate = Fraction(float(stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE)).limit_denominator(1001)
    converter = FrameConverter(decoder.coded_side_data.get('frame_cropping'))
    decoder.copy_opaque = True
    # In MPEG-TS, packets are also flagged where intact segments were joined.
    trusts_packet_flag = container.format.name != 'mpegts' or decoder.name not in _ERROR_FLAGGING_DECODERS
    first_time = None
    time = None
    end_time = 0.0
    damaged_count = 0
    is_last_packet_corrupt = False
    for packet in container.demux():
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is not None:  # for all streams, because the audio may be longer than the video
            end_time = max(end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
        if packet.size:
            is_last_packet_corrupt = packet.is_corrupt
        if packet.stream.index != stream.index:
            continue
        # PyAV's frames have no aspect ratio, and the decoder may output a frame several packets after the ratio has
        # changed. So each packet carries the ratio to its frames.
        packet.opaque = packet_state = SimpleNamespace(aspect_ratio=stream.sample_aspect_ratio)
        try:
            frames = packet.decode()
            has_decoding_errors = any(frame.decode_error_flags for frame in frames)
            damaged_count += has_decoding_errors or (trusts_packet_flag and packet.is_corrupt)
        except av.InvalidDataError:
            frames = []
            damaged_count += 1
        if container.format.name in _BROADCAST_CONTAINERS:
            packet_state.aspect_ratio = decoder.sample_aspect_ratio
        for frame in frames:
            time = _get_frame_time(frame.time, time, rate)
            if first_time is None:
                first_time = time
            check_image_size((frame.width, frame.height))
            pixels = converter.convert_frame(frame, float((frame.opaque or packet_state).aspect_ratio or 1))
            yield Frame(pixels, time - first_time, rate)

    if is_last_packet_corrupt or (path and is_truncated(path)):
        raise EOFError(_TRUNCATED_MESSAGE)
    if first_time is None:
        raise EOFError('it has no frames')
    duration = _get_declared_duration(container, stream)
    if end_time < duration - max(_DURATION_TOLERANCE, float(2 / rate)):
        raise EOFError(f'{_TRUNCATED_MESSAGE}: it ends after {end_time:.1f} of {duration:.1f} seconds')
    if damaged_count:
        raise ValueError(f'{damaged_count} frames of the video are damaged or truncated')


def _get_frame_time(stored_time: float | None, previous_time: float | None, rate: Fraction) -> float:
    """Return ``stored_time``, or one frame after ``previous_time`` if it is missing or does not increase."""
    if previous_time is None:
        return stored_time or 0.0
    if stored_time is None or stored_time <= previous_time:
        return previous_time + float(1 / rate)
    return stored_time


def _get_declared_duration(container: Any, stream: Any) -> float:
    """Return the duration in the file's header in seconds, or 0 where FFmpeg only estimates it."""
    if container.format.name == 'avi':  # FFmpeg scales container.duration by the file's size
        return float(stream.frames * stream.time_base) if stream.frames < _UNKNOWN_FRAME_COUNT else 0.0
    if container.duration_estimation_method != 'stream':
        return 0.0
    return (container.duration or 0) / av.time_base


class VideoWriter:
    """Encodes frames as H.264, which browsers and phones can play. The first frame sets the size of the video."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._stream: Any = None
        self._last_pts = -1

    def write(self, frame: Frame) -> None:
        """Append ``frame`` at its timestamp."""
        height, width = frame.pixels.shape[:2]
        # 4:2:0 chroma subsampling requires an even width and height.
        padded = np.pad(frame.pixels, [(0, height % 2), (0, width % 2), (0, 0)], 'edge')
        video_frame = av.VideoFrame.from_ndarray(padded, format='bgr24')
        if self._stream is None:
            self._stream = self._add_stream(video_frame.width, video_frame.height, frame.rate)
        self._last_pts = max(round(frame.time / _TIME_BASE), self._last_pts + 1)
        video_frame.pts = self._last_pts
        video_frame.time_base = _TIME_BASE
        self._container.mux(self._stream.encode(video_frame))

    def flush(self) -> None:
        """Write the frames that the encoder has buffered. No frame can be added afterwards."""
        if self._stream is not None:
            self._container.mux(self._stream.encode(None))

    def _add_stream(self, width: int, height: int, rate: Fraction) -> Any:
        stream = self._container.add_stream('libx264', rate, options=dict(preset='veryfast', bf='0'))
        encoder = stream.codec_context
        encoder.thread_type = 'FRAME'  # encoding then overlaps with the model's forward pass
        encoder.width = width
        encoder.height = height
        for name, value in _COLOR_TAGS.items():
            setattr(encoder, name, value)
        stream.time_base = encoder.time_base = _TIME_BASE
        return stream


@contextmanager
def open_video_writer(path: Path) -> Iterator[VideoWriter]:
    """Open an MP4 file for writing. The encoder is flushed when the block exits without an error."""
    try:
        # faststart moves the index to the start of the file, so that a browser can play it while it loads.
        with av.open(f'file:{path.absolute()}', 'w', format='mp4', options=dict(movflags='+faststart')) as container:
            writer = VideoWriter(container)
            yield writer
            writer.flush()
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from None
