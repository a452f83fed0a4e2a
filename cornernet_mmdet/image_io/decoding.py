"""Image decoding for dataset checks, training and prediction.

Decoded pixels are in BGR order and *upright*, that is, with the EXIF orientation applied.
"""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, BinaryIO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from ..compat.patching import ScopedPatch
from ..spec import PixelRange
from ..utils.errors import InputError
from .alpha import remove_alpha
from .bit_depth import convert_to_uint8
from .header import MAX_PIXELS, ImageHeader, check_image_size, parse_orientation

# Image formats without a decoder here. They are in IMAGE_SUFFIXES so that such a file is reported rather than ignored.
_CAMERA_RAW_SUFFIXES = ('.dng', '.cr2', '.cr3', '.nef', '.arw', '.raf', '.orf')
_UNSUPPORTED_SUFFIXES = ('.heic', '.heif', '.jxl', '.dcm', '.exr', *_CAMERA_RAW_SUFFIXES)
IMAGE_SUFFIXES = (
    *('.jpg', '.jpeg', '.jpe', '.jfif', '.mpo', '.png', '.bmp', '.tif', '.tiff', '.webp', '.avif', '.gif', '.jp2'),
    *('.pbm', '.pgm', '.ppm', '.pnm', '.tga', *_UNSUPPORTED_SUFFIXES),
)
# An allowlist, because Pillow passes some other formats, such as PostScript, to an interpreter that executes them.
_PILLOW_FORMATS = ('JPEG', 'PNG', 'BMP', 'WEBP', 'AVIF', 'GIF', 'JPEG2000', 'PPM', 'TGA')
_HIGH_BIT_DEPTH_MODES = ('I', 'F', 'I;16', 'I;16L', 'I;16B', 'I;16N')
# The flipCode of cv2.flip for each EXIF orientation. Orientations 5 to 8 transpose the image first.
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_AXES_BY_FLIP_CODE = {0: (0,), 1: (1,), -1: (0, 1)}
# Pillow warns above 89 megapixels. Its limit and the warning filters are global, so neither can be changed for one
# thread. Remove when Image.open takes a limit.
_SIZE_CHECK_PATCH = ScopedPatch(Image, '_decompression_bomb_check')


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    """Raise any decoder's error as an ``InputError`` that names ``path``, and apply ``MAX_PIXELS`` in Pillow."""
    try:
        with _SIZE_CHECK_PATCH.use_replacement(lambda size, **_options: check_image_size(size)):
            yield
    except FileNotFoundError:
        raise InputError(f'{path}: the image is missing') from None
    except UnidentifiedImageError:
        raise InputError(f'{path}: the image cannot be read (it is corrupt, or in an unsupported format)') from None
    except MemoryError:
        raise
    except Exception as error:  # each decoder raises its own exception types
        raise InputError(f'{path}: the image cannot be read ({" ".join(str(error).split())})') from None


@contextmanager
def _open_file(path: str, content: bytes | None = None) -> Iterator[BinaryIO]:
    with _translate_errors(path), open(path, 'rb') if content is None else io.BytesIO(content) as file:
        # Phones also save JPEG data under these suffixes.
        if path.lower().endswith(_UNSUPPORTED_SUFFIXES) and file.read(2) != b'\xff\xd8':
            raise ValueError('this format is not supported; save it as JPEG, PNG or TIFF')
        yield file


def _read_prefix(file: BinaryIO, size: int = -1) -> bytes:
    file.seek(0)
    return file.read(size)


def _is_tiff(file: BinaryIO) -> bool:
    return _read_prefix(file, 4) in TiffImagePlugin.PREFIXES


def _get_exif_orientation(image: Image.Image) -> int:
    """Return the orientation in the EXIF data. Unlike ``image.getexif()``, this ignores XMP."""
    exif = Image.Exif()
    try:
        exif.load(image.info.get('exif', b''))
    except (SyntaxError, ValueError):  # the pixels are valid without the metadata
        return 1
    return parse_orientation(exif.get(ExifTags.Base.Orientation))


def _is_high_bit_depth(image: ImageFile.ImageFile, file: BinaryIO) -> bool:
    """Detect over 8 bits per channel. Pillow has no mode for that in color, so each format needs its own test."""
    if image.mode in _HIGH_BIT_DEPTH_MODES:
        return True
    decoder_args = image.tile[0].args if image.tile else None
    if image.format == 'PPM':
        return isinstance(decoder_args, tuple) and decoder_args[-1] > 255
    if image.format == 'JPEG2000' and image.mode in ('RGB', 'RGBA'):
        # After the markers SOC and SIZ and 38 bytes of sizes comes the first component's bit depth minus 1.
        return _read_prefix(file, 2**16).partition(b'\xff\x4f\xff\x51')[2][38:39] == b'\x0f'
    return ';16B' in str(decoder_args)


