"""Video URLs and cameras as sources."""

import itertools
import time
import traceback

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet import Detector
from cornernet_mmdet.inference.stream_source import parse_stream_source
from cornernet_mmdet.inference.video import streaming
from cornernet_mmdet.utils.errors import InputError

from ..runs import invoke_cli
from .helpers import FakeBackend, patch_backend, read_dataset_boxes, read_records, write_noise_video
from .stream_servers import FRAME_SECONDS, serve_stream

ENDLESS = [10**6]


@pytest.fixture(autouse=True)
def _bypass_proxies(monkeypatch):
    monkeypatch.setenv('no_proxy', '127.0.0.1')


def take_results(results, count):
    return list(itertools.islice(results, count))


@given(st.text(st.sampled_from('Z7/@#?:%& ='), max_size=8), st.sampled_from(['rtsp', 'HTTP']), st.booleans())
def test_name_has_no_password_or_token(characters, scheme, has_query):
    query = '?token=SECRET' if has_query else ''
    source = parse_stream_source(f'{scheme}://me:SECRET{characters}SECRET@cam:554/a/pwd=SECRET/b.mp4{query}')
    assert 'SECRET' not in repr(source) + source.stem
    assert source.name.startswith(f'{scheme.lower()}://')


@pytest.mark.parametrize('scheme', ['http', 'rtsp'])
def test_slow_model_gets_newest_frames_and_closing_disconnects(scheme):
    detector = Detector(FakeBackend(lambda index: time.sleep(10 * FRAME_SECONDS)))
    with serve_stream(scheme, ENDLESS) as server:
        stream = detector(f'{server.url}/live', every=2)
        results = take_results(stream, 4)
        stream.close()
        deadline = time.monotonic() + 10
        while server.open_count and time.monotonic() < deadline:
            time.sleep(FRAME_SECONDS)
        assert server.open_count == 0
    frames = [result.frame for result in results]
    assert frames[-1] - frames[0] > 2 * 3
    assert all(frame % 2 == 0 for frame in frames)
    assert (results[-1].file, results[-1].names) == (f'{scheme}://{server.url.rpartition("@")[2]}/live', ['cell'])
    assert results[-1].draw().size == (64, 48)


@pytest.mark.parametrize('scheme', ['http', 'rtsp'])
def test_stream_reconnects_and_then_times_out(scheme):
    results = []
    with serve_stream(scheme, [40, 40]) as server, pytest.raises(InputError, match='timeout of 3 seconds') as error:
        results.extend(Detector(FakeBackend())(server.url, timeout=3))
    assert results[-1].frame > 45
    assert (np.diff([[result.frame, result.time] for result in results], axis=0) > 0).all()
    assert 's3c' not in ''.join(traceback.format_exception(error.value))


@pytest.mark.parametrize('password, cause', [('wrong', '401'), (None, 'timed out')])
def test_failure_to_open_names_cause_without_password(password, cause):
    with serve_stream('http') as server, pytest.raises(InputError, match=cause) as error:
        url = f'http://me:{password}@{server.url.rpartition("@")[2]}' if password else server.url
        next(Detector(FakeBackend())(url, timeout=1))
    assert error.value.__context__ is None
    assert 'me:' not in str(error.value)


def test_recording_gives_every_frame_and_reports_truncation(tmp_path):
    content = write_noise_video(tmp_path / 'a.mkv', np.arange(40) / 25).read_bytes()
    detector = Detector(FakeBackend(lambda index: time.sleep(0.005)))
    with serve_stream('http') as server:
        server.content = content
        assert [result.frame for result in detector(f'{server.url}/clip.mp4')] == list(range(40))
        server.byte_limit = len(content) // 2
        with pytest.raises(InputError, match='cannot be read from frame'):
            list(detector(f'{server.url}/clip.mp4'))
    assert [result.frame for result in detector(tmp_path / 'a.mkv', every=15)] == [0, 15, 30]


@pytest.mark.parametrize('options', [[], ['--format', 'coco']])
def test_command_keeps_frames_of_broken_stream_without_password(options, tmp_path, monkeypatch):
    patch_backend(monkeypatch, FakeBackend())
    with serve_stream('http', [40]) as server:
        arguments = [f'{server.url}/live', '--out', tmp_path, '--every', 5, '--timeout', 1.5, *options]
        result = invoke_cli('predict', 'fake.pth', *arguments)
    assert result.exit_code == 1
    assert 'no frame arrived' in result.stderr
    if options:
        assert 'live_000035.jpg' in read_dataset_boxes(tmp_path)
    else:
        assert read_records(tmp_path)[-1]['frame'] == 35
        with av.open(str(tmp_path / 'live.mp4')) as container:
            assert container.streams.video[0].frames == len(read_records(tmp_path, 'frames.json'))
    contents = [str(path).encode() + path.read_bytes() for path in tmp_path.rglob('*') if path.is_file()]
    assert not any(b's3c/r' in content or b's3c%' in content for content in [result.output.encode(), *contents])


def test_second_run_keeps_records_of_first(tmp_path, monkeypatch):
    patch_backend(monkeypatch, FakeBackend())
    output_directory = tmp_path / 'out'
    with serve_stream('http') as server:
        server.content = write_noise_video(tmp_path / 'a.mkv', np.arange(6) / 25).read_bytes()
        for step in (1, 3):
            result = invoke_cli(
                'predict', 'a.pth', f'{server.url}/clip.mp4', '--out', output_directory, '--every', step
            )
    assert [len(read_records(output_directory / name)) for name in ('.', 'clip_2')] == [6, 2]
    assert result.stderr.startswith('2 boxes in 2 frames')


def test_camera_index_is_opened_as_device(monkeypatch):
    with pytest.raises(InputError, match='camera 987: '):
        next(Detector(FakeBackend())(987))

    def open_test_pattern(source, timeout):
        assert source.address == 0
        return av.open('testsrc=size=64x48:rate=50,realtime', format='lavfi')

    monkeypatch.setattr(streaming, '_open_container', open_test_pattern)
    assert [result.file for result in take_results(Detector(FakeBackend())(0), 2)] == ['camera 0'] * 2


def test_unsupported_uses_of_url_are_rejected_without_password(tmp_path):
    detector = Detector(FakeBackend())
    with pytest.raises(InputError, match=r'^ftp://127.0.0.1/a: the scheme'):
        detector('ftp://me:secret@127.0.0.1/a')
    with pytest.raises(InputError, match=r'^The source looks like a URL'):
        detector('me:secret@127.0.0.1:1/a')
    with pytest.raises(InputError, match='item 0 is a URL'):
        detector(['http://me:secret@127.0.0.1:1/a'])
    with pytest.raises(InputError, match=r'^http://127.0.0.1:1/a may never end'):
        invoke_cli('predict', 'fake.pth', tmp_path, 'http://me:secret@127.0.0.1:1/a', '--out', tmp_path / 'out')
