"""Drawing the test images of every rank."""

from typing import Any

from mmdet.engine.hooks import DetVisualizationHook
from mmengine.dist import utils as dist_utils
from mmengine.runner import Runner

from ... import compat


class AllRanksVisualizationHook(DetVisualizationHook):
    """Lets every rank write to ``test_out_dir``. mmengine's visualizer does nothing except on the main rank."""

    def after_test_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if not self.draw or self.test_out_dir is None or self.show:
            return super().after_test_iter(runner, *args, **kwargs)
        with compat.patch_attribute(dist_utils, 'is_main_process', lambda group=None: True):
            self._visualizer.dataset_meta = runner.test_evaluator.dataset_meta
            return super().after_test_iter(runner, *args, **kwargs)
