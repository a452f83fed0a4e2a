"""The metadata that every image decoder reports, and the size limit that it enforces."""

from typing import Any, NamedTuple

MAX_PIXELS = 128_000_000


class ImageHeader(NamedTuple):
    """The properties of an image file that can be read without decoding its pixels."""

    width: int  # before the orientation is applied
    height: int
    orientation: int  # the EXIF value; 5 to 8 swap width and height
    is_high_bit_depth: bool  # more than 8 bits per channel, or signed samples
    has_more_pages: bool  # whether the file has several pages or frames, of which only the first is decoded
    xmp_orientation: int = 1  # ignored in decoding, as by browsers and OpenCV; an annotation tool may have applied it

    @property
    def upright_size(self) -> tuple[int, int]:
        """The width and height after the orientation is applied."""
        return (self.height, self.width) if self.orientation >= 5 else (self.width, self.height)


def parse_orientation(value: Any) -> int:
    """Return the EXIF orientation in a tag's ``value``, or 1 if it is missing or invalid."""
    return int(value) if value in range(1, 9) else 1


def check_image_size(size: tuple[int, int]) -> None:
    """Raise ``ValueError`` if ``size`` (width, height) exceeds ``MAX_PIXELS``."""
    width, height = size
    if width * height > MAX_PIXELS:
        raise ValueError(f'{width}x{height} is larger than the limit of {MAX_PIXELS // 10**6} megapixels')
