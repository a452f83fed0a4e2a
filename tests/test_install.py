"""The wheel, and the package's compatibility with its upstream packages."""

import io
import json
import os
import pickle
import re
import shutil
import sys
import threading
import tomllib
import zipfile
from importlib import metadata
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from mmcv import ops
from mmengine.logging import HistoryBuffer
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cornernet_mmdet.compat.patching import ScopedPatch

from .helpers import ROOT
from .inference.helpers import write_noise_video
from .processes import BIN_DIRECTORY, run_subprocess
from .stored import FORMAT_2, FORMAT_2_ONNX, SCENE_IMAGE

lite_only = pytest.mark.skipif(sys.modules['mmcv._ext'].__spec__.loader is not None, reason='mmcv is compiled')


def copy_checkout_without_symlinks(destination):
    """Copy the sources, with each link in ``.mim`` as a text file, as Git writes it with core.symlinks=false."""
    find_generated_names = shutil.ignore_patterns(
        '.venv', '.git', 'work_dirs', '*.egg-info', 'build', '.*_cache', '__pycache__'
    )

    def find_ignored_names(directory, names):
        ignored_names = find_generated_names(directory, names)
        if directory == str(ROOT):
            ignored_names.add('data')
        return ignored_names

    shutil.copytree(ROOT, destination, symlinks=True, ignore=find_ignored_names)
    for link in destination.glob('cornernet_mmdet/.mim/*'):
        if link.is_symlink():
            target = str(link.readlink())
            link.unlink()
            link.write_text(target)


@pytest.mark.slow
def test_wheel_trains_and_tests_outside_checkout(scenes, tmp_path):
    checkout = tmp_path / 'checkout'
    site_packages = tmp_path / 'site'
    copy_checkout_without_symlinks(checkout)
    script = 'from cornernet_mmdet.config_files import get_preset_paths; print(get_preset_paths()["tiny"].read_text())'
    assert "name='tiny'" in run_subprocess(sys.executable, '-c', script, cwd=checkout, PYTHONPATH=str(checkout)).stdout

    run_subprocess(sys.executable, '-m', 'build', '--wheel', '--no-isolation', checkout)
    with zipfile.ZipFile(next(checkout.glob('dist/*.whl'))) as wheel:
        wheel.extractall(site_packages)
    wheel_metadata = next(site_packages.glob('*.dist-info/METADATA')).read_text()
    mmcv_requirements = re.findall('Requires-Dist: mmcv.*', wheel_metadata)
    assert mmcv_requirements
    assert all('extra == "lite"' in requirement for requirement in mmcv_requirements)
    mim_directory = site_packages / 'cornernet_mmdet' / '.mim'
    assert (mim_directory / 'model-index.yml').read_text() == (ROOT / 'model-index.yml').read_text()

    def run_installed(*command):
        return run_subprocess(*command, cwd=tmp_path, PYTHONPATH=str(site_packages)).stdout

    assert str(site_packages) in run_installed(sys.executable, '-c', 'import cornernet_mmdet as c; print(c.__file__)')
    config = mim_directory / 'configs/cornernet_tiny.py'
    options = ['--cfg-options', f'data_root={scenes}', 'train_cfg.max_iters=1', 'randomness.seed=0', 'size=64']
    run_installed(sys.executable, mim_directory / 'tools/train.py', config, *options)
    checkpoint = 'work_dirs/cornernet_tiny/iter_1.pth'
    output = run_installed('bash', mim_directory / 'tools/dist_test.sh', config, checkpoint, 1, *options)
    assert 'Iter(test) [5/5]' in output


def test_missing_mmcv_error_gives_install_command():
    script = 'import sys; sys.modules["mmcv"] = None; import cornernet_mmdet.models'
    result = run_subprocess(sys.executable, '-c', script, check=False)
    assert 'pip install "mmcv-lite' in result.stderr.splitlines()[-1]


def test_mmcv_nms_ops_work():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 20], [0, 0, 10, 19]])
    scores = torch.tensor([0.8, 0.9, -0.5])
    assert ops.nms(boxes, scores, 0.5)[1].tolist() == [1, 0]
    assert ops.nms(boxes, scores, 0.5, offset=1)[1].tolist() == [1]
    assert ops.nms(boxes, scores, 0.99)[1].tolist() == [1, 0, 2]
    assert ops.soft_nms(boxes, scores, method='gaussian')[0][:, 4].tolist() == pytest.approx([0.9, 0.485], abs=1e-3)


@lite_only
def test_missing_op_error_names_op_and_install_command():
    with pytest.raises(NotImplementedError, match=r'roi_align_forward.*mmcv==2\.1\.0'):
        ops.RoIAlign(2)(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5))


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_safe_loading_accepts_mmengine_types():
    loaded = save_and_load(dict(history=HistoryBuffer([1.0, 3.0], [1, 1]), scalar=np.float32(2), array=np.arange(3)))
    assert (loaded['history'].mean(), loaded['scalar'], loaded['array'].tolist()) == (2, 2, [0, 1, 2])


@pytest.mark.parametrize('call', [(getattr, (HistoryBuffer, '__init__')), (print, ('ran',))])
def test_safe_loading_rejects_other_calls(call):
    class CallOnLoad:
        def __reduce__(self):
            return call

    with pytest.raises((ValueError, pickle.UnpicklingError)):
        save_and_load(CallOnLoad())


