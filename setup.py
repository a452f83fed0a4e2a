"""Ships tools/ and configs/ as cornernet_mmdet/.mim, where mim looks for them. The rest is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py
from setuptools.command.egg_info import egg_info


class BuildWithMimFiles(build_py):
    """Copies from the top-level paths. The symbolic links in ``.mim`` are text files where Git creates no links."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        mim_directory = Path(self.build_lib, 'cornernet_mmdet', '.mim')
        for name in ('configs', 'tools'):
            shutil.copytree(
                name, mim_directory / name, ignore=shutil.ignore_patterns('__pycache__'), dirs_exist_ok=True
            )
        shutil.copy('model-index.yml', mim_directory)


class EggInfoForMim(egg_info):
    """Lets mim find an editable install, by joining site-packages with the first line of ``top_level.txt``."""

    def run(self) -> None:
        super().run()
        if 'editable_wheel' in self.distribution.commands:
            lines = [Path('cornernet_mmdet').absolute(), 'cornernet_mmdet']
            Path(self.egg_info, 'top_level.txt').write_text(''.join(f'{line}\n' for line in lines), 'utf-8')


setup(
    packages=find_packages(include=['cornernet_mmdet*']),
    package_data={'cornernet_mmdet.evaluation.report': ['templates/*']},
    include_package_data=False,
    cmdclass=dict(build_py=BuildWithMimFiles, egg_info=EggInfoForMim),
)
