"""Choose a run's training loop, its length, and its validation, checkpoint and logging intervals."""

import math
from typing import Any

from mmengine.config import Config

from ..annotations.annotation_table import AnnotationTable
from ..annotations.dataset_reader import DatasetReader
from ..data.dataset import count_tiled_samples
from ..data.size_config import get_crop_size, get_test_size, get_tiling
from ..engine.loops.timed_loop import MAX_FROZEN_FRACTION
from ..utils.config_search import get_type_name
from ..utils.errors import InputError
from .auto_size import count_covering_crops
from .options import TrainOptions
from .provenance import fill_defaults, get_user_value, is_user_set
from .teacher_config import count_epoch_images

_MIN_EPOCHS = 12
# On a GPU, the step count that results from ``preset.fit`` is multiplied by this.
_GPU_STEP_FACTOR = 4
# The default number of validations, and of checkpoints, in a run.
_INTERVAL_COUNT = 5
# On a CPU, all validations together may cost max(_VALIDATION_BUDGET_RATIO * steps, _MIN_VALIDATION_BUDGET) steps.
_VALIDATION_BUDGET_RATIO = 0.05
_MIN_VALIDATION_BUDGET = 50
# With --early-stop N, a run has at least this many times N validations.
_VALIDATIONS_PER_EARLY_STOP = 4
# Limits the number of steps that are lost if the process is killed.
_MAX_CHECKPOINT_INTERVAL = 2000
# The nominal max_iters of a timed run, over which its schedulers are defined, unless the user's schedulers set one.
_TIMED_SCHEDULE_STEPS = 1000
_TIMED_LOG_INTERVAL = 20
_MAX_LOG_INTERVAL = 50
_EPOCH_LOOP = 'EpochBasedTrainLoop'
_STEP_LOOP = 'cornernet_mmdet.StepLoop'
_TIMED_LOOP = 'cornernet_mmdet.TimedLoop'


def _is_epoch_based(train_cfg: dict[str, Any]) -> bool:
    return str(train_cfg.get('type')).endswith(_EPOCH_LOOP) or bool(train_cfg.get('by_epoch'))


def _find_epoch_intervals(cfg: Config) -> list[str]:
    """Return the dotted keys of the intervals that the user's config sets in epochs."""
    dotted_keys = []
    if _is_epoch_based(cfg.train_cfg) or is_user_set(cfg.train_cfg, 'max_epochs'):
        keys = ('val_interval', 'val_begin', 'dynamic_intervals')
        dotted_keys += [f'train_cfg.{key}' for key in keys if is_user_set(cfg.train_cfg, key)]
    hook_cfg = cfg.default_hooks.get('checkpoint') or {}
    if hook_cfg.get('by_epoch', True) and (is_user_set(hook_cfg, 'interval') or is_user_set(hook_cfg, 'by_epoch')):
        dotted_keys.append('default_hooks.checkpoint.interval')
    return dotted_keys


def _should_count_epochs(cfg: Config, options: TrainOptions) -> bool:
    """Return whether the user's config counts in epochs, and no length in steps or minutes overrides that."""
    train_cfg = cfg.train_cfg
    epoch_intervals = _find_epoch_intervals(cfg)
    has_user_loop = is_user_set(train_cfg, 'type') or is_user_set(train_cfg, 'by_epoch')
    has_user_epoch_loop = has_user_loop and _is_epoch_based(train_cfg)
    has_user_max_iters = is_user_set(train_cfg, 'max_iters') and not has_user_epoch_loop
    if options.minutes or 'train_cfg.max_iters' in options.overrides or has_user_max_iters:
        if epoch_intervals:
            raise InputError(
                f'{options.model} sets {" and ".join(epoch_intervals)} in epochs, but --minutes and '
                'train_cfg.max_iters count steps. Set the length with --epochs or train_cfg.max_epochs instead.'
            )
        return False
    return has_user_epoch_loop or bool(epoch_intervals) or is_user_set(train_cfg, 'max_epochs')


