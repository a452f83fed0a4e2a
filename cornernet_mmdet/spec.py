"""The model spec: a trained model's description, which checkpoints and ONNX files store and all backends follow.

The type annotations of the dataclasses are the schema. msgspec enforces them in ``from_dict``, and not on construction,
because a model that exceeds the limits can still be trained and tested from its config.
"""

import keyword
import math
import numbers
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta

from .utils.config_search import get_type_name
from .utils.errors import InputError

#: The key of the spec in a checkpoint's ``meta`` and in an ONNX file's metadata.
SPEC_KEY = 'spec'
#: The default long side to which a larger image is downscaled.
MAX_SIDE = 1535
#: The default number of boxes per image, and its upper limit. The cost of corner pairing is quadratic in it.
DEFAULT_MAX_BOXES = 100
MAX_BOXES = 10_000
#: The version of the rules that split a dataset into train and val. Version 1 detects only exact duplicates, and holds
#: out single images instead of groups.
SPLIT_VERSION = 2
#: The limits of the long side to which images are resized.
MIN_SIZE = 32
MAX_SIZE = 8192
#: The upper limit for a model that tiles images.
MAX_TILED_SIZE = 2**17
#: The upper limit of a tiled model's magnification, and the ratio of the magnifications of its adjacent levels.
MAX_MAGNIFICATION = 8
LEVEL_FACTOR = 3
#: The exceptions that reading data of an unexpected structure can raise.
MALFORMED_DATA_ERRORS = (LookupError, TypeError, ValueError, AttributeError, SyntaxError, RecursionError, OverflowError)
#: The pixel value that maps to black, and the first value above white. 12-bit data has the range (0, 4096).
PixelRange = tuple[int | float, int | float]

_REQUIRED_KEYS = ('classes', 'preprocessing', 'network', 'decoding')
# Marks a tuple in a stored config. JSON has only lists, and some of MMDetection's modules require tuples.
_TUPLE_TAG = '__tuple__'
_MAX_QUOTED_LENGTH = 60
_MIN_MAGNIFICATION = 0.01

_ResizedSide = Annotated[int, Meta(ge=1, le=MAX_SIZE)]
_ImageSide = Annotated[int, Meta(ge=1, lt=2**31)]
_LayerCount = Annotated[int, Meta(ge=1, le=16)]


def compute_resized_shape(
    size: Sequence[int], box: Sequence[int], maximum: Callable[..., Any] = max, minimum: Callable[..., Any] = min
) -> tuple[int, int]:
    """Scale ``size`` (height, width) to fit ``box`` (long side, short side) in either orientation.

    The arithmetic is integer-only, so that an exported graph rounds identically. Export passes traceable functions as
    ``maximum`` and ``minimum``.
    """
    long_side = maximum(*size)
    short_side = minimum(*size)

    def scale_side(side: int) -> int:
        limit_from_long_side = (2 * side * box[0] + long_side) // (2 * long_side)
        limit_from_short_side = (2 * side * box[1] + short_side) // (2 * short_side)
        return maximum(minimum(limit_from_long_side, limit_from_short_side), 1)

    return scale_side(size[0]), scale_side(size[1])


