"""Writing the model spec into checkpoints, and applying it in validation and testing."""

from dataclasses import replace
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...checkpoints import checkpoint_io
from ...checkpoints.spec_builder import build_spec_from_config
from ...data.dataset import find_labelled_datasets
from ...models import CornerHead
from ...spec import DEFAULT_MAX_BOXES, MALFORMED_DATA_ERRORS, SPEC_KEY, DataProfile, ModelSpec, raise_box_limit
from ...utils.errors import InputError

#: The key in a best checkpoint's ``meta`` for its validation metrics.
VALIDATION_KEY = 'validation'
# Maps each key under VALIDATION_KEY to the name of its metric.
_METRIC_NAMES = dict(AP='coco/bbox_mAP', AP50='coco/bbox_mAP_50', images='coco/images', best_score_thr='coco/score_thr')


def _find_corner_heads(runner: Runner) -> list[CornerHead]:
    return [module for module in runner.model.modules() if isinstance(module, CornerHead)]


class SpecHook(Hook):
    """Stores the model spec in each checkpoint, and the validation metrics in the best one.

    Before validation and testing, it applies the pixel range of the training set, and raises ``max_per_img`` for
    datasets with crowded images.
    """

    def __init__(self) -> None:
        self.profile: DataProfile | None = None
        self.val_metrics: dict[str, float] = {}

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if profile := (checkpoint['meta'].get(SPEC_KEY) or {}).get('profile'):
            # Only the profile is validated. The Runner's config defines the model, and may exceed a spec's limits.
            self.profile = DataProfile.from_dict(profile)

    def before_train(self, runner: Runner) -> None:
        datasets = [dataset for dataset in find_labelled_datasets(runner.train_dataloader.dataset) if dataset.profile]
        self.profile = max(datasets, key=len).profile if datasets else None
        if not _find_corner_heads(runner):
            return
        try:
            ModelSpec.from_dict(build_spec_from_config(runner.cfg.to_dict(), ('',), {}).to_dict())
        except (InputError, *MALFORMED_DATA_ERRORS) as error:  # such a model still works with its config
            runner.logger.warning(f"Only tools/test.py will be able to use this run's checkpoints: {error}")

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if metrics and all(name in metrics for name in _METRIC_NAMES.values()):
            self.val_metrics = {key: metrics[name] for key, name in _METRIC_NAMES.items()}

    def after_val(self, runner: Runner) -> None:
        self.val_metrics = {}  # the best checkpoint is saved by now, and later checkpoints have different weights

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self.val_metrics:
            checkpoint['meta'][VALIDATION_KEY] = self.val_metrics
        if not _find_corner_heads(runner):
            return
        try:
            class_names = checkpoint_io.get_class_names(checkpoint) or ()
            spec = build_spec_from_config(runner.cfg.to_dict(), class_names, checkpoint['state_dict'])
            checkpoint['meta'][SPEC_KEY] = replace(spec, profile=self.profile).to_dict()
        except (InputError, *MALFORMED_DATA_ERRORS) as error:  # the weights must be saved regardless
            runner.logger.warning(f'The checkpoint has no spec, so only tools/test.py can use it: {error}')

    def before_val(self, runner: Runner) -> None:
        self._prepare_evaluation(runner, runner.val_dataloader)

    def before_test(self, runner: Runner) -> None:
        self._prepare_evaluation(runner, runner.test_dataloader)

    def _prepare_evaluation(self, runner: Runner, loader: Any) -> None:
        test_cfgs = [head.test_cfg for head in _find_corner_heads(runner) if head.test_cfg is not None]
        tiling = getattr(getattr(runner.model, 'module', runner.model), 'tiling', None)
        for dataset in find_labelled_datasets(loader.dataset):
            dataset.pixel_range = self.profile.pixel_range if self.profile else None
            box_limit = dataset.table.get_box_limit(tiling) if dataset.table else 0
            for test_cfg in test_cfgs:
                max_boxes = test_cfg.get('max_per_img', DEFAULT_MAX_BOXES)
                test_cfg['max_per_img'] = raise_box_limit(max_boxes, box_limit)
