"""The Runner that the shipped configs name, and that the tools use for a config that names none."""

import functools
from pathlib import Path
from typing import Any, Literal, Self

import torch
from mmdet.engine.hooks import DetVisualizationHook
from mmengine import runner as mmengine_runner
from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook, Hook, LoggerHook, ParamSchedulerHook
from mmengine.model import is_model_wrapper
from torch import nn

from .. import compat
from ..checkpoints import checkpoint_io
from ..checkpoints.migrations import SPLIT_VERSION_KEY, migrate_config
from ..data import collate
from ..data.block_cache import BLOCK_DIRECTORY
from ..data.config_overrides import apply_dataset_overrides, set_split_version
from ..data.size_config import apply_size
from ..models import CornerNet
from ..models.backbones.pretrained import find_pretrained_modules, verify_pretrained_weights
from ..utils.config_search import find_configs
from ..utils.errors import InputError
from ..utils.fileio import atomic_write
from ..utils.out_of_memory import explain_out_of_memory
from .checkpoint_loader import LoadPurpose, load_into_runner
from .hooks.block_cache_hook import BlockCacheHook
from .hooks.checkpoint_hook import SafeCheckpointHook, find_latest_checkpoint
from .hooks.data_digest_hook import DATA_DIGESTS_KEY, DataDigestHook, read_split_version
from .hooks.logger_hook import MainRankLoggerHook
from .hooks.runtime_info_hook import BatchedInfoHook
from .hooks.save_config_hook import SaveConfigHook
from .hooks.spec_hook import SpecHook
from .hooks.stop_hook import StopHook, init_worker
from .hooks.sync_buffers_hook import SyncBuffersHook
from .hooks.visualization_hook import AllRanksVisualizationHook
from .host_config import complete_head_config
from .loops.timed_loop import TimedSchedulerHook
from .loops.train_loops import EpochLoop, StepLoop
from .work_dir import WorkDir, get_default_work_dir

# The Runner builds the subclass wherever a config names mmengine's class, so that MMDetection's configs work unchanged.
_SUBCLASSES = {
    CheckpointHook: SafeCheckpointHook,
    DetVisualizationHook: AllRanksVisualizationHook,
    LoggerHook: MainRankLoggerHook,
    ParamSchedulerHook: TimedSchedulerHook,
    mmengine_runner.EpochBasedTrainLoop: EpochLoop,
    mmengine_runner.IterBasedTrainLoop: StepLoop,
}


def _substitute_subclass(component: Any) -> Any:
    """Return the config of a hook or loop with its type replaced as in ``_SUBCLASSES``. A built one is unchanged."""
    if isinstance(component, dict):
        for base_class, subclass in _SUBCLASSES.items():
            if component.get('type') in (base_class, base_class.__name__, f'mmengine.{base_class.__name__}'):
                return {**component, 'type': subclass}
    return component


