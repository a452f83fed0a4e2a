"""HTTP and RTSP servers on loopback that send an endless video."""

import base64
import contextlib
import http.server
import io
import itertools
import socketserver
import struct
import threading
import time

import av
import cv2
import numpy as np

PASSWORD = 's3c/r@t#'
FRAME_SECONDS = 0.02
_TS_PAYLOAD_BYTES = 7 * 188


def make_frame(index):
    return np.full((48, 64, 3), 50 + index % 200, np.uint8)


class MotionJpegHandler(http.server.BaseHTTPRequestHandler):
    """Serves ``server.content`` at /clip.mp4, and Motion JPEG elsewhere. It requires ``PASSWORD``."""

    def log_message(self, *args):
        pass

    def do_GET(self):
        is_authorized = self.headers['Authorization'] == f'Basic {base64.b64encode(f"me:{PASSWORD}".encode()).decode()}'
        self.send_response(200 if is_authorized else 401)
        if not is_authorized:
            self.send_header('WWW-Authenticate', 'Basic realm="camera"')
            self.end_headers()
        elif self.path == '/clip.mp4':
            self.send_header('Content-Length', len(self.server.content))
            self.end_headers()
            self.wfile.write(self.server.content[: self.server.byte_limit])
        else:
            self.send_header('Content-Type', 'multipart/x-mixed-replace; boundary=frame')
            self.end_headers()
            for index in self.server.iterate_frame_indices():
                content = cv2.imencode('.jpg', make_frame(index))[1].tobytes()
                header = f'--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(content)}\r\n\r\n'
                self.wfile.write(header.encode() + content + b'\r\n')


class RtspHandler(socketserver.StreamRequestHandler):
    """Sends H.264 in MPEG-TS, as RTP packets that are interleaved in the RTSP connection."""

    def handle(self):
        method = None
        while method != 'PLAY':
            lines = list(iter(lambda: self.rfile.readline().decode().strip(), ''))
            if not lines:
                return
            method = lines[0].split()[0]
            body = 'v=0\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 33\r\n' if method == 'DESCRIBE' else ''
            headers = [line for line in lines if line.startswith('CSeq')]
            headers += ['Session: 1', 'Transport: RTP/AVP/TCP;interleaved=0-1', f'Content-Length: {len(body)}']
            self.wfile.write('\r\n'.join(['RTSP/1.0 200 OK', *headers, '', body]).encode())
        self.send_video()

    def send_video(self):
        buffer = io.BytesIO()
        sequence_numbers = itertools.count()
        with av.open(buffer, 'w', 'mpegts', container_options=dict(flush_packets='1')) as container:
            stream = container.add_stream('libx264', 50, width=64, height=48, options=dict(tune='zerolatency'))
            for index in self.server.iterate_frame_indices():
                position = buffer.tell()
                container.mux(stream.encode(av.VideoFrame.from_ndarray(make_frame(index), format='bgr24')))
                for payload in itertools.batched(buffer.getvalue()[position:], _TS_PAYLOAD_BYTES):
                    packet = struct.pack('>BBHII', 0x80, 33, next(sequence_numbers), 1800 * index, 1) + bytes(payload)
                    self.wfile.write(struct.pack('>cBH', b'$', 0, len(packet)) + packet)


class _Server(socketserver.ThreadingTCPServer):
    """Connection ``n`` sends ``frame_counts[n]`` frames and closes. Any later one sends nothing and stays open."""

    daemon_threads = True
    byte_limit = None

    def handle_error(self, request, client_address):
        pass  # the client has disconnected

    def iterate_frame_indices(self):
        frame_count = next(self.frame_counts, None)
        if frame_count is None:
            self.is_closed.wait()
        self.open_count += 1
        try:
            for index in range(frame_count or 0):
                time.sleep(FRAME_SECONDS)
                yield index
        finally:
            self.open_count -= 1


@contextlib.contextmanager
def serve_stream(scheme, frame_counts=()):
    """Yield the server, whose ``url`` has the password as a user would type it."""
    with _Server(('127.0.0.1', 0), RtspHandler if scheme == 'rtsp' else MotionJpegHandler) as server:
        server.frame_counts = iter(frame_counts)
        server.open_count = 0
        server.is_closed = threading.Event()
        server.url = f'{scheme}://me:{PASSWORD}@127.0.0.1:{server.server_address[1]}'
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.is_closed.set()
            server.shutdown()
