"""Videos are decoded as FFmpeg displays them, and a truncated file is reported."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from cornernet_mmdet.inference.video.video_io import open_video_writer, read_frames
from cornernet_mmdet.utils.errors import InputError

from .helpers import add_silence, write_noise_video

# Four quadrants, so that each orientation gives a different image.
QUADRANT_COLORS = np.array([[[200, 60, 40], [60, 180, 90]], [[50, 70, 210], [150, 150, 150]]], np.uint8)
BGR = QUADRANT_COLORS.repeat(16, 0).repeat(24, 1)
FRAME_COUNT = 12
# For each file name: the container, the video codec, the audio codec and the muxer's options.
FORMATS = {
    'a.mts': ('mpegts', 'libx264', 'mp2', dict(mpegts_m2ts_mode='1')),
    'a.ts': ('mpegts', 'mpeg2video', 'mp2', {}),
    'a.mkv': ('matroska', 'libx264', 'mp2', {}),
    'a.webm': ('webm', 'libvpx', 'libopus', {}),
    'live.webm': ('webm', 'libvpx', 'libopus', dict(live='1')),
    'a.mp4': ('mp4', 'libx264', 'aac', {}),
    'fragmented.mp4': ('mp4', 'libx264', 'aac', dict(movflags='empty_moov', frag_duration='200000')),
    'a.avi': ('avi', 'mpeg4', 'mp2', {}),
    'a.flv': ('flv', 'libx264', 'aac', {}),
    'a.wmv': ('asf', 'wmv2', 'mp2', {}),
    'a.ogv': ('ogg', 'libvpx', 'libopus', {}),
}


def encode_video(frames, file_name='a.mp4', rotation=None, audio_seconds=0, file=None, **encoder_settings):
    """Return the content of a video file. ``rotation`` is (counterclockwise degrees, horizontal flip)."""
    container_name, video_codec, audio_codec, options = FORMATS[file_name]
    file = file or io.BytesIO()
    with av.open(file, 'w', format=container_name, container_options=options) as container:
        stream = container.add_stream(video_codec, 25)
        settings = dict(width=frames[0].width, height=frames[0].height, thread_count=1) | encoder_settings
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(*rotation)
        audio = container.add_stream(audio_codec, 48_000) if audio_seconds else None
        for index, frame in enumerate(frames):
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio:
            add_silence(container, audio, audio_seconds)
    return file.getvalue()


def create_frames(pixels=BGR, count=2):
    return [av.VideoFrame.from_ndarray(pixels, format='bgr24') for _ in range(count)]


def create_noise_frames():
    noise = np.random.default_rng(0).integers(0, 256, (FRAME_COUNT, 48, 64, 3), np.uint8)
    return [av.VideoFrame.from_ndarray(pixels, format='bgr24') for pixels in noise]


@pytest.fixture
def decode_video(tmp_path):
    def decode_content(content, file_name='a.mp4'):
        (path := tmp_path / file_name).write_bytes(content)
        return [frame.pixels for frame in read_frames(path)]

    return decode_content


def assert_quadrant_colors(pixels, expected=QUADRANT_COLORS):
    height, width = pixels.shape[:2]
    np.testing.assert_allclose(pixels[height // 4 :: height // 2, width // 4 :: width // 2], expected, atol=8)


@pytest.mark.parametrize('aspect_ratio', [1, 2])
@pytest.mark.parametrize('is_flipped', [False, True])
@pytest.mark.parametrize('degrees', [0, 90, 180, 270])
def test_display_matrix_and_aspect_ratio_are_applied(degrees, is_flipped, aspect_ratio, decode_video):
    content = encode_video(create_frames(), rotation=(degrees, is_flipped), sample_aspect_ratio=Fraction(aspect_ratio))
    expected = np.rot90(QUADRANT_COLORS, degrees // 90)
    for pixels in decode_video(content):
        assert pixels.shape == np.rot90(BGR.repeat(aspect_ratio, 1), degrees // 90).shape
        assert_quadrant_colors(pixels, expected[:, ::-1] if is_flipped else expected)


def test_mpeg4_sample_aspect_ratio_is_applied(tmp_path):
    path = write_noise_video(tmp_path / 'a.mp4', [0], sample_aspect_ratio=2)
    assert [frame.pixels.shape for frame in read_frames(path)] == [(48, 128, 3)]


def test_container_crop_is_applied(decode_video):
    # The 'clap' box of a centered 24x16 region overwrites the optional boxes that end the sample description.
    content = encode_video(
        create_frames(), sample_aspect_ratio=Fraction(1), colorspace=6, color_trc=1, color_primaries=1
    )
    start = content.index(b'colr') - 4
    end = content.index(b'stts') - 4
    clean_aperture = struct.pack('>I4s8I', end - start, b'clap', 24, 1, 16, 1, 0, 1, 0, 1).ljust(end - start, b'\0')
    pixels = decode_video(content[:start] + clean_aperture + content[end:])[0]
    assert pixels.shape == (16, 24, 3)
    assert_quadrant_colors(pixels)


@pytest.mark.parametrize('bits', [8, 10])
@pytest.mark.parametrize('is_full_range', [False, True])
@pytest.mark.parametrize('matrix', [1, 6, 8, 9], ids=['bt709', 'bt601', 'ycgco', 'bt2020'])
def test_color_matrix_and_range_are_applied(matrix, is_full_range, bits, decode_video):
    blue, green, red = BGR.transpose(2, 0, 1) / 255
    if matrix == 8:
        luma, chroma = (red + 2 * green + blue) / 4, [(2 * green - red - blue) / 4, (red - blue) / 2]
    else:
        red_weight, blue_weight = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}[matrix]
        luma = red_weight * red + blue_weight * blue + (1 - red_weight - blue_weight) * green
        chroma = [(blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)]
    black, luma_span, chroma_span = (0, 255, 255) if is_full_range else (16, 219, 224)
    planes = np.stack([black + luma_span * luma, *(128 + chroma_span * plane for plane in chroma)]) * 2 ** (bits - 8)
    pixel_format, dtype = ('yuv444p', 'u1') if bits == 8 else ('yuv444p10le', '<u2')
    frame = av.VideoFrame(48, 32, pixel_format)
    for plane, values in zip(frame.planes, planes.round().astype(dtype), strict=True):
        np.frombuffer(plane, dtype).reshape(32, -1)[:, :48] = values
    tags = dict(colorspace=matrix, color_range=1 + is_full_range)
    frame.colorspace, frame.color_range = tags.values()
    (pixels,) = decode_video(encode_video([frame], pix_fmt=pixel_format, options=dict(qp='0'), **tags))
    np.testing.assert_allclose(pixels, BGR, atol=2)


def test_unsupported_color_matrix_is_reported(decode_video):
    with pytest.raises(InputError, match='matrix_coefficients=14'):
        decode_video(encode_video(create_frames(), colorspace=14))


def test_size_and_aspect_ratio_may_change_in_mid_stream(decode_video, tmp_path):
    segments = [(BGR, 1), (BGR[:, ::2], 4), (BGR[::2, ::2], 1)]
    content = b''.join(
        encode_video(create_frames(pixels.copy(), 6), 'a.mts', sample_aspect_ratio=Fraction(aspect_ratio))
        for pixels, aspect_ratio in segments
    )
    shapes = [pixels.shape[:2] for pixels in decode_video(content, 'a.mts')]
    assert shapes == [(32, 48)] * 6 + [(32, 96)] * 6 + [(16, 24)] * 6
    with open_video_writer(tmp_path / 'output.mp4') as writer:
        for frame in read_frames(tmp_path / 'a.mts'):
            writer.write(frame)
    assert [frame.pixels.shape for frame in read_frames(tmp_path / 'output.mp4')] == [BGR.shape] * 18


@pytest.mark.parametrize('file_name', FORMATS)
def test_intact_file_is_not_reported(file_name, decode_video):
    content = encode_video(create_noise_frames(), file_name, audio_seconds=1.5)
    for trailer in (b'', bytes(1000)):
        assert len(decode_video(content + trailer, file_name)) == FRAME_COUNT


def test_avi_written_to_a_pipe_is_not_reported(decode_video):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    assert len(decode_video(encode_video(create_noise_frames(), 'a.avi', file=Pipe()), 'a.avi')) == FRAME_COUNT


@pytest.mark.parametrize('file_name', FORMATS)
def test_truncated_file_is_reported(file_name, decode_video):
    content = encode_video(create_noise_frames(), file_name)
    for fraction in (0.3, 0.5, 0.7, 0.9):
        with pytest.raises(InputError, match='truncated'):
            decode_video(content[: int(len(content) * fraction) | 1], file_name)


def test_mts_truncated_inside_a_packet_yields_its_frames_before_the_error(tmp_path):
    content = encode_video(create_noise_frames(), 'a.mts')
    with av.open(io.BytesIO(content)) as container:
        offsets = [packet.pos for packet in container.demux()]
    (path := tmp_path / 'a.mts').write_bytes(content[: offsets[6] + 3])
    frames = []
    with pytest.raises(InputError, match=r'from frame 6 on \(the file is truncated\)'):
        frames.extend(read_frames(path))
    assert len(frames) == 6


@pytest.mark.parametrize('stream_type', ['video', 'audio'])
def test_transport_stream_truncated_between_packets_of_one_frame_is_reported(stream_type, decode_video):
    content = encode_video(create_noise_frames(), 'a.ts', audio_seconds=0.5)
    with av.open(io.BytesIO(content)) as container:
        offsets = [packet.pos for packet in container.demux(**{stream_type: 0}) if packet.pos]
    with pytest.raises(InputError, match='truncated'):
        decode_video(content[: offsets[2] + 2 * 188], 'a.ts')
