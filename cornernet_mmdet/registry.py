"""Child registries of MMDetection's. A config names our types ``cornernet_mmdet.<Name>``; a bare name is mmdet's."""

from mmengine.registry import Registry

from . import compat

compat.require_mmdet()

from mmdet import registry as mmdet_registry  # noqa: E402


def _create_child_registry(parent: Registry, package: str) -> Registry:
    return Registry(parent.name, parent=parent, scope='cornernet_mmdet', locations=[f'cornernet_mmdet.{package}'])


MODELS = _create_child_registry(mmdet_registry.MODELS, 'models')
TASK_UTILS = _create_child_registry(mmdet_registry.TASK_UTILS, 'models')
DATASETS = _create_child_registry(mmdet_registry.DATASETS, 'data')
METRICS = _create_child_registry(mmdet_registry.METRICS, 'evaluation.coco_metric')
TRANSFORMS = _create_child_registry(mmdet_registry.TRANSFORMS, 'data')
HOOKS = _create_child_registry(mmdet_registry.HOOKS, 'engine')
OPTIMIZERS = _create_child_registry(mmdet_registry.OPTIMIZERS, 'engine')
LOOPS = _create_child_registry(mmdet_registry.LOOPS, 'engine')
DATA_SAMPLERS = _create_child_registry(mmdet_registry.DATA_SAMPLERS, 'data')
OPTIM_WRAPPERS = _create_child_registry(mmdet_registry.OPTIM_WRAPPERS, 'engine')
OPTIM_WRAPPER_CONSTRUCTORS = _create_child_registry(mmdet_registry.OPTIM_WRAPPER_CONSTRUCTORS, 'engine')