def raise_box_limit(max_per_img: int, box_count: int) -> int:
    """Return ``max_per_img`` raised to hold ``box_count`` boxes. A value below the default, such as -1, is kept."""
    if max_per_img < DEFAULT_MAX_BOXES:
        return max_per_img
    return max(max_per_img, min(box_count, MAX_BOXES))


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes the network's input.

    All fields but ``size`` and ``keep_ratio`` are arguments of ``CornerDataPreprocessor``.
    """

    size: tuple[_ResizedSide, _ResizedSide] | None = None  # the long and short side to fit; None disables resizing
    max_side: Annotated[int, Meta(ge=1)] = MAX_SIDE
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[float, float, float] = (58.395, 57.12, 57.375)
    bgr_to_rgb: bool = True
    pad_value: float | None = None
    pad_size_divisor: Annotated[int, Meta(ge=1, le=512)] = 32
    pad_size_offset: Annotated[int, Meta(ge=-512, le=512)] = 0
    test_margin: Annotated[int, Meta(ge=0, le=512)] = 0
    keep_ratio: bool = True  # if false, images are stretched to a square of ``size``, as SSD requires

    def get_scale_factor(self, image_size: Sequence[int]) -> float:
        """Return the factor by which an image with the two sides ``image_size`` is resized."""
        resized_shape = compute_resized_shape(image_size, self.size) if self.size else image_size
        return min(max(resized_shape), self.max_side) / max(image_size)


@dataclass(frozen=True)
class Tiling:
    """How a model runs on images of any size at one magnification. Lengths are in network input pixels."""

    magnification: Annotated[
        float, Meta(ge=_MIN_MAGNIFICATION, le=MAX_MAGNIFICATION)
    ]  # network input pixels per image pixel
    size: Annotated[int, Meta(ge=64, le=MAX_SIDE)] = 768  # the maximum side of a tile
    overlap: Annotated[int, Meta(ge=16)] = 96
    levels: Annotated[int, Meta(ge=1, le=8)] = 2  # the number of magnifications; the lower ones find large objects
    max_object_side: Annotated[int, Meta(ge=1)] = 512  # a larger object is also detected on the next level

    @classmethod
    def from_dict(cls, config: Any) -> 'Tiling':
        """Validate and return a config's ``model.tiling``, or raise an ``InputError`` that names the field."""
        config = dict(_convert_value(config, dict[str, Any], 'tiling'))
        # msgspec rejects subclasses of float, such as the planner's marked values. `real` has the built-in type.
        config |= {key: value.real for key, value in config.items() if isinstance(value, float)}
        tiling: Tiling = _convert_value(config, cls, 'tiling')
        if unknown_keys := sorted(config.keys() - asdict(tiling).keys()):
            raise InputError(f'tiling has unknown keys {unknown_keys}; expected any of {list(asdict(tiling))}.')
        _check_tiling(tiling)
        return tiling

    @property
    def level_magnifications(self) -> list[float]:
        return [self.magnification / LEVEL_FACTOR**level for level in range(self.levels)]

    @property
    def image_tile_side(self) -> float:
        """The maximum side of a tile on the finest level, in image pixels."""
        return self.size / self.magnification


@dataclass(frozen=True)
class DataProfile:
    """Statistics of the training images. Sides are in the pixels of the image files."""

    usual_size: tuple[_ImageSide, _ImageSide]  # the median long and short side
    longest_side: Annotated[int, Meta(ge=1)]
    longest_aspect: Annotated[float, Meta(ge=1)]  # the largest ratio of long side to short side
    large_object: Annotated[float, Meta(gt=0, le=1)]  # the 95th percentile of object side / image's long side
    box_limit: Annotated[int, Meta(ge=1, le=MAX_BOXES)]  # the boxes per image that the most crowded images need
    pixel_range: PixelRange | None  # of the images with more than 8 bits, if there were any
    image_hashes: str = ''  # one per training image, separated by spaces; see annotations/data_profile.py

    @classmethod
    def from_dict(cls, stored: Any) -> 'DataProfile':
        """Validate and return the ``profile`` of a stored spec, or raise an ``InputError`` that names the field."""
        profile: DataProfile = _convert_value(stored, cls, 'profile')
        _check_profile(profile)
        return profile