class Runner(mmengine_runner.Runner):
    """mmengine's Runner, extended for long runs of any model.

    It locks the work directory, writes checkpoints atomically, loads them without executing code, resumes exactly,
    saves on a signal, and runs distributed jobs without GPUs too. With ``resume='auto'`` it resumes from the latest
    checkpoint, or starts from ``load_from`` if there is none yet.
    """

    _resume: bool | str
    _load_from: str | None
    _has_loaded: bool
    _stage: Literal['train', 'test'] | None = None
    # The content of ``load_from``, from the time that val() or test() reads it until it is loaded into the model.
    _prefetched_checkpoint: checkpoint_io.CheckpointDict | None = None

    @classmethod
    def from_cfg(cls, cfg: Config) -> Self:
        """Build a Runner, after applying the config's ``data_root``, ``class_names``, ``unlabelled`` and ``size``."""
        cfg = compat.copy_as_literal_config(cfg)
        migrate_config(cfg)
        cfg.setdefault('work_dir', str(get_default_work_dir(cfg)))
        apply_dataset_overrides(cfg)
        apply_size(cfg)
        complete_head_config(cfg)
        return super().from_cfg(cfg)

    @classmethod
    def from_plain_cfg(cls, cfg: Config) -> Self:
        """Build a Runner for a config that was written for mmengine's.

        In such a config, ``data_root`` and ``size`` are ordinary variables, and the model expects mmengine's collation.
        """
        complete_head_config(cfg)
        runner = super().from_cfg(cfg)
        for loader_cfg in runner._get_loader_configs().values():
            loader_cfg.setdefault('collate_fn', dict(type='pseudo_collate'))
        return runner

    def _get_loader_configs(self) -> dict[str, Any]:
        """Return the configs from which the loaders are built. Those in ``self.cfg`` are only copies of them."""
        loaders = dict(
            train_dataloader=self._train_dataloader,
            val_dataloader=self._val_dataloader,
            test_dataloader=self._test_dataloader,
        )
        return {name: loader for name, loader in loaders.items() if isinstance(loader, dict)}

    # Building

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        with compat.allow_cpu_ranks(env_cfg.setdefault('dist_cfg', {})):
            super().setup_env(env_cfg)
        if self.distributed:
            compat.wait_for_gloo_at_exit()

    def _log_env(self, env_cfg: dict[str, Any]) -> None:
        with compat.hide_unused_packages(['torchvision']):  # mmengine would import it, only to log its version
            super()._log_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if self.distributed:
            self._prepare_model(model)  # before DDP records the memory format of the weights
            if model_wrapper_cfg is None:
                model_wrapper_cfg = self._make_ddp_config()
        return super().wrap_model(model_wrapper_cfg, model)

    def _make_ddp_config(self) -> dict[str, Any]:
        sync_buffers_argument = 'forward_sync_buffers' if torch.__version__ >= '2.13' else 'broadcast_buffers'
        has_frozen_stage = bool((self.cfg.get('train_cfg') or {}).get('frozen_steps'))
        return {
            'device_ids': None,  # the data preprocessor moves the batch, and a CPU rank has no device id
            'gradient_as_bucket_view': True,
            'find_unused_parameters': self.cfg.get('find_unused_parameters', False) or has_frozen_stage,
            sync_buffers_argument: False,
        }

    def _prepare_model(self, model: nn.Module) -> None:
        if isinstance(model, CornerNet) and model.fast:
            self.logger.info('model.fast is on: the weights become channels-last, with faster convolutions on a CPU.')
            model.prepare_for_training()

    def register_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().register_hooks(*args, **kwargs)
        self._stop_hook = StopHook()
        self._data_digest_hook = DataDigestHook()
        self.register_custom_hooks([self._data_digest_hook, SpecHook(), SyncBuffersHook(), self._stop_hook])

    def register_hook(self, hook: Hook | dict[str, Any], priority: Any = None) -> None:
        super().register_hook(_substitute_subclass(hook), priority)

    def build_train_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict) and 'by_epoch' in loop and 'type' not in loop:
            loop = dict(loop, type=EpochLoop if loop['by_epoch'] else StepLoop)
            del loop['by_epoch']
        return super().build_train_loop(_substitute_subclass(loop))

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, dict):
            return dataloader
        # The configs do not set collate_fn, because DetInferencer and Runner accept different forms of it.
        pin_memory = dataloader.get('pin_memory', False) and torch.cuda.is_available()
        loader_cfg = {'collate_fn': collate, **dataloader, 'pin_memory': pin_memory}
        loader = mmengine_runner.Runner.build_dataloader(loader_cfg, *args, **kwargs)
        loader.worker_init_fn = functools.partial(init_worker, loader.worker_init_fn)
        return loader

    def dump_config(self) -> None:
        """Do nothing. :meth:`train` saves the config once it has locked the work directory."""

    # Running

    def train(self) -> nn.Module:
        """Lock the work directory, save the config in it, and train."""
        if not is_main_process():
            return self.run_training()
        work_dir = WorkDir(self.work_dir)
        with work_dir.lock():
            if not self._resume and work_dir.has_command_run():
                raise InputError(
                    f'{self.work_dir} holds a run of `cornernet train`. Add --resume, or choose another --work-dir.'
                )
            self.register_hook(SaveConfigHook(work_dir, self.cfg))
            return self.run_training()

    def run_training(self) -> nn.Module:
        """Train without locking the work directory or saving the config, for a caller that has done both."""
        if self._resume == 'auto' or (self._resume and self._load_from is None):
            latest_checkpoint = find_latest_checkpoint(self.work_dir, self.logger.error)
            self._resume = latest_checkpoint is not None
            self._load_from = latest_checkpoint or self._load_from
        if self._resume and self._load_from and not self._has_loaded:
            # The content is not cached here, because the loader workers would inherit it and retain its memory.
            self._set_split_version(read_split_version(self._load_from))
        self._stage = 'train'
        if self.cfg.get('model', {}).get('tiling'):
            for dataset_cfg in find_configs(self._get_loader_configs().get('train_dataloader'), 'LabelledImages'):
                dataset_cfg['block_directory'] = str(Path(self.work_dir, BLOCK_DIRECTORY))
            self.register_hook(BlockCacheHook())
        self._prepare_model(self.model)
        try:
            with explain_out_of_memory(lambda: self.message_hub.get_info('loop_stage') or 'train'):
                return super().train()
        finally:
            self._stop_hook.restore_signal_handlers()

    def val(self) -> dict[str, float]:
        self._prepare_evaluation()
        return super().val()

    def test(self) -> dict[str, float]:
        self._stage = 'test'
        self._prepare_evaluation()
        with explain_out_of_memory(lambda: 'test'):
            return super().test()

    def _prepare_evaluation(self) -> None:
        if self._load_from is None:
            return
        self._resume = False  # only the weights are needed
        if not self._has_loaded:
            self._prefetched_checkpoint = checkpoint_io.read_checkpoint(self._load_from)
            self._set_split_version(self._prefetched_checkpoint['meta'][SPLIT_VERSION_KEY])

    def _set_split_version(self, split_version: int) -> None:
        """Make the loaders that are not built yet select the holdout on which the checkpoint was validated."""
        set_split_version(self.cfg, split_version)
        set_split_version(self._get_loader_configs(), split_version)

    # Checkpoints

    def _init_model_weights(self) -> None:
        model = self.model.module if is_model_wrapper(self.model) else self.model
        pretrained_modules = find_pretrained_modules(model)
        if self._load_from and pretrained_modules:
            # Skip the download of pretrained weights that the checkpoint would overwrite.
            shapes = {
                key: value.shape for key, value in checkpoint_io.read_checkpoint(self._load_from)['state_dict'].items()
            }
            for name, (module, _) in pretrained_modules.items():
                if all(shapes.get(key) == param.shape for key, param in module.named_parameters(name)):
                    module.init_cfg = None
        with compat.force_weights_only(), verify_pretrained_weights(model):
            super()._init_model_weights()

    def load_checkpoint(self, filename: str, map_location: Any = 'cpu', **options: Any) -> dict[str, Any]:
        checkpoint = self._prefetched_checkpoint
        self._prefetched_checkpoint = None
        if checkpoint is None or filename != self._load_from:
            checkpoint = checkpoint_io.read_checkpoint(filename, map_location)
        purpose: LoadPurpose | None = 'resume' if self._stage == 'train' and self._resume else self._stage
        load_into_runner(self, checkpoint, filename, purpose, **options)
        if purpose == 'resume':
            self._data_digest_hook.expected_digests = checkpoint['meta'].get(DATA_DIGESTS_KEY, {})
        self._has_loaded = True
        return checkpoint

    def save_checkpoint(
        self, out_dir: str, filename: str, *args: Any, meta: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        for hook in self.hooks:
            if isinstance(hook, BatchedInfoHook):
                hook.flush(self)
        if not is_main_process():
            return
        for name, param in self.model.named_parameters():
            if not torch.isfinite(param).all():
                raise FloatingPointError(f'{filename} is not written, because the parameter {name} is not finite.')
        kwargs['meta'] = (meta or {}) | checkpoint_io.get_version_meta()
        if '://' in str(out_dir):  # writes to an object store are already atomic
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        with atomic_write(Path(out_dir, filename)) as temporary_path:
            super().save_checkpoint(str(temporary_path.parent), temporary_path.name, *args, **kwargs)
