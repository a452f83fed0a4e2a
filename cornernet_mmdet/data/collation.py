"""Collate batches that are cheap to send from a data loader's worker to the main process."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from torch import Tensor
from torch.utils.data import default_collate


class _TensorValuePickler(pickle.Pickler):
    """Pickles tensors by value, as NumPy arrays."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor:
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


class _DataSampleList(list[Any]):
    """A list that is pickled as one byte string, which keeps its tensors out of shared memory."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        buffer = io.BytesIO()
        _TensorValuePickler(buffer).dump(list(self))
        return pickle.loads, (buffer.getvalue(),)


def collate(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Collate like mmengine's ``pseudo_collate``, but stack images of equal size and pickle data samples by value.

    Otherwise each tensor that leaves a worker costs a socket connection and a shared memory file.
    """
    batch = pseudo_collate(items)
    images = batch['inputs']
    if all(isinstance(image, Tensor) and image.shape == images[0].shape for image in images):
        batch['inputs'] = default_collate(images)
    return batch | dict(data_samples=_DataSampleList(batch['data_samples']))
