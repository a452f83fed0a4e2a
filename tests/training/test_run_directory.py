"""A run locks its directory, and a copy of its saved config starts a new run."""

import multiprocessing
import shutil
import signal

import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook

from cornernet_mmdet import Detector
from cornernet_mmdet.checkpoints.migrations import CONFIG_VERSION, CONFIG_VERSION_KEY, migrate_config
from cornernet_mmdet.engine.work_dir import assign_work_dir
from cornernet_mmdet.training import workflow
from cornernet_mmdet.utils.errors import InputError, SignalExit

from ..dataset_writers import snapshot_directory, write_file
from ..processes import read_logged_records
from ..runs import build_checkpointing_runner, invoke_cli

pytestmark = pytest.mark.slow


def read_top_level_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_locked_run_directory_rejects_second_run(scenes, tmp_path):
    class SecondRunHook(Hook):
        def before_train(self, runner):
            files_before = read_top_level_files(tmp_path)
            with pytest.raises(InputError, match='Another training'):
                build_checkpointing_runner(scenes, tmp_path, resume=True).train()
            with pytest.raises(InputError, match='Another training'):
                invoke_cli('train', scenes, '--out', tmp_path, '--resume')
            assert read_top_level_files(tmp_path) == files_before
            signal.raise_signal(signal.SIGHUP)

    runner = build_checkpointing_runner(scenes, tmp_path)
    runner.register_hook(SecondRunHook(), 'LOWEST')
    with pytest.raises(SignalExit, match='129'):
        runner.train()
    assert torch.load(tmp_path / 'iter_1.pth')['meta']['iter'] == 1


def kill_before_first_step(arguments):
    """Run a command in a forked process, which is killed with the lock held and the config saved."""

    def run_command():
        torch.set_num_threads(1)  # the parent's OpenMP threads do not exist after a fork
        workflow.launch_training = lambda *args: signal.raise_signal(signal.SIGKILL)
        invoke_cli(*arguments)

    process = multiprocessing.get_context('fork').Process(target=run_command, daemon=True)
    process.start()
    process.join(timeout=300)
    assert process.exitcode == -signal.SIGKILL


@pytest.fixture(scope='module')
def finished_run(checkpoint, scenes, tmp_path_factory):
    """The directory of a ``cornernet train`` that was killed once, and then resumed to its end."""
    run_directory = tmp_path_factory.mktemp('finished') / 'run'
    options = ['--out', run_directory, '--weights', checkpoint, '--epochs', 1, '--gpus', 0, '--resume']
    kill_before_first_step(['train', scenes, *options])
    write_file(run_directory / 'best_so_far.pth', 'user content')
    assert invoke_cli('train', scenes, *options).exit_code == 0
    assert (run_directory / 'best_so_far.pth').read_text() == 'user content'
    return run_directory


def make_format_1_config(run_directory, work_dir):
    """Return the text of a run's config as release 0.2.0 saved it: unversioned, and with its ``work_dir``."""
    text = (run_directory / 'config.py').read_text()
    version_line = f'{CONFIG_VERSION_KEY} = {CONFIG_VERSION}\n'
    assert version_line in text
    return f"{text.replace(version_line, '')}launcher = 'none'\nresume = 'auto'\nwork_dir = {str(work_dir)!r}\n"


def test_edited_copy_of_saved_config_starts_new_run(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_text = make_format_1_config(finished_run, finished_run).replace('max_iters=2', 'max_iters=1')
    write_file(tmp_path / 'edited.py', config_text)
    files_before = snapshot_directory(finished_run)
    invoke_cli('mmdet', 'train', 'edited.py')
    assert snapshot_directory(finished_run) == files_before
    assert torch.load('work_dirs/edited/iter_1.pth')['meta']['iter'] == 1
    assert not {'work_dir', 'resume', 'request'} & Config.fromfile('work_dirs/edited/edited.py').keys()


def resolve_work_dir(config_file, resume):
    cfg = Config.fromfile(config_file)
    migrate_config(cfg, reset_resume=True)
    assign_work_dir(cfg, resume)
    return cfg.work_dir


def test_saved_config_uses_existing_run_directory_only_with_resume(finished_run, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original_config = finished_run / 'config.py'
    copied_config = shutil.copy(original_config, tmp_path)
    assert resolve_work_dir(original_config, resume=True) == str(finished_run)
    assert resolve_work_dir(original_config, resume=False) == 'work_dirs/config'
    assert resolve_work_dir(copied_config, resume=True) == 'work_dirs/config'
    write_file(tmp_path / 'work_dirs/config/last_checkpoint', '')
    assert resolve_work_dir(copied_config, resume=False) == 'work_dirs/config_2'
    assert resolve_work_dir(copied_config, resume=True) == 'work_dirs/config'
    with pytest.raises(InputError, match='holds a run'):
        build_checkpointing_runner(scenes, finished_run).train()


def test_runner_preserves_user_config_in_work_dir(scenes, tmp_path):
    write_file(tmp_path / 'cornernet_tiny.py', 'user_value = 1\n')
    build_checkpointing_runner(scenes, tmp_path, **{'train_cfg.max_iters': 1}).train()
    assert (tmp_path / 'cornernet_tiny.py').read_text() == 'user_value = 1\n'


def test_mmdet_test_tool_reproduces_run_ap(finished_run, tmp_path):
    write_file(tmp_path / 'config.py', make_format_1_config(finished_run, tmp_path))
    invoke_cli('mmdet', 'test', tmp_path / 'config.py', finished_run / 'best.pth')
    run_ap = read_logged_records(finished_run)[-1]['coco/bbox_mAP']
    assert read_logged_records(tmp_path)[-1]['coco/bbox_mAP'] == run_ap > 0.1


def test_best_checkpoint_stores_data_profile(finished_run):
    assert torch.load(finished_run / 'best.pth')['meta']['spec']['profile']['usual_size'] == [320, 240]


def test_resuming_finished_format_1_run_writes_profile_plots_and_report(finished_run, scenes, tmp_path):
    ignore = shutil.ignore_patterns('best_coco*', 'loss.png', 'report.html')
    run_directory = shutil.copytree(finished_run, tmp_path / 'run', ignore=ignore)
    write_file(run_directory / 'config.py', make_format_1_config(finished_run, finished_run))
    best_path = run_directory / 'best.pth'
    content = torch.load(best_path)
    del content['meta']['spec']
    torch.save(content, best_path)
    invoke_cli('train', scenes, '--out', run_directory, '--resume')
    assert Detector(best_path).spec.profile == Detector(finished_run / 'best.pth').spec.profile is not None
    assert (run_directory / 'loss.png').read_bytes() == (finished_run / 'loss.png').read_bytes()
    assert 'AP on val' in (run_directory / 'report.html').read_text()
