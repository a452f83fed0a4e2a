"""``Checkpoint``: a checkpoint file as a validated spec and weights, from which a model can be built."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..models import CornerNet
from ..models.distillation import delete_distillation_weights
from ..spec import MALFORMED_DATA_ERRORS, SPEC_KEY, ModelSpec
from ..utils.errors import InputError
from ..utils.fileio import Publisher
from . import checkpoint_io, model_builder
from .class_count import has_unused_classes
from .conversion import NATIVE_ORIGIN, ORIGIN_KEY, convert_external_checkpoint
from .finetune import truncate_classes
from .migrations import migrate_checkpoint_spec
from .spec_builder import build_spec_from_config_text


@dataclass
class Checkpoint:
    """A checkpoint of any format version or origin, with this package's state-dict keys."""

    path: Path
    content: checkpoint_io.CheckpointDict
    spec: ModelSpec

    @classmethod
    def read(cls, path: Path | str, classes: Sequence[str] | None = None) -> 'Checkpoint':
        """Read a checkpoint of this package, or convert one of an external CornerNet.

        Args:
            path: The checkpoint file.
            classes: The class names for an external checkpoint, in place of those that it stores.
        """
        content = checkpoint_io.read_checkpoint(Path(path))
        delete_distillation_weights(content['state_dict'])
        is_native = any(key.startswith('bbox_head.stacks.') for key in content['state_dict'])
        if is_native and classes:
            raise InputError(f'{path} is a checkpoint of cornernet_mmdet, whose class names --classes cannot change.')
        try:
            if not is_native:
                content = convert_external_checkpoint(content, classes)
            migrate_checkpoint_spec(content['meta'], lambda: build_spec_from_config_text(content))
            return cls(Path(path), content, ModelSpec.from_dict(content['meta'][SPEC_KEY]))
        except InputError as error:
            raise InputError(f'{path}: {error}') from None
        except MALFORMED_DATA_ERRORS:
            raise InputError(f'{path} does not contain the config and class names that training writes.') from None

    @property
    def origin(self) -> str:
        """The name of the CornerNet implementation that trained the weights."""
        return str(self.content['meta'].get(ORIGIN_KEY, NATIVE_ORIGIN))

    @property
    def config_text(self) -> str:
        """The config of the training run, or an empty string if the file has none."""
        return str(self.content['meta'].get('cfg', ''))

    def build(self) -> CornerNet:
        """Build the model with its weights, on the CPU and in eval mode."""
        try:
            model = model_builder.build_model(self.spec, self.content['state_dict'])
        except InputError as error:
            raise InputError(f'{self.path}: {error}') from None
        except (RuntimeError, AssertionError, ArithmeticError, *MALFORMED_DATA_ERRORS) as error:
            cause = ' '.join(str(error).split())[:200] or type(error).__name__
            raise InputError(f'{self.path} does not match its own config: {cause}') from None
        name_count = len(self.spec.classes)
        class_count = model.bbox_head.num_classes
        if name_count != class_count and not has_unused_classes(self.content, self.spec.classes, class_count):
            raise InputError(
                f'{self.path} names {name_count} classes, and has {class_count}. Expected one name for each class.'
            )
        if name_count < class_count:  # num_classes was too high in training
            weights = truncate_classes(model.bbox_head, model.state_dict(), name_count)
            model.bbox_head.set_num_classes(name_count)
            model.load_state_dict(weights)
        return model.eval()

    def write_weights(self, path: Path, publish: Publisher | None = None, **extra_meta: str) -> None:
        """Write the spec and the weights in the current format, without the training state.

        Args:
            path: The output file.
            publish: Moves the finished file to ``path``; see ``atomic_write``.
            extra_meta: Entries to add to ``meta``.
        """
        meta = self.content['meta'] | extra_meta | {SPEC_KEY: self.spec.to_dict()}
        checkpoint_io.write_checkpoint(dict(meta=meta, state_dict=self.content['state_dict']), path, publish)
