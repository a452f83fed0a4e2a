"""Workarounds for MMDetection's imports, datasets and scripts. Its inference APIs are patched in mmdet_inference.py."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .patching import patch_attribute

if TYPE_CHECKING:
    from mmengine.config import Config


def require_mmdet() -> None:
    """Import mmdet, with installation instructions if mmcv is missing or has an unsupported version.

    Remove when mmcv and mmcv-lite no longer install into the same directory, so that one can be a plain dependency.
    """
    install_command = 'pip install "mmcv-lite>=2.1,<2.2"'
    if importlib.util.find_spec('mmcv') is None:
        raise ModuleNotFoundError(
            f'cornernet_mmdet needs mmcv: run `{install_command}` (no compiler needed).', name='mmcv'
        )
    try:
        importlib.import_module('mmdet')
    except AssertionError as error:
        if 'MMCV' not in str(error):
            raise
        raise ModuleNotFoundError(
            f'mmdet needs mmcv 2.1, but {sys.modules["mmcv"].__version__} is installed: '
            f'run `pip uninstall -y mmcv mmcv-lite && {install_command}`.',
            name='mmcv',
        ) from None


@contextmanager
def hide_unused_packages(names: Sequence[str] = ('seaborn', 'transformers')) -> Iterator[None]:
    """Make the packages ``names`` unimportable, unless they are imported already. No detector uses the default ones.

    mmdet and mmengine import them whenever they are installed, which takes seconds. Remove when that is lazy.
    """
    hidden_names = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden_names:
            del sys.modules[name]


def complete_metainfo(metainfo: dict[str, Any]) -> dict[str, Any]:
    """Return ``metainfo`` with ``classes`` as a tuple, and a default palette that suits any number of classes.

    Remove when mmdet can draw with fewer colors than classes, and its confusion matrix accepts a list of classes.
    """
    classes = metainfo['classes']
    if isinstance(classes, str):
        classes = [classes]
    return {'palette': 'random', **metainfo, 'classes': tuple(classes)}


def unwrap_repeat_dataset(loader_cfg: Any) -> None:
    """Replace a ``RepeatDataset`` config by its inner dataset, because iterating over the wrapper never ends.

    Remove when it raises ``IndexError`` for an index past its length.
    """
    while loader_cfg.dataset.type == 'RepeatDataset':
        loader_cfg.dataset = loader_cfg.dataset.dataset


@contextmanager
def patch_script_environment(argv: list[str], update_config: Callable[['Config'], None]) -> Iterator[None]:
    """Set ``sys.argv`` for one of mmdet's scripts, and call ``update_config`` on each config that the script loads.

    Remove when mmdet's tools are functions that accept a config.
    """
    from mmengine.config import Config

    load_config = Config.fromfile

    def load_updated_config(*args: Any, **kwargs: Any) -> Config:
        cfg = load_config(*args, **kwargs)
        update_config(cfg)
        return cfg

    with patch_attribute(sys, 'argv', argv), patch_attribute(Config, 'fromfile', staticmethod(load_updated_config)):
        yield
