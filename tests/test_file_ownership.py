"""An output file is replaced or deleted only if this package wrote it, which is checked again at the rename."""

import errno
import os
import sys
from types import SimpleNamespace

import pytest

from cornernet_mmdet.checkpoints.checkpoint import Checkpoint
from cornernet_mmdet.utils import atomic_rename, fileio, ownership
from cornernet_mmdet.utils.errors import InputError

from .dataset_writers import write_file
from .runs import invoke_cli
from .stored import FORMAT_1


@pytest.fixture
def output_path(tmp_path):
    path = tmp_path / 'output'
    path.write_text('generated')
    return path


def write_text(path, text, publish):
    with fileio.atomic_write(path, publish) as temporary_path:
        temporary_path.write_text(text)


def save_after_first_check(monkeypatch, path):
    has_digest = ownership.has_digest

    def check_then_save(*arguments):
        monkeypatch.setattr(ownership, 'has_digest', has_digest)
        result = has_digest(*arguments)
        path.write_text('edited')
        return result

    monkeypatch.setattr(ownership, 'has_digest', check_then_save)


def has_marker(path):
    return path.read_text().startswith('generated')


def test_claim_file_replaces_file_with_marker(output_path):
    write_text(output_path, 'new', ownership.claim_file(output_path, has_marker))
    assert output_path.read_text() == 'new'


@pytest.mark.parametrize('initial_state', ['no marker', 'empty', 'link', 'dangling link', 'directory'])
def test_claim_file_rejects_any_other_path(initial_state, output_path, tmp_path):
    path = tmp_path / 'report.html'
    match initial_state:
        case 'no marker':
            path.write_text('edited')
        case 'empty':
            path.touch()
        case 'link':
            path.symlink_to(output_path)
        case 'dangling link':
            path.symlink_to(tmp_path / 'missing')
        case 'directory':
            path.mkdir()
    with pytest.raises(ownership.FileConflictError, match=r'report\.html was not written by this command'):
        ownership.claim_file(path, has_marker)


@pytest.mark.parametrize('initial_state', ['missing', 'empty', 'generated', 'link'])
@pytest.mark.parametrize('is_saved', [False, True])
def test_out_is_checked_again_when_it_is_replaced(initial_state, is_saved, output_path, tmp_path):
    path = tmp_path / 'model.onnx'
    if initial_state == 'link':
        path.symlink_to(output_path)
    elif initial_state != 'missing':
        path.write_text(dict(empty='', generated='generated')[initial_state])
    publish = ownership.claim_out_file(path, tmp_path / 'source', has_marker)
    if is_saved:
        write_text(path, 'edited', None)
        with pytest.raises(ownership.FileConflictError, match='is kept'):
            write_text(path, 'new', publish)
    else:
        write_text(path, 'new', publish)
    assert path.read_text() == ('edited' if is_saved else 'new')
    assert output_path.read_text() == 'generated'
    assert not list(tmp_path.glob(fileio.TEMPORARY_FILE_PATTERN))


@pytest.mark.skipif(sys.platform != 'linux', reason='needs renameat2')
def test_save_between_check_and_rename_is_kept(output_path, tmp_path, monkeypatch):
    publish = ownership.claim_out_file(output_path, tmp_path / 'source', has_marker)
    save_after_first_check(monkeypatch, output_path)
    with pytest.raises(ownership.FileConflictError):
        write_text(output_path, 'new', publish)
    assert output_path.read_text() == 'edited'


def test_save_between_check_and_deletion_is_kept(output_path, monkeypatch):
    digests = [fileio.compute_file_digest(output_path)]
    save_after_first_check(monkeypatch, output_path)
    ownership.remove_unmodified_file(output_path, digests)
    assert output_path.read_text() == 'edited'


def test_publish_works_without_hard_links_or_exchange(tmp_path, monkeypatch):
    def refuse_link(source, target):
        raise OSError(errno.EPERM, 'Operation not permitted')

    monkeypatch.setattr(os, 'link', refuse_link)
    monkeypatch.setattr(atomic_rename, '_renameat2', None)
    path = tmp_path / 'output'
    write_text(path, 'generated', ownership.publish_file)
    with pytest.raises(ownership.FileConflictError):
        write_text(path, 'second', ownership.publish_file)
    write_text(path, 'third', ownership.claim_out_file(path, tmp_path / 'source', has_marker))
    assert path.read_text() == 'third'


@pytest.mark.parametrize('command', ['convert', 'export'])
def test_file_saved_during_command_is_kept(command, tmp_path, monkeypatch):
    path = tmp_path / 'model.onnx'
    read_checkpoint = Checkpoint.read

    def read_and_save(*arguments):
        path.write_text('edited')
        return read_checkpoint(*arguments)

    monkeypatch.setattr(Checkpoint, 'read', read_and_save)
    traced = SimpleNamespace(serialize=lambda: b'graph')
    monkeypatch.setattr('cornernet_mmdet.export.verification.trace_and_verify', lambda *arguments: (traced, (1, 1, 0)))
    with pytest.raises(ownership.FileConflictError):
        invoke_cli(command, FORMAT_1, '--out', path)
    assert path.read_text() == 'edited'


@pytest.mark.parametrize('command', ['convert', 'export'])
@pytest.mark.parametrize('content', [b'my notes', FORMAT_1.read_bytes()], ids=['text', 'checkpoint'])
def test_command_does_not_replace_user_file(command, content, tmp_path):
    path = tmp_path / 'user_file'
    write_file(path, content)
    with pytest.raises(InputError, match='not written by this command'):
        invoke_cli(command, FORMAT_1, '--out', path)
    assert path.read_bytes() == content


def test_convert_replaces_its_earlier_output(tmp_path):
    for _ in range(2):
        assert invoke_cli('convert', FORMAT_1, '--out', tmp_path / 'a.pth').exit_code == 0
    assert Checkpoint.read(tmp_path / 'a.pth').spec.classes == Checkpoint.read(FORMAT_1).spec.classes
