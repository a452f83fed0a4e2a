"""Limits, error handling and value parsing that the readers of all formats share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from ...utils.errors import InputError

#: The size limit of an annotation file that may cover many images.
MAX_FILE_BYTES = 2**29
_MAX_IMAGE_SIDE = 2**31 - 1


@contextmanager
def wrap_parse_errors(location: object) -> Iterator[None]:
    """Convert the exceptions that malformed annotations cause to an ``InputError`` that starts with ``location``."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f'{location}: {error} is missing') from None
    except json.JSONDecodeError as error:
        raise InputError(f'{location} is not valid JSON: {error}') from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError, SyntaxError) as error:
        raise InputError(f'{location}: {error}') from None


def parse_image_size(raw_width: object, raw_height: object) -> tuple[int, int]:
    """Convert a width and a height, given as numbers or text, to integers. A missing value becomes 0."""
    width, height = (int(float(str(value or '').strip() or 0)) for value in (raw_width, raw_height))
    if not (0 <= width <= _MAX_IMAGE_SIDE and 0 <= height <= _MAX_IMAGE_SIDE):
        raise ValueError(f'the image width and height must be from 0 to {_MAX_IMAGE_SIDE}, got {width}x{height}')
    return width, height
