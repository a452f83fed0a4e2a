"""The implementation of ``cornernet convert``."""

from collections.abc import Sequence
from pathlib import Path

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.checkpoint_io import read_checkpoint
from ..checkpoints.conversion import ORIGIN_KEY
from ..utils.errors import InputError
from ..utils.ownership import claim_out_file


def convert_checkpoint(source: Path, out: Path, classes: Sequence[str] | None = None) -> Checkpoint:
    """Write an external CornerNet's weights, or a checkpoint of an earlier format, in the current format.

    Args:
        source: The file to convert.
        out: The checkpoint to write. An existing file is replaced only if this function wrote it.
        classes: The class names for external weights, in place of those that ``source`` stores.
    """
    publish = claim_out_file(out, source, _is_converted_checkpoint)
    checkpoint = Checkpoint.read(source, classes)
    checkpoint.write_weights(out, publish, **{ORIGIN_KEY: checkpoint.origin})
    return checkpoint


def _is_converted_checkpoint(path: Path) -> bool:
    try:
        return ORIGIN_KEY in read_checkpoint(path)['meta']
    except InputError:
        return False
