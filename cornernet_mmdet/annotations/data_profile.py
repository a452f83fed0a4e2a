"""Computing the ``DataProfile`` of a training split, which the model spec stores."""

import math
import os
import zlib

import numpy as np

from ..image_io.bit_depth import estimate_dataset_range
from ..image_io.decoding import decode_image
from ..spec import DataProfile, PixelRange
from .annotation_table import AnnotationTable

_MAX_SAMPLED_IMAGES = 100
# The profile of a larger training split has no image hashes, which take 9 bytes each.
_MAX_HASHED_IMAGES = 20_000


def _hash_image(path: str) -> str:
    """Hash the file's name and size, which do not change when the dataset is moved."""
    key = f'{os.path.basename(path)}/{os.path.getsize(path)}'
    return f'{zlib.crc32(os.fsencode(key)):08x}'


def find_unseen_image_indices(table: AnnotationTable, profile: DataProfile | None) -> list[int]:
    """Return the indices of the images whose hashes are not in ``profile``, or all indices if it has no hashes."""
    if not profile or not (trained_hashes := set(profile.image_hashes.split())):
        return list(range(len(table.paths)))
    return [index for index, path in enumerate(table.paths) if _hash_image(path) not in trained_hashes]


def _estimate_pixel_range(table: AnnotationTable) -> PixelRange | None:
    """Return the range of a sample of the high-bit-depth images, or ``None`` if there are none."""
    paths = [path for path in table.paths if path in table.high_bit_depth_paths]
    if not paths:
        return None
    stride = math.ceil(len(paths) / _MAX_SAMPLED_IMAGES)
    return estimate_dataset_range(map(decode_image, paths[::stride]))


def compute_data_profile(table: AnnotationTable) -> DataProfile:
    """Measure the image sizes, object sizes and pixel range of ``table``, which must have at least one object."""
    long_sides = table.sizes.max(1)
    short_sides = table.sizes.min(1)
    relative_box_sizes = (table.boxes[:, 2:] - table.boxes[:, :2]).max(1) / long_sides[table.image_indices]
    hashed_paths = table.paths if len(table.paths) <= _MAX_HASHED_IMAGES else []
    return DataProfile(
        usual_size=(int(np.median(long_sides)), int(np.median(short_sides))),
        longest_side=int(long_sides.max()),
        longest_aspect=float((long_sides / short_sides).max()),
        large_object=min(float(np.percentile(relative_box_sizes[~table.crowd], 95)), 1),
        box_limit=table.get_box_limit(),
        pixel_range=_estimate_pixel_range(table),
        image_hashes=' '.join(sorted(map(_hash_image, hashed_paths))),
    )
