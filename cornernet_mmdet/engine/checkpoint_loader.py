"""Load a checkpoint into a Runner's model, to fine-tune, resume or test."""

from typing import Any, Literal

from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import Runner
from torch import nn

from .. import compat
from ..checkpoints.checkpoint_io import CheckpointDict, get_class_names
from ..checkpoints.external import parse_external_checkpoint
from ..checkpoints.finetune import transfer_weights
from ..models import CornerHead
from ..utils.errors import InputError, format_items

LoadPurpose = Literal['train', 'resume', 'test']


def load_into_runner(
    runner: Runner, checkpoint: CheckpointDict, source: str, purpose: LoadPurpose | None, **options: Any
) -> None:
    """Load ``checkpoint`` into the Runner's model. For a model with a CornerHead, first adapt or check its weights.

    Args:
        runner: The Runner whose model and hooks receive the checkpoint.
        checkpoint: The result of ``read_checkpoint``. Its ``state_dict`` may be replaced.
        source: The checkpoint's path or URL, for messages.
        purpose: ``'train'`` loads the layers that fit the model. ``'resume'`` and ``'test'`` require the same model
            and classes. ``None`` does neither.
        options: The remaining arguments of mmengine's ``Runner.load_checkpoint``.
    """
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    detector = model.module if isinstance(model, BaseTTAModel) else model
    if isinstance(getattr(detector, 'bbox_head', None), CornerHead):
        if external_checkpoint := parse_external_checkpoint(checkpoint):
            if purpose == 'resume':  # its optimizer state lists the parameters in a different order
                raise InputError(
                    f'{source} is from another CornerNet implementation and cannot be resumed. '
                    'To start from it, use load_from without resume.'
                )
            checkpoint['state_dict'] = external_checkpoint.weights
        if purpose == 'train':
            _adapt_for_fine_tuning(runner, checkpoint, source, detector)
        elif purpose == 'resume':
            _check_same_model(checkpoint, source, detector, _get_dataset_classes(runner.train_dataloader))
            _check_training_state(checkpoint, source)
        elif purpose == 'test':
            _check_same_model(checkpoint, source, detector, _get_dataset_classes(runner.test_dataloader))
    runner.call_hook('after_load_checkpoint', checkpoint=checkpoint)
    compat.load_into_model(model, checkpoint, **options)
    runner.logger.info(f'Loaded {source}')


def _get_dataset_classes(loader: Any) -> list[str]:
    return list(getattr(loader.dataset, 'metainfo', {}).get('classes') or ())


def _adapt_for_fine_tuning(runner: Runner, checkpoint: CheckpointDict, source: str, detector: nn.Module) -> None:
    classes = _get_dataset_classes(runner.train_dataloader)
    transfer = transfer_weights(detector, checkpoint['state_dict'], get_class_names(checkpoint), classes)
    if not transfer.copied:
        raise InputError(f'Nothing in {source} fits the model: {format_items(list(checkpoint["state_dict"]))}.')
    checkpoint['state_dict'] = transfer.weights
    report_lines = transfer.format_report()
    runner.message_hub.update_info('fine_tuning', report_lines, resumed=False)
    for line in report_lines:
        runner.logger.info(line)


def _check_same_model(checkpoint: CheckpointDict, source: str, detector: nn.Module, classes: list[str]) -> None:
    checkpoint_classes = get_class_names(checkpoint)
    if checkpoint_classes and classes and checkpoint_classes != classes:
        raise InputError(
            f'{source} was trained on the classes {checkpoint_classes}, but the dataset has {classes}. '
            'Set data_root and class_names as in training, or use the config in its work directory.'
        )
    transfer = transfer_weights(detector, checkpoint['state_dict'], None, classes)
    if set(transfer.new) - {'distillation'}:  # best.pth omits that module, which only training uses
        raise InputError(
            f'{source} does not match the model of the config: it lacks {format_items(transfer.new)}. '
            'Use the config in its work directory, or open it with cornernet_mmdet.Detector.'
        )
    if transfer.reset:
        raise InputError(f'{source} was trained on another number of classes than the {len(classes)} of the dataset.')


def _check_training_state(checkpoint: CheckpointDict, source: str) -> None:
    if 'message_hub' not in checkpoint or not {'epoch', 'iter'} <= checkpoint['meta'].keys():
        raise InputError(f'{source} holds weights only. To start from them, use load_from without resume.')