def choose_loop(cfg: Config, options: TrainOptions) -> None:
    """Set ``train_cfg.type``, and remove the keys that do not apply to it.

    The loop counts steps, unless the user's config counts epochs or ``options.minutes`` sets a time limit.
    """
    train_cfg = cfg.train_cfg
    overrides_max_iters = 'train_cfg.max_iters' in options.overrides
    if options.minutes and overrides_max_iters:
        raise InputError('--minutes and train_cfg.max_iters both set the length of the run. Use only one of them.')
    by_epoch = _should_count_epochs(cfg, options)

    if 'by_epoch' in train_cfg or _is_epoch_based(train_cfg) != by_epoch:
        train_cfg.pop('by_epoch', None)
        train_cfg.pop('type', None)
    if by_epoch:
        for key in ('max_iters', 'replay'):
            if not is_user_set(train_cfg, key):
                train_cfg.pop(key, None)
        fill_defaults(train_cfg, type=_EPOCH_LOOP)
    else:
        train_cfg.pop('max_epochs', None)
        fill_defaults(train_cfg, type=_STEP_LOOP if train_cfg.get('replay') else 'IterBasedTrainLoop')
    if options.minutes:
        train_cfg.update(type=_TIMED_LOOP, minutes=options.minutes)
    elif options.epochs:
        train_cfg.pop('max_epochs' if by_epoch else 'max_iters', None)
    if options.epochs or overrides_max_iters:  # these replace the time limit of a config that has one
        config_minutes = train_cfg.pop('minutes', None)
        if config_minutes:
            train_cfg.type = _STEP_LOOP


def _list_schedulers(cfg: Config) -> list[dict[str, Any]]:
    schedulers = cfg.get('param_scheduler') or []
    return [schedulers] if isinstance(schedulers, dict) else list(schedulers)


def _is_warmup(scheduler: dict[str, Any]) -> bool:
    type_name = get_type_name(scheduler)
    if type_name == 'LinearLR':
        return scheduler.get('start_factor', 1 / 3) < scheduler.get('end_factor', 1)
    return type_name in ('ConstantLR', 'QuadraticWarmupLR')


def _get_scheduler_end(scheduler: dict[str, Any]) -> float | None:
    """Return the step or, with ``by_epoch``, the epoch at which a scheduler ends; ``None`` if it ends with the run."""
    duration = scheduler.get('T_max') or scheduler.get('total_steps')
    if 'end' not in scheduler and duration:
        return scheduler.get('begin', 0) + duration
    return scheduler.get('end')


def _fit_steps_to_schedulers(cfg: Config, default_steps: int, steps_per_epoch: int) -> int:
    """Return the step count that the user's ``param_scheduler`` implies.

    That is the end of the schedule if it has one. Otherwise it is ``default_steps``, raised if necessary so that the
    run reaches every scheduler and milestone.
    """
    if not is_user_set(cfg, 'param_scheduler'):
        return default_steps
    schedulers = _list_schedulers(cfg)
    last_step = 0.0
    for scheduler in schedulers:
        min_length = max([scheduler.get('begin', 0), *scheduler.get('milestones', ())]) + 1
        steps_per_unit = steps_per_epoch if scheduler.get('by_epoch', True) else 1
        last_step = max(last_step, steps_per_unit * (_get_scheduler_end(scheduler) or min_length))
    has_end = all(map(_get_scheduler_end, schedulers)) and not all(map(_is_warmup, schedulers))
    return math.ceil(last_step if has_end else max(last_step, default_steps))


