"""Saving a Runner's config in its work directory."""

import copy

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..work_dir import WorkDir


class SaveConfigHook(Hook):
    """Saves the config when training starts. A failed attempt to resume thus leaves the run's config unchanged."""

    priority = 'VERY_HIGH'  # after DataDigestHook has checked the data

    def __init__(self, work_dir: WorkDir, cfg: Config) -> None:
        self.work_dir = work_dir
        self.cfg = copy.deepcopy(cfg)

    def before_train(self, runner: Runner) -> None:
        self.work_dir.save_runner_config(self.cfg, default_name=f'{runner.timestamp}.py')
