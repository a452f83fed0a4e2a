"""``export_onnx()``, which ``cornernet export`` calls."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from ..annotations.annotation_table import AnnotationTable
from ..annotations.dataset_reader import DatasetReader
from ..evaluation.evaluator import compute_split_ap
from ..image_io.decoding import read_image
from ..inference.detector import Detector
from ..utils.errors import InputError, format_items
from ..utils.fileio import atomic_write
from ..utils.logging import logger
from ..utils.ownership import claim_out_file

if TYPE_CHECKING:
    from ..export.onnx_graph import TracedGraphs

_MAX_CALIBRATION_IMAGES = 32
# An int8 model is rejected if its drop in AP (from 0 to 1) exceeds both limits.
_MAX_RELATIVE_AP_DROP = 0.1
_MAX_ABSOLUTE_AP_DROP = 0.01


def export_onnx(
    checkpoint: Path,
    out: Path,
    size: Sequence[int] | None = None,
    int8: Path | None = None,
    unlabelled: str | None = None,
    long_side: int | None = None,
    flip: bool | None = None,
) -> None:
    """Export a checkpoint as an ONNX file, after verifying the graph against PyTorch.

    Args:
        checkpoint: The checkpoint to export.
        out: The file to write. An existing file is replaced only if it is empty or an unmodified export.
        size: The fixed height and width of the input. By default, both are dynamic.
        int8: A dataset. If set, the graph is quantized on its train split, and evaluated on its val split.
        unlabelled: How to treat that dataset's images without an annotation file: ``'background'`` or ``'skip'``.
        long_side: The long side to which the graph resizes images. The default is that of training.
        flip: Whether the graph also predicts on the mirrored image. The default is the model's.
    """
    if not all(map(importlib.util.find_spec, ('onnx', 'onnxruntime', 'onnxscript'))):
        raise InputError('Exporting needs the onnx extra: run `pip install onnx onnxruntime onnxscript`.')
    from ..export.metadata import is_unmodified_export
    from ..export.verification import trace_and_verify
    from ..inference.backends.pytorch import load_torch_backend

    if checkpoint.suffix.lower() == '.onnx':
        raise InputError(f'{checkpoint} is already an ONNX file; expected the checkpoint that it was exported from.')
    if out.suffix.lower() != '.onnx' and not out.exists():
        logger.warning(f'{out} does not end in .onnx. Rename it to open it with Detector, predict or evaluate.')
    publish = claim_out_file(out, checkpoint, is_unmodified_export)
    backend = load_torch_backend(checkpoint, 'cpu')
    backend.apply_settings(long_side, flip)
    int8_splits = None
    if int8:  # before tracing, so that an invalid dataset fails early
        int8_splits = _read_int8_splits(DatasetReader(int8, unlabelled=unlabelled), backend.spec.classes)

    logger.info('Tracing and verifying the graph; this can take a few minutes.')
    traced, (box_count, reproduced_count, unstable_count) = trace_and_verify(backend, out, size)
    message = f"onnxruntime reproduced {reproduced_count} of PyTorch's {box_count} boxes on generated images."
    if unstable_count:
        message += f' Rounding errors change {unstable_count} of the boxes in PyTorch too.'
    logger.info(message)

    content = _quantize_and_verify(traced, *int8_splits, size, out) if int8_splits else traced.serialize()
    with atomic_write(out, publish) as temporary_path:
        temporary_path.write_bytes(content)
    logger.info(f'{out}: {len(content) / 1e6:.1f} MB')


def _read_int8_splits(reader: DatasetReader, classes: Sequence[str]) -> tuple[AnnotationTable, AnnotationTable]:
    """Read and validate the train and val splits."""
    train_split = reader.read_split('train')
    val_split = reader.read_split('val')
    train_split.raise_errors()
    val_split.raise_errors()
    if not val_split.remap_classes(classes).count_objects_by_class():
        raise InputError(
            f"--int8 needs val boxes of the model's classes {format_items(classes, 10)} to measure the AP, "
            f'but {reader.path} has none.'
        )
    return train_split, val_split


def _quantize_and_verify(
    traced: 'TracedGraphs',
    train_split: AnnotationTable,
    val_split: AnnotationTable,
    size: Sequence[int] | None,
    out: Path,
) -> bytes:
    """Return the content of the int8 file, or raise ``InputError`` if its AP drops too much."""
    from ..export.quantization import quantize_graphs
    from ..inference.backends.onnx import OnnxBackend, open_session

    def read_calibration_image(path: str) -> NDArray[np.uint8]:
        image = read_image(path, traced.spec.pixel_range)
        return np.asarray(cv2.resize(image, size[::-1])) if size else image

    def compute_val_ap(content: bytes) -> float:
        return compute_split_ap(Detector(OnnxBackend(open_session(content, 'cpu'), traced.spec)), val_split)

    stride = max(len(train_split.paths) // _MAX_CALIBRATION_IMAGES, 1)
    paths = train_split.paths[::stride][:_MAX_CALIBRATION_IMAGES]
    logger.info(
        f'Calibrating on {len(paths)} training images, then evaluating both precisions on '
        f'{len(val_split.paths)} val images.'
    )
    int8_content = quantize_graphs(traced, map(read_calibration_image, paths)).serialize()
    float_ap = compute_val_ap(traced.serialize())
    int8_ap = compute_val_ap(int8_content)
    logger.info(f'Val AP: {float_ap:.1%} in float32, {int8_ap:.1%} in int8.')
    min_ap = float_ap - max(_MAX_RELATIVE_AP_DROP * float_ap, _MAX_ABSOLUTE_AP_DROP)
    if int8_ap < min_ap:
        raise InputError(
            f'{out} was not written: the val AP in int8 is {int8_ap:.1%}; expected at least {min_ap:.1%}. '
            'Export the model without --int8.'
        )
    return int8_content