@dataclass(frozen=True)
class ModelSpec:
    """Everything that is needed to use a model's weights."""

    classes: Annotated[tuple[str, ...], Meta(min_length=1)]
    preprocessing: Preprocessing = Preprocessing()
    network: dict[str, Any] = field(default_factory=dict)  # CornerNet's arguments backbone, neck, bbox_head and fast
    decoding: dict[str, Any] = field(default_factory=dict)  # CornerNet's test_cfg
    score_thr: Annotated[float, Meta(ge=0, le=1)] | None = None  # the threshold with the best F1 on val
    profile: DataProfile | None = None
    preset: str | None = None  # the preset to fine-tune with
    imports: tuple[str, ...] = ()  # the user modules that training imported; named in messages, never imported
    split_version: int = SPLIT_VERSION  # used in training; the holdout of another version contains training images
    tiling: Tiling | None = None  # if set, images are tiled instead of resized to preprocessing.size

    @property
    def magnification(self) -> float:
        """The factor by which training resized its median image, or 1 if that is unknown."""
        if self.tiling:
            return self.tiling.magnification
        return self.preprocessing.get_scale_factor(self.profile.usual_size) if self.profile else 1

    @property
    def pixel_range(self) -> PixelRange | None:
        return self.profile.pixel_range if self.profile else None

    def get_box_limit(self, box_count: int | None = None) -> int:
        """Return the ``max_per_img`` that holds ``box_count`` boxes, by default the profile's ``box_limit``.

        With ``tiling``, the limit applies to each tile, so the profile's count for whole images is not used.
        """
        if box_count is None:
            box_count = self.profile.box_limit if self.profile and not self.tiling else 0
        return raise_box_limit(self.decoding.get('max_per_img', DEFAULT_MAX_BOXES), box_count)

    def copy_with_size(self, size: int) -> 'ModelSpec':
        """Return a copy that resizes images to the long side ``size``. With tiles, that is the median image's."""
        max_size = MAX_SIZE
        if self.tiling and self.profile:
            max_size = MAX_MAGNIFICATION * self.profile.usual_size[0]
        if not isinstance(size, numbers.Integral) or not MIN_SIZE <= size <= max_size:
            raise InputError(f'size must be an integer from {MIN_SIZE} to {max_size}, got {size!r}.')
        size = int(size)
        if self.tiling and self.profile:
            magnification = max(size / self.profile.usual_size[0], _MIN_MAGNIFICATION)
            return replace(self, tiling=replace(self.tiling, magnification=magnification))
        long_side, short_side = self.preprocessing.size or (size, size)
        sides = size, max(round(size * short_side / long_side), 1)
        max_side = max(self.preprocessing.max_side, size)
        return replace(self, preprocessing=replace(self.preprocessing, size=sides, max_side=max_side), tiling=None)

    def to_dict(self) -> dict[str, Any]:
        """Return the spec as plain data that a JSON round trip leaves unchanged."""
        return {name: _encode_value(value, name, tag_tuples=name == 'network') for name, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, stored: Any) -> 'ModelSpec':
        """Validate and return a stored spec. Unknown keys are ignored, because a later release may add fields.

        Raises:
            InputError: With a message that names the invalid field, but not the file.
        """
        stored = dict(_convert_value(stored, dict[str, Any], 'spec'))
        for key in _REQUIRED_KEYS:
            if key not in stored:
                raise InputError(f'Invalid model spec: {key} is missing.')
        if isinstance(stored['classes'], set | frozenset):  # msgspec would accept it, in an arbitrary order
            raise _make_field_error('classes', 'array', stored['classes'])
        try:
            for key in ('network', 'decoding'):
                stored[key] = _decode_value(stored[key], key)
            spec: ModelSpec = _convert_value(stored, cls)
            _check_module_limits(spec.network, 'network')
        except RecursionError:
            raise InputError('Invalid model spec: its configs are nested too deeply.') from None
        _check_preprocessing(spec.preprocessing)
        _check_decoding(spec.decoding)
        if spec.profile:
            _check_profile(spec.profile)
        if spec.tiling:
            _check_tiling(spec.tiling)
        return spec


# The following schemas limit the settings that cost time or memory without adding weights to the file.


class _DecodingLimits(TypedDict, total=False):
    local_maximum_kernel: Annotated[int, Meta(ge=1, le=31)]
    max_per_img: float


class _HourglassLimits(TypedDict, total=False):
    stage_blocks: _LayerCount | list[_LayerCount]
    num_stacks: Annotated[int, Meta(ge=1, le=8)]
    downsample_times: Annotated[int, Meta(ge=1, le=10)]


class _HeadLimits(TypedDict, total=False):
    num_levels: _LayerCount
    added_levels: Annotated[int, Meta(ge=0, le=4)]
    centroid_radius: Annotated[int, Meta(ge=0, le=16)]


class _PyramidLimits(TypedDict, total=False):
    num_outs: _LayerCount


# Keyed by module type, because another type may use an argument of the same name differently.
_MODULE_LIMITS = dict(HourglassNet=_HourglassLimits, CornerHead=_HeadLimits, FPN=_PyramidLimits, PAFPN=_PyramidLimits)


def _make_field_error(path: str, expected: str, actual: Any) -> InputError:
    quoted = ' '.join(repr(actual).split())[:_MAX_QUOTED_LENGTH]
    return InputError(f'Invalid model spec: {path} must be {expected}, got {quoted}.')


