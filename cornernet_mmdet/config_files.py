"""Locate the configs that ship with the package, including the presets of ``cornernet train --model``.

Importing this module loads neither torch nor mmengine, so ``cornernet --help`` can list the presets.
"""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmengine.config import Config

_PACKAGE_DIRECTORY = Path(__file__).parent
_PRESET_CONFIG_NAMES = dict(
    dino='cornernet_dino',
    hg104='cornernet_hg104_verified',
    mobile='cornernet_mobile',
    r18='cornernet_r18',
    tiny='cornernet_tiny',
)
DEFAULT_PRESET = 'dino'


def _get_config_directory() -> Path:
    """Return ``.mim/configs``, or ``configs`` in a clone where Git did not create that symbolic link."""
    installed_directory = _PACKAGE_DIRECTORY / '.mim' / 'configs'
    return installed_directory if installed_directory.is_dir() else _PACKAGE_DIRECTORY.parent / 'configs'


def load_shipped_config(name: str) -> 'Config':
    """Load ``configs/<name>.py`` from the installed package."""
    from mmengine.config import Config

    return Config.fromfile(str(_get_config_directory() / f'{name}.py'))


def get_preset_paths() -> dict[str, Path]:
    """Return the config file of each preset, by the name that ``--model`` accepts."""
    return {name: _get_config_directory() / f'{stem}.py' for name, stem in _PRESET_CONFIG_NAMES.items()}


def is_preset_file(path: Path) -> bool:
    """Return whether ``path`` is a preset's config or one of its bases, or an unmodified copy of such a file."""
    shipped_files = [*get_preset_paths().values(), *_get_config_directory().glob('_base_/*.py')]
    return any(
        file.name == path.name and file.read_bytes().splitlines() == path.read_bytes().splitlines()
        for file in shipped_files
    )