def _fill_schedulers(cfg: Config, step_count: int, steps_per_epoch: int) -> None:
    """Limit the preset's warmup to a tenth of the run, and convert schedulers in epochs for a loop in steps."""
    for scheduler in _list_schedulers(cfg):
        if _is_warmup(scheduler) and 'end' in scheduler:
            fill_defaults(scheduler, end=min(scheduler['end'], max(step_count // 10, 2)))
        if scheduler.get('by_epoch', True) and not _is_epoch_based(cfg.train_cfg):
            # A loop that counts steps has a single epoch, so mmengine would never advance this scheduler.
            fill_defaults(scheduler, convert_to_iter_based=True, epoch_length=steps_per_epoch)
            scheduler.setdefault('end', math.ceil(step_count / steps_per_epoch))


def count_samples(cfg: Config, table: AnnotationTable) -> int:
    """Return the number of samples that ``table`` adds to an epoch. A tiled model takes several from a large image."""
    tiling = get_tiling(cfg)
    return int(count_tiled_samples(table.sizes, tiling).sum()) if tiling else len(table.paths)


def _count_covering_steps(cfg: Config, table: AnnotationTable, global_batch_size: int) -> float:
    """Return the number of training steps whose crops have the same total area as the resized images of ``table``."""
    image_size = get_test_size(cfg)
    crop_size = get_crop_size(cfg)
    if crop_size and (tiling := get_tiling(cfg)):
        return float(table.sizes.prod(1).sum()) * (tiling.magnification / crop_size) ** 2 / global_batch_size
    if image_size and crop_size:
        return count_covering_crops(table, image_size, crop_size) / global_batch_size
    return len(table.paths) / global_batch_size


def _count_default_steps(
    cfg: Config, train_table: AnnotationTable, global_batch_size: int, epoch_image_count: int
) -> int:
    """Return the number of steps in which the preset converges on a CPU, for epochs of ``epoch_image_count``."""
    step_count = cfg.preset.min_steps
    if fit_cfg := cfg.preset.get('fit'):
        steps_per_pass = _count_covering_steps(cfg, train_table, global_batch_size)
        steps_per_pass *= epoch_image_count / len(train_table.paths)
        step_count = max(step_count, min(round(fit_cfg.passes * steps_per_pass), fit_cfg.max_steps))
    return step_count


def _choose_step_count(
    cfg: Config, default_steps: int, min_steps: int, steps_per_epoch: int, options: TrainOptions
) -> int:
    """Return the length of the run in steps. For a timed run, this is the nominal length of its schedule."""
    train_cfg = cfg.train_cfg
    if max_iters := get_user_value(train_cfg, 'max_iters'):
        return max_iters
    if epoch_count := get_user_value(train_cfg, 'max_epochs') or options.epochs:
        return epoch_count * steps_per_epoch
    if 'minutes' in train_cfg:
        return _fit_steps_to_schedulers(cfg, _TIMED_SCHEDULE_STEPS, steps_per_epoch)
    if options.gpus and cfg.preset.get('fit'):
        default_steps *= _GPU_STEP_FACTOR
    return _fit_steps_to_schedulers(cfg, max(default_steps, min_steps), steps_per_epoch)


def _fill_unfreezing(cfg: Config, default_steps: int, step_count: int) -> None:
    """Let a ``DinoV2`` train after ``default_steps``, if most of the run remains. A timed loop decides that itself."""
    backbone_cfg = cfg.model.backbone
    train_cfg = cfg.train_cfg
    if get_type_name(backbone_cfg) != 'DinoV2' or is_user_set(backbone_cfg, 'frozen'):
        return
    is_long_run = 'minutes' in train_cfg or default_steps <= MAX_FROZEN_FRACTION * step_count
    has_step_loop = train_cfg.type in (_STEP_LOOP, _TIMED_LOOP)
    has_layer_decay = cfg.optim_wrapper.get('constructor') == 'cornernet_mmdet.FastOptimWrapperConstructor'
    unfreezes = has_step_loop and has_layer_decay and (is_long_run or is_user_set(train_cfg, 'frozen_steps'))
    fill_defaults(backbone_cfg, frozen=not unfreezes)
    if unfreezes:
        fill_defaults(train_cfg, frozen_steps=default_steps)


def _check_user_length(train_cfg: dict[str, Any]) -> None:
    for key in ('max_iters', 'max_epochs'):
        if is_user_set(train_cfg, key) and not (isinstance(train_cfg[key], int | float) and train_cfg[key] >= 1):
            raise InputError(f'train_cfg.{key} must be a positive integer, got {train_cfg[key]!r}.')


def _fill_hook_intervals(cfg: Config, checkpoint_steps: int, log_steps: int, steps_per_epoch: int) -> None:
    by_epoch = _is_epoch_based(cfg.train_cfg)
    if hook_cfg := cfg.default_hooks.get('checkpoint'):
        # An interval from the user's config keeps that config's unit. An interval from --set has the loop's unit.
        if not (by_epoch and is_user_set(hook_cfg, 'interval')):
            fill_defaults(hook_cfg, by_epoch=by_epoch)
        steps_per_unit = steps_per_epoch if hook_cfg.get('by_epoch', True) else 1
        fill_defaults(hook_cfg, interval=math.ceil(checkpoint_steps / steps_per_unit), max_keep_ckpts=2)
    if hook_cfg := cfg.default_hooks.get('logger'):
        fill_defaults(hook_cfg, interval=log_steps, log_metric_by_epoch=False)
    fill_defaults(cfg.log_processor, by_epoch=by_epoch)


def fill_schedule(cfg: Config, reader: DatasetReader, global_batch_size: int, options: TrainOptions) -> None:
    """Fill in the loop's length, the schedulers, the sampler and the hooks' intervals, after :func:`choose_loop`.

    Args:
        cfg: A config with marked defaults, which is modified in place.
        reader: The dataset.
        global_batch_size: The number of images in a step, over all ranks.
        options: The options of the run, with ``gpus`` resolved.
    """
    train_cfg = cfg.train_cfg
    _check_user_length(train_cfg)
    train_table = reader.read_split('train')
    epoch_image_count = count_epoch_images(reader, options)
    samples_per_image = count_samples(cfg, train_table) / len(train_table.paths)
    steps_per_epoch = math.ceil(round(epoch_image_count * samples_per_image) / global_batch_size)
    min_steps = _MIN_EPOCHS * math.ceil(epoch_image_count / global_batch_size)
    default_steps = _count_default_steps(cfg, train_table, global_batch_size, epoch_image_count)
    step_count = _choose_step_count(cfg, default_steps, min_steps, steps_per_epoch, options)
    _fill_unfreezing(cfg, default_steps, step_count)
    _fill_schedulers(cfg, step_count, steps_per_epoch)
    if _is_epoch_based(train_cfg):
        loop_length = math.ceil(step_count / steps_per_epoch)
        fill_defaults(train_cfg, max_epochs=loop_length)
        fill_defaults(cfg.train_dataloader.sampler, type='DefaultSampler')
    else:
        loop_length = math.ceil(step_count)
        fill_defaults(train_cfg, max_iters=loop_length)
        fill_defaults(cfg.train_dataloader.sampler, type='InfiniteSampler')

    if 'minutes' in train_cfg:
        if options.early_stop:
            fill_defaults(train_cfg, val_interval=max(default_steps // _INTERVAL_COUNT, steps_per_epoch))
        elif not is_user_set(train_cfg, 'val_interval'):
            train_cfg.pop('val_interval', None)  # TimedLoop then validates as often as its time budget allows
        checkpoint_steps = _MAX_CHECKPOINT_INTERVAL
        log_steps = _TIMED_LOG_INTERVAL
    else:
        interval_count = min(_INTERVAL_COUNT, options.epochs or _INTERVAL_COUNT)
        validation_count: float = interval_count
        if not options.gpus:
            validation_cost = _count_covering_steps(cfg, reader.read_split('val'), global_batch_size)
            validation_budget = max(_VALIDATION_BUDGET_RATIO * step_count, _MIN_VALIDATION_BUDGET)
            validation_count = min(interval_count, validation_budget // validation_cost)
        if options.early_stop:
            validation_count = max(validation_count, _VALIDATIONS_PER_EARLY_STOP * options.early_stop)
        fill_defaults(train_cfg, val_interval=math.ceil(loop_length / max(validation_count, 1)))
        checkpoint_steps = min(math.ceil(step_count / interval_count), _MAX_CHECKPOINT_INTERVAL)
        log_steps = min(_MAX_LOG_INTERVAL, max(step_count // 20, 1))
    _fill_hook_intervals(cfg, checkpoint_steps, log_steps, steps_per_epoch)
