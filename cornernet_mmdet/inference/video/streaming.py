"""Read a video URL or a camera. A live source is read in a thread that keeps only the newest frame."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import av

from ...image_io.decoding import IMAGE_SUFFIXES
from ...utils.errors import InputError
from ...utils.logging import logger
from ..stream_source import StreamSource
from .video_io import ALLOWED_CONTAINERS, Frame, decode_frames

# These allowlists keep a server's playlist from making FFmpeg open local files.
_URL_OPTIONS = dict(
    format_whitelist=f'{ALLOWED_CONTAINERS},rtsp,sdp,rtp,hls,mpjpeg,live_flv',
    protocol_whitelist='http,https,httpproxy,tcp,tls,crypto,rtp,udp,rtmp',
    analyzeduration='500000',  # in microseconds; the default delays the first frame by up to five seconds
)
_RECONNECT_SECONDS = 0.5
_POLL_SECONDS = 0.1
_READ_ERRORS = (av.FFmpegError, EOFError, ValueError)


def _open_container(source: StreamSource, timeout: float) -> Any:
    if isinstance(source.address, str):
        # With UDP, a busy process loses packets.
        transport = dict(rtsp_flags='prefer_tcp') if source.address.startswith('rtsp') else {}
        return av.open(source.address, container_options=_URL_OPTIONS | transport, timeout=timeout)
    if sys.platform == 'win32':
        names = [device.name for device in av.enumerate_input_devices('dshow') if 'video' in device.media_types]
        if source.address >= len(names):
            raise ValueError(f'the computer has {len(names)} cameras')
        return av.open(f'video={names[source.address]}', format='dshow', timeout=timeout)
    if sys.platform == 'darwin':  # its default of 29.97 frames per second is one that few cameras support
        return av.open(str(source.address), format='avfoundation', options=dict(framerate='30'), timeout=timeout)
    path = f'/dev/video{source.address}'
    if not os.path.exists(path):
        raise ValueError(f'{path} does not exist')
    return av.open(path, format='v4l2', timeout=timeout)


def _describe_error(error: BaseException) -> str:
    """Return the cause of ``error``. The full text of FFmpeg's errors contains the URL, and with it the password."""
    if isinstance(error, av.ExitError):
        return 'it timed out'
    return str(error.strerror if isinstance(error, av.FFmpegError) else error)


def _is_live(container: Any) -> bool:
    """Return whether the source has no end: neither a duration nor, unless it is a playlist, a size."""
    has_size = container.format.name != 'hls' and (container.size or 0) > 0
    return not container.duration and not has_size


class _LiveReader:
    """Decodes a live source in a thread, and connects again whenever it breaks or ends."""

    def __init__(self, source: StreamSource, container: Any, frame_step: int) -> None:
        self._source = source
        self._frame_step = frame_step
        self._condition = threading.Condition()
        self._newest: tuple[int, Frame] | None = None
        self._last_frame_time = time.monotonic()
        self._last_cause = 'it timed out'
        self._frame_indices = itertools.count()
        self._start_time: float | None = None
        self._last_timestamp = -1.0
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._read_connections, args=[container], daemon=True)

    def __iter__(self) -> Iterator[tuple[int, Frame]]:
        self._thread.start()
        try:
            while True:
                yield self._take_newest_frame()
        finally:
            self._is_stopped.set()
            self._thread.join(_RECONNECT_SECONDS)

    def _take_newest_frame(self) -> tuple[int, Frame]:
        with self._condition:
            while self._newest is None:
                if time.monotonic() - self._last_frame_time > self._source.timeout:
                    raise InputError(
                        f'{self._source.name}: no frame arrived within the timeout of {self._source.timeout:g} '
                        f'seconds ({self._last_cause})'
                    )
                self._condition.wait(_POLL_SECONDS)
            newest = self._newest
            self._newest = None
        return newest

    def _read_connections(self, container: Any) -> None:
        while not self._is_stopped.is_set():
            previous_frame_time = self._last_frame_time
            try:
                # A stalled connection is replaced while there is still time to receive a frame.
                with container or _open_container(self._source, self._source.timeout / 2) as connection:
                    container = None
                    self._read_frames(connection)
                self._last_cause = 'the stream ended'
            except _READ_ERRORS as error:
                self._last_cause = _describe_error(error)
            if self._last_frame_time > previous_frame_time and not self._is_stopped.is_set():
                logger.warning(f'{self._source.name}: the connection broke ({self._last_cause}). Reconnecting.')
            self._is_stopped.wait(_RECONNECT_SECONDS)

    def _read_frames(self, container: Any) -> None:
        time_offset = None
        for frame in decode_frames(container):
            now = time.monotonic()
            self._start_time = self._start_time or now
            if time_offset is None:  # each connection's timestamps start at 0
                logger.info(f'{self._source.name}: receiving frames.')
                time_offset = max(now - self._start_time, self._last_timestamp + float(1 / frame.rate), 0)
            # Motion JPEG has no timestamps, so FFmpeg would assume 25 frames per second.
            has_timestamps = container.format.name not in ('mpjpeg', 'mjpeg')
            self._last_timestamp = time_offset + frame.time if has_timestamps else now - self._start_time
            frame_index = next(self._frame_indices)
            with self._condition:
                self._last_frame_time = now
                if frame_index % self._frame_step == 0:
                    self._newest = frame_index, frame._replace(time=self._last_timestamp)
                    self._condition.notify()
            if self._is_stopped.is_set():
                return


def read_stream(source: StreamSource, frame_step: int = 1) -> Iterator[tuple[int, Frame]]:
    """Yield the index and the content of every ``frame_step``-th frame.

    A recording yields all of those. A live source never ends, and omits the frames that a newer one has replaced
    before they were requested.

    Raises:
        InputError: If the source cannot be opened, a recording is incomplete, or a live source times out.
    """
    frame_count = 0
    try:
        container = _open_container(source, source.timeout / 2)
        if not _is_live(container):
            with container:
                for frame in decode_frames(container):
                    if frame_count % frame_step == 0:
                        yield frame_count, frame
                    frame_count += 1
            return
    except _READ_ERRORS as error:
        message = f'{source.name}: the video cannot be read from frame {frame_count} on ({_describe_error(error)})'
        if not frame_count and source.name.lower().endswith(IMAGE_SUFFIXES):
            message += '. A URL must be a video or a stream, and not a single image'
    else:
        yield from _LiveReader(source, container, frame_step)
        return
    raise InputError(message)  # outside the handler, so that it does not refer to an error that holds the password
