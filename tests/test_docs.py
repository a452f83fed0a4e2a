"""The manual's Python examples run, its command-line options exist, and its links resolve."""

import functools
import importlib
import re
import shutil
import sys

import cv2
import numpy as np
import pytest
import torch
import typer
from mmdet.registry import MODELS as MMDET_MODELS
from mmengine.config import Config

import cornernet_mmdet
from cornernet_mmdet.cli.main import app
from cornernet_mmdet.engine.host_config import complete_head_config
from cornernet_mmdet.models import CornerHead
from cornernet_mmdet.registry import MODELS

from .helpers import CONFIGS, ROOT
from .stored import FORMAT_2_BEST, FORMAT_2_ONNX, SCENE_IMAGE

PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]
EXAMPLES = {
    f'{page.stem}-{index}': code
    for page in PAGES
    for index, code in enumerate(re.findall(r'```python\n(.*?)```', page.read_text(), re.DOTALL))
}
CONFIG_EXAMPLES = [name for name, code in EXAMPLES.items() if code.startswith('_base_')]
SCRIPT_EXAMPLES = [name for name in EXAMPLES if name not in CONFIG_EXAMPLES]
# Every import that the manual of release 0.3.0 shows. These must keep working.
RELEASED_IMPORTS = {
    'cornernet_mmdet': ['Detector', 'evaluate', 'train'],
    'cornernet_mmdet.data': ['collate'],
    'cornernet_mmdet.engine': ['Runner'],
    'cornernet_mmdet.keypoints.losses': ['regression_loss'],
    'cornernet_mmdet.keypoints.pairing': ['best_pairs'],
    'cornernet_mmdet.keypoints.structures': ['sides'],
    'cornernet_mmdet.models': ['Grouping'],
    'cornernet_mmdet.models.layers': ['SparseBranch'],
    'cornernet_mmdet.ops': ['CornerPool', 'corner_pool', 'soft_nms'],
    'cornernet_mmdet.registry': ['MODELS'],
}


@pytest.fixture
def example_directory(scenes, tmp_path, monkeypatch):
    """A working directory with the files that the examples name. Types that they register are removed afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    registered_types = {name: module for name, module in MODELS.module_dict.items() if name != 'SizeGrouping'}
    monkeypatch.setattr(MODELS, '_module_dict', registered_types)

    shutil.copytree(scenes, 'my_data')
    shutil.copytree(scenes / 'val', 'photos')
    shutil.copy(SCENE_IMAGE, 'photo.jpg')
    shutil.copy(FORMAT_2_ONNX, 'model.onnx')
    (tmp_path / 'run').mkdir()
    shutil.copy(FORMAT_2_BEST, 'run/best.pth')
    (tmp_path / 'run/config.py').write_text(torch.load(FORMAT_2_BEST)['meta']['cfg'])
    image = cv2.imread('photo.jpg')
    np.save('photo.npy', image)
    video = cv2.VideoWriter('traffic.mp4', cv2.VideoWriter.fourcc(*'mp4v'), 10, image.shape[1::-1])
    for _ in range(3):
        video.write(image)
    video.release()
    (tmp_path / 'my_grouping.py').write_text(next(code for code in EXAMPLES.values() if '# my_grouping.py' in code))
    yield tmp_path
    sys.modules.pop('my_grouping', None)


@pytest.mark.parametrize('name', SCRIPT_EXAMPLES)
def test_script_example_runs(name, example_directory, monkeypatch):
    train = cornernet_mmdet.train

    @functools.wraps(train)
    def train_briefly(*args, **options):
        """Fine-tune the stored model for the minimum number of steps, in place of downloading a backbone."""
        return train(*args, **options | dict(weights=FORMAT_2_BEST, minutes=0.001, size=64))

    monkeypatch.setattr(cornernet_mmdet, 'train', train_briefly)
    code = EXAMPLES[name].replace("classes='helmet'", "classes='star'")
    exec(compile(code, name, 'exec'), {})


@pytest.mark.parametrize('name', CONFIG_EXAMPLES)
def test_config_example_builds_a_corner_head(name, example_directory):
    config_path = example_directory / 'example_config.py'
    config_path.write_text(EXAMPLES[name].replace('path/to/configs', str(CONFIGS)))
    cfg = Config.fromfile(config_path)
    complete_head_config(cfg)
    model = MMDET_MODELS.build(cfg.model)
    assert isinstance(model.bbox_head, CornerHead)


@pytest.mark.parametrize('module_name', RELEASED_IMPORTS)
def test_released_imports_resolve(module_name):
    module = importlib.import_module(module_name)
    assert [name for name in RELEASED_IMPORTS[module_name] if not hasattr(module, name)] == []


def test_documented_options_exist():
    commands = typer.main.get_command(app).commands
    text = '\n'.join(page.read_text() for page in PAGES)
    usages = re.findall(r'(?m)^cornernet (train|evaluate|predict|check|convert|export) ([^#\n]*)', text)
    assert len(usages) > 10
    for command, arguments in usages:
        options = {option for param in commands[command].params for option in param.opts + param.secondary_opts}
        assert set(re.findall(r'--[\w-]+', arguments)) <= options, f'cornernet {command} {arguments}'


def list_anchors(page):
    headings = re.findall(r'(?m)^#+ (.*)', page.read_text())
    return [re.sub(r'[^\w -]', '', heading).lower().replace(' ', '-') for heading in headings]


@pytest.mark.parametrize('page', [*PAGES, ROOT / 'CHANGELOG.md'], ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for relative_path, anchor in re.findall(r'\]\((?!https?:)([^)#]*)#?([^)]*)\)', page.read_text()):
        target = page.parent / (relative_path or page.name)
        assert target.is_file(), relative_path
        if anchor:
            assert anchor in list_anchors(target), relative_path