def read_header(path: str) -> ImageHeader:
    """Read the size, orientation and bit depth of an image file without decoding its pixels."""
    with _open_file(path) as file:
        if _is_tiff(file):
            from .tiff import read_tiff_header  # slow to import

            return read_tiff_header(file)
        image = Image.open(file, formats=_PILLOW_FORMATS)
        is_high_bit_depth = _is_high_bit_depth(image, file)
        # The further frames of an MPO file, which is a JPEG from a phone, are previews.
        has_more_pages = image.format != 'MPO' and getattr(image, 'is_animated', False)
        orientation = _get_exif_orientation(image)
        xmp_orientation = 1
        if orientation == 1 and ('xmp' in image.info or 'XML:com.adobe.xmp' in image.info):
            # PngImageFile.getexif would decode the whole file.
            xmp_orientation = parse_orientation(Image.Image.getexif(image).get(ExifTags.Base.Orientation))
        return ImageHeader(*image.size, orientation, is_high_bit_depth, has_more_pages, xmp_orientation)


def _apply_orientation(pixels: NDArray[np.number], orientation: int) -> NDArray[np.number]:
    """Transform stored ``pixels`` ``[H, W, C]`` to the upright frame."""
    use_opencv = pixels.dtype == np.uint8  # OpenCV is several times faster than a strided copy, but lacks some dtypes
    if orientation >= 5:
        pixels = cv2.transpose(np.asarray(pixels, np.uint8)) if use_opencv else pixels.swapaxes(0, 1)
    if orientation in _FLIP_CODES:
        flip_code = _FLIP_CODES[orientation]
        if use_opencv:
            pixels = cv2.flip(np.asarray(pixels, np.uint8), flip_code)
        else:
            pixels = np.flip(pixels, _AXES_BY_FLIP_CODE[flip_code])
    return np.atleast_3d(pixels)


def _convert_rgb_to_bgr(pixels: NDArray[np.number]) -> NDArray[np.number]:
    """Convert RGB ``[H, W, 3]`` or gray ``[H, W, 1]`` to the channels that :func:`decode_image` returns."""
    if pixels.dtype != np.uint8:
        return pixels[..., ::-1]
    image = np.asarray(pixels, np.uint8)
    if image.flags.c_contiguous:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR if image.shape[2] == 1 else cv2.COLOR_RGB2BGR)
    return cv2.merge([image[..., channel % image.shape[2]] for channel in (2, 1, 0)])


def _convert_pillow_image(image: Image.Image) -> NDArray[np.number]:
    """Return the pixels that Pillow decodes, in the layout of :func:`decode_image`."""
    if image.format == 'AVIF':
        _replace_avif_size_limit(image)
    # Pillow makes a TIFF upright when it loads it.
    orientation = 1 if image.format == 'TIFF' else _get_exif_orientation(image)
    if image.mode in _HIGH_BIT_DEPTH_MODES:
        values = np.asarray(image)
        pixels = values.astype(values.dtype.newbyteorder('='))[..., None]
    elif image.has_transparency_data:
        rgba = np.asarray(image.convert('RGBA'))
        pixels = remove_alpha(cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGR), rgba[..., 3])
    else:
        pixels = _convert_rgb_to_bgr(np.asarray(image if image.mode == 'RGB' else image.convert('RGB')))
    return _apply_orientation(pixels, orientation)


def _replace_avif_size_limit(image: Any) -> None:
    """Make libavif use ``MAX_PIXELS`` instead of Pillow's lower limit. Remove when ``Image.open`` takes a limit."""
    decoder = getattr(image, '_decoder', None)
    if decoder is None or isinstance(decoder, SimpleNamespace):  # the image is loaded, or the limit is replaced
        return

    def get_frame(index: int, *size_limit: int) -> Any:
        return decoder.get_frame(index, MAX_PIXELS) if size_limit else decoder.get_frame(index)

    image._decoder = SimpleNamespace(get_frame=get_frame)