def _convert_value(value: Any, schema: Any, path: str = '') -> Any:
    """Convert the ``value`` at ``path`` to ``schema``. Reword msgspec's error, which lacks the actual value."""
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        reason, _, location = str(error).replace('`', '').partition(' - at ')
    relative_path = location.partition('$')[2]
    path = (path + relative_path).lstrip('.')
    if not reason.startswith('Expected ') or location.startswith('key'):
        raise InputError(f'Invalid model spec: {path}: {reason}.')
    for step in re.findall(r'\w+', relative_path):
        value = list(value)[int(step)] if step.isdecimal() else value[step]
    raise _make_field_error(path, reason.removeprefix('Expected ').partition(', got ')[0], value)


def _check_preprocessing(preprocessing: Preprocessing) -> None:
    for name, values in dict(mean=preprocessing.mean, std=preprocessing.std).items():
        if not all(map(math.isfinite, values)):
            raise _make_field_error(f'preprocessing.{name}', 'finite', values)
    if not all(preprocessing.std):
        raise _make_field_error('preprocessing.std', 'non-zero', preprocessing.std)
    if not math.isfinite(preprocessing.pad_value or 0):
        raise _make_field_error('preprocessing.pad_value', 'finite', preprocessing.pad_value)
    if preprocessing.size and preprocessing.size[0] < preprocessing.size[1]:
        raise _make_field_error('preprocessing.size', '(long side, short side)', preprocessing.size)


def _check_profile(profile: DataProfile) -> None:
    if profile.usual_size[0] < profile.usual_size[1]:
        raise _make_field_error('profile.usual_size', '(long side, short side)', profile.usual_size)
    if profile.pixel_range and not -math.inf < profile.pixel_range[0] < profile.pixel_range[1] < math.inf:
        raise _make_field_error('profile.pixel_range', 'finite and increasing', profile.pixel_range)


def _check_tiling(tiling: Tiling) -> None:
    if 2 * tiling.overlap > tiling.size:
        raise _make_field_error('tiling.overlap', f'at most half of tiling.size={tiling.size}', tiling.overlap)


def _check_decoding(decoding: dict[str, Any]) -> None:
    if _convert_value(decoding, _DecodingLimits, 'decoding').get('max_per_img') == 0:
        raise _make_field_error('decoding.max_per_img', 'non-zero', decoding['max_per_img'])


def _check_module_limits(setting: Any, path: str) -> None:
    """Check each module config in ``setting``, at any depth, against ``_MODULE_LIMITS``."""
    if isinstance(setting, dict):
        if limits := _MODULE_LIMITS.get(get_type_name(setting)):
            _convert_value(setting, limits, path)
        for key, item in setting.items():
            _check_module_limits(item, f'{path}.{key}')
    elif isinstance(setting, list | tuple):
        for index, item in enumerate(setting):
            _check_module_limits(item, f'{path}[{index}]')


def _encode_value(value: Any, path: str, tag_tuples: bool) -> Any:
    """Convert ``value`` to JSON's types. With ``tag_tuples``, :func:`_decode_value` can restore its tuples."""
    if isinstance(value, dict):
        _check_keys(value, path)
        return {key: _encode_value(item, f'{path}.{key}', tag_tuples) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        items = [_encode_value(item, path, tag_tuples) for item in value]
        return {_TUPLE_TAG: items} if tag_tuples and isinstance(value, tuple) else items
    _check_scalar(value, path)
    return value


def _decode_value(value: Any, path: str) -> Any:
    if isinstance(value, dict) and _TUPLE_TAG in value:
        return tuple(_decode_value(_convert_value(value[_TUPLE_TAG], list, path), path))
    if isinstance(value, dict):
        _check_keys(value, path)
        return {key: _decode_value(item, f'{path}.{key}') for key, item in value.items()}
    if isinstance(value, list):
        return [_decode_value(item, path) for item in value]
    _check_scalar(value, path)
    return value


def _check_keys(config: dict[Any, Any], path: str) -> None:
    # Fine-tuning writes these settings into a config file, and mmengine does not quote keys.
    for key in config:
        if not isinstance(key, str) or not key.isidentifier() or keyword.iskeyword(key):
            raise _make_field_error(f'each key of {path}', 'a Python identifier', key)


def _check_scalar(value: Any, path: str) -> None:
    if not isinstance(value, str | int | float | None):
        error = _make_field_error(path, 'a string, a number, None or a container of those', value)
        raise InputError(f'{error} Only tools/test.py can build such a model.')