def test_scoped_patch_affects_only_current_thread():
    module = SimpleNamespace(get_name=lambda: 'original')
    thread_results = []
    with ScopedPatch(module, 'get_name').use_replacement(lambda: 'replacement'):
        thread = threading.Thread(target=lambda: thread_results.append(module.get_name()))
        thread.start()
        thread.join()
        assert module.get_name() == 'replacement'
    assert thread_results == ['original']
    assert module.get_name() == 'original'


def test_scoped_patch_wraps_attribute_that_was_reassigned():
    module = SimpleNamespace(get_name=lambda: 'original')
    patch = ScopedPatch(module, 'get_name')
    with patch.use_replacement(lambda: 'replacement'):
        module.get_name = lambda: 'reassigned'
    with patch.use_wrapper(lambda original, instance, args, kwargs: original().upper()):
        assert module.get_name() == 'REASSIGNED'


@pytest.mark.thorough
def test_mim_search_lists_every_model_config(tmp_path):
    run_subprocess(BIN_DIRECTORY / 'mim', 'search', 'cornernet_mmdet', '--json', tmp_path / 'models.json')
    listed_configs = json.loads((tmp_path / 'models.json').read_text())['config']
    assert listed_configs == {file.stem: f'configs/{file.name}' for file in ROOT.glob('configs/*.py')}


def test_onedl_instructions_list_remaining_dependencies():
    requirements = tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['dependencies']
    dependencies = {re.match(r'[\w-]+', requirement)[0] for requirement in requirements}
    from_onedl = {'mmdet', 'mmengine', 'torch', 'matplotlib', 'numpy', 'pycocotools', 'pyyaml', 'rich', 'shapely'}
    (pip_arguments,) = re.findall(r'--no-deps \.\npip install (.*)', (ROOT / 'docs/install.md').read_text())
    assert set(re.findall(r'[a-z][\w-]+', pip_arguments)) == dependencies - from_onedl


def list_runtime_distributions():
    """Return the normalized names of the ``runtime`` group's packages and of everything that they require."""
    pending = list(
        map(Requirement, tomllib.loads((ROOT / 'pyproject.toml').read_text())['dependency-groups']['runtime'])
    )
    names = set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name).removesuffix('-headless')
        if name not in names and (not requirement.marker or requirement.marker.evaluate(dict(extra=''))):
            names.add(name)
            pending += map(Requirement, metadata.requires(name) or ())
    return names


def check_small_install(command, tmp_path):
    """Run ``cornernet`` as ``command`` on a photo in tiles and on a video, and then as only a full install could."""
    cv2.imwrite(str(tmp_path / 'large.jpg'), np.tile(cv2.imread(str(SCENE_IMAGE)), (2, 2, 1)))
    video = write_noise_video(tmp_path / 'a.mp4', [0, 0.04])
    run_subprocess(
        *command, 'predict', FORMAT_2_ONNX, tmp_path / 'large.jpg', video, '--tile', '--out', tmp_path / 'out'
    )
    assert {'large.jpg', 'a.mp4', 'predictions.json'} <= {path.name for path in (tmp_path / 'out').iterdir()}
    for arguments in (
        ['train', tmp_path, '--out', tmp_path / 'run'],
        ['predict', FORMAT_2, video, '--out', tmp_path / 'b'],
    ):
        process = run_subprocess(*command, *arguments, check=False)
        assert (process.returncode, process.stderr.count('\n')) == (1, 1)
        assert 'pip install ".[lite]"' in process.stderr


@pytest.mark.slow
def test_runtime_group_suffices_for_onnx_files(tmp_path):
    allowed_names = list_runtime_distributions() | {'cornernet-mmdet'}
    hidden_modules = [
        module
        for module, names in metadata.packages_distributions().items()
        if allowed_names.isdisjoint(map(canonicalize_name, names)) and module not in sys.stdlib_module_names
    ]
    assert {'torch', 'mmdet', 'matplotlib'} <= set(hidden_modules)
    script = (
        f'import sys; sys.modules |= dict.fromkeys({hidden_modules}); import cornernet_mmdet.cli.main as m; m.main()'
    )
    check_small_install([sys.executable, '-c', script], tmp_path)


@pytest.mark.thorough
def test_documented_small_install_is_under_450_mb(tmp_path):
    checkout = tmp_path / 'checkout'
    copy_checkout_without_symlinks(checkout)
    recipe = re.search(r'```sh\n(python -m venv small.*?)```', (ROOT / 'docs/deployment.md').read_text(), re.DOTALL)[1]
    run_subprocess('bash', '-ec', recipe, cwd=checkout, PATH=f'{BIN_DIRECTORY}{os.pathsep}{os.environ["PATH"]}')
    check_small_install([checkout / 'small/bin/cornernet'], tmp_path)
    byte_count = sum(512 * path.lstat().st_blocks for path in (checkout / 'small').rglob('*'))
    print(f'{byte_count / 1e6:.0f} MB')
    assert byte_count < 450e6


def test_detector_builds_without_default_scope():
    script = (
        'import cornernet_mmdet.models; from mmdet.registry import MODELS; from mmengine import Config; '
        f'print(type(MODELS.build(Config.fromfile("{ROOT}/configs/cornernet_tiny.py").model).data_preprocessor))'
    )
    assert 'CornerDataPreprocessor' in run_subprocess(sys.executable, '-c', script).stdout