def _decode_with_opencv(file: BinaryIO) -> NDArray[np.number]:
    """Decode high-bit-depth BGR ``[H, W, 3]`` or gray ``[H, W, 1]`` as stored. Pillow drops the low byte of color."""
    pixels = cv2.imdecode(np.frombuffer(_read_prefix(file), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise UnidentifiedImageError
    pixels = np.atleast_3d(pixels)
    return remove_alpha(pixels[..., :-1], pixels[..., -1]) if pixels.shape[2] in (2, 4) else pixels


def _decode_file(file: BinaryIO, pixel_range: PixelRange | None, tiff_offset: int | None = None) -> NDArray[np.number]:
    """Decode an open file as :func:`decode_image` does. The other arguments go to :func:`.tiff.decode_tiff`."""
    if _is_tiff(file):
        from .tiff import decode_tiff  # slow to import

        pixels, orientation = decode_tiff(file, pixel_range, tiff_offset)
        return _apply_orientation(_convert_rgb_to_bgr(pixels), orientation)
    image = Image.open(file, formats=_PILLOW_FORMATS)
    if not _is_high_bit_depth(image, file):
        return _convert_pillow_image(image)
    orientation = _get_exif_orientation(image)
    image.load()  # Pillow's errors name the cause, and OpenCV's do not
    return _apply_orientation(_decode_with_opencv(file), orientation)


def decode_image(path: str) -> NDArray[np.number]:
    """Decode the first page at the file's bit depth: ``[H, W, 3]``, or ``[H, W, 1]`` for high-bit-depth gray."""
    with _open_file(path) as file:
        return _decode_file(file, None)


def _convert_to_network_input(pixels: NDArray[np.number], pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    image = convert_to_uint8(pixels, pixel_range)
    return np.ascontiguousarray(image.repeat(3, 2) if image.shape[2] == 1 else image)


def read_image(path: str, pixel_range: PixelRange | None = None, content: bytes | None = None) -> NDArray[np.uint8]:
    """Read an image file as network input: upright BGR ``[H, W, 3]`` of uint8.

    Args:
        path: The image file.
        pixel_range: The values of black and white in a high-bit-depth image.
        content: The file's bytes, if they are already read. Then ``path`` is used only in errors.
    """
    with _open_file(path, content) as file:
        pixels = _decode_file(file, pixel_range)
    return _convert_to_network_input(pixels, pixel_range)


def _is_unmodified(image: ImageFile.ImageFile, file: BinaryIO) -> bool:
    """Return whether the loaded ``image`` still equals its frame in ``file``."""
    try:
        original = Image.open(file, formats=[str(image.format)])
        if image.format != 'TIFF' and not _is_high_bit_depth(original, file):
            return False  # Pillow has lost nothing, so the comparison is not needed
        original.seek(image.tell())
        return (original.mode, original.size, original.tobytes()) == (image.mode, image.size, image.tobytes())
    except (OSError, EOFError, ValueError):  # the file has been replaced
        return False


def _decode_source_file(image: Image.Image, pixel_range: PixelRange | None) -> NDArray[np.number] | None:
    """Decode the file behind ``image``, since Pillow drops bits and misreads some TIFF layouts.

    Return ``None`` if there is no such file, or if the caller has changed the pixels.
    """
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ('TIFF', *_PILLOW_FORMATS):
        return None
    if image.format == 'JPEG':  # image.draft() may have reduced its size
        return None
    tiff_offset = image.tag_v2.offset if isinstance(image, TiffImagePlugin.TiffImageFile) else None
    if tiff_offset is None and image.tell() > 0:
        return None
    with ExitStack() as stack:
        file: Any = image.fp
        if file is not None and not file.closed:
            stack.callback(file.seek, file.tell())
        elif os.path.isfile(image.filename):
            file = stack.enter_context(open(image.filename, 'rb'))
        else:
            return None
        is_loaded = not image.tile
        if is_loaded and not _is_unmodified(image, file):
            return None
        return _decode_file(file, pixel_range, tiff_offset)


def convert_to_bgr(image: Image.Image | NDArray[np.number], pixel_range: PixelRange | None = None) -> NDArray[np.uint8]:
    """Convert a PIL image, or a gray, BGR or BGRA array, to the layout that :func:`read_image` returns."""
    if isinstance(image, Image.Image):
        with _translate_errors(os.fsdecode(getattr(image, 'filename', '')) or 'PIL image'):
            pixels = _decode_source_file(image, pixel_range)
            if pixels is None:
                pixels = _convert_pillow_image(image)
        return _convert_to_network_input(pixels, pixel_range)
    pixels = np.asarray(image)
    # Float arrays are rejected, because most come from libraries that use RGB order.
    is_unsigned = pixels.dtype.kind == 'u' and pixels.itemsize <= 2
    if not is_unsigned or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
        raise InputError(
            'An image must be a path, a PIL image, a tensor, or an array [H, W] or [H, W, C] of uint8 or uint16 '
            f'with C of 1, 3 or 4, got {pixels.dtype} {list(pixels.shape)}.'
        )
    pixels = np.atleast_3d(pixels.astype(pixels.dtype.newbyteorder('='), copy=False))[..., :3]
    return _convert_to_network_input(pixels, pixel_range)
