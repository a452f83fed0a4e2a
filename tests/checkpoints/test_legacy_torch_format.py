"""Safe reading of the file format that torch wrote before version 1.6."""

import io
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.checkpoints.checkpoint_io import read_checkpoint
from cornernet_mmdet.compat import legacy_torch_format
from cornernet_mmdet.utils.errors import InputError

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.float64, torch.int64, torch.uint8, torch.bool])
SHAPES = st.lists(st.integers(0, 4), max_size=3)


class CallPayload:
    """Calls ``function(*args)`` when it is unpickled."""

    def __init__(self, function, *args):
        self.function = function
        self.args = args

    def __reduce__(self):
        return self.function, self.args


def serialize_legacy(content):
    buffer = io.BytesIO()
    torch.save(content, buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()


@given(st.lists(st.tuples(DTYPES, SHAPES), max_size=4))
def test_tensors_views_and_metadata_round_trip(tensor_types):
    weights = OrderedDict()
    for index, (dtype, shape) in enumerate(tensor_types):
        weights[f'weight{index}'] = (9 * torch.rand(shape)).to(dtype)
    base = torch.randn(4, 5)
    weights.update(base=base, view=base.T[1:, ::2], parameter=torch.nn.Parameter(base[2]))
    weights._metadata = {'': dict(version=1)}
    meta = dict(CLASSES=('zèbre',), best=np.float64(0.4))
    content = legacy_torch_format.read(io.BytesIO(serialize_legacy(dict(state_dict=weights, meta=meta))))
    torch.testing.assert_close(content['state_dict'], weights, rtol=0, atol=0)
    assert content['state_dict']._metadata == weights._metadata
    assert content['meta']['CLASSES'] == ('zèbre',)


@given(st.integers(0, 99))
def test_truncated_file_is_rejected(percent):
    data = serialize_legacy(dict(a=torch.ones(50), b=torch.ones(3)))
    with pytest.raises((EOFError, pickle.UnpicklingError)):
        legacy_torch_format.read(io.BytesIO(data[: len(data) * percent // 100]))


def test_pickled_code_is_not_executed(tmp_path):
    path = tmp_path / 'a.pkl'
    path.write_bytes(serialize_legacy(dict(a=CallPayload(open, str(tmp_path / 'marker'), 'w'))))
    with pytest.raises(InputError, match=r'contains the Python object \w+\.open'):
        read_checkpoint(path)
    assert not (tmp_path / 'marker').exists()


def test_view_beyond_its_storage_is_rejected(tmp_path):
    rebuild_tensor, (storage, *_) = torch.ones(4).__reduce_ex__(2)
    oversized_view = CallPayload(rebuild_tensor, storage, 0, (400,), (1,), False, OrderedDict())
    path = tmp_path / 'a.pkl'
    path.write_bytes(serialize_legacy(dict(a=oversized_view)))
    with pytest.raises(InputError, match='damaged'):
        read_checkpoint(path)
