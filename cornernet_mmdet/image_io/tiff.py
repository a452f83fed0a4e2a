"""Decoding TIFF files with tifffile, which returns raw samples and leaves their interpretation to the caller."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, Literal

import cv2
import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

from ..compat.patching import ScopedPatch
from ..spec import PixelRange
from .alpha import remove_alpha, unpremultiply_colors
from .bit_depth import invert_intensity
from .header import ImageHeader, check_image_size, parse_orientation

# All bands are decoded, so the pixel limit alone does not bound memory.
_MAX_DECODED_GIB = 4
_ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_PILLOW_MODES: dict[int, str] = {PHOTOMETRIC.SEPARATED: 'CMYK', PHOTOMETRIC.CIELAB: 'LAB', PHOTOMETRIC.ICCLAB: 'LAB'}
_8_BIT_COLOR_MODELS = (PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR, *_PILLOW_MODES)
_LOG_COLOR_MODELS = (PHOTOMETRIC.LOGL, PHOTOMETRIC.LOGLUV)
# tifffile fills missing pixels with zeros and reports that only through its logger, at the level ERROR.
# Remove when it has an option to raise instead.
_LOGGER_PATCH = ScopedPatch(tifffile.tifffile, 'logger')


class _ErrorRecorder(logging.Logger):
    def __init__(self) -> None:
        super().__init__('tifffile', logging.ERROR)
        self.messages: list[str] = []

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.level  # regardless of logging.disable()

    def handle(self, record: logging.LogRecord) -> None:
        self.messages.append(re.sub(r'^<.*?> ', '', record.getMessage()))


@contextmanager
def _record_errors() -> Iterator[list[str]]:
    """Collect the errors that tifffile logs in this thread, and discard its warnings about metadata."""
    recorder = _ErrorRecorder()
    with _LOGGER_PATCH.use_replacement(lambda: recorder):
        yield recorder.messages


@contextmanager
def _open_tiff(file: BinaryIO) -> Iterator[TiffFile]:
    file.seek(0)
    with _record_errors(), TiffFile(file, is_ome=False) as tiff:  # OME metadata may refer to other files
        if not tiff.pages:
            raise ValueError('the file is truncated before its first image directory')
        yield tiff


def _load_page(tiff: TiffFile, offset: int) -> TiffPage:
    tiff.filehandle.seek(offset)
    return TiffPage(tiff, index=0)


def _iterate_full_size_pages(tiff: TiffFile) -> Iterator[TiffPage]:
    """Yield the pages that are not flagged as overviews, thumbnails or masks."""
    for frame in tiff.pages:
        page = frame.aspage()
        candidates = [page]
        if page.is_reduced:  # TIFF/EP stores the image in a SubIFD of its thumbnail
            candidates = [_load_page(tiff, offset) for offset in page.subifds or ()]
        yield from (candidate for candidate in candidates if not (candidate.is_reduced or candidate.is_mask))


def _find_main_page(tiff: TiffFile) -> TiffPage:
    return next(_iterate_full_size_pages(tiff), tiff.pages.first)


def _has_more_pages(tiff: TiffFile) -> bool:
    with _record_errors() as errors:
        pages = _iterate_full_size_pages(tiff)
        page = next(pages, tiff.pages.first)
        if next(pages, None) is not None or errors:  # an error means that a later page is unreadable
            return True
    may_omit_directories = tiff.is_imagej or tiff.is_stk or tiff.is_shaped  # a stack may have only the first
    return page.imagedepth > 1 or (may_omit_directories and tiff.series[0].size > page.size)


def _get_orientation(page: TiffPage) -> int:
    return parse_orientation(page.tags.valueof('Orientation'))


def read_tiff_header(file: BinaryIO) -> ImageHeader:
    """Return the header of the first full-size page."""
    with _open_tiff(file) as tiff:
        page = _find_main_page(tiff)
        size = page.imagewidth, page.imagelength
        _check_page(page)
        xmp_orientation = 1
        xmp_match = re.search(r'tiff:Orientation(?:="|>)(\d)', str(page.tags.valueof('XMP')))
        if xmp_match and 'Orientation' not in page.tags:
            xmp_orientation = parse_orientation(int(xmp_match[1]))
        is_high_bit_depth = page.dtype not in (np.bool_, np.uint8) and page.photometric not in _8_BIT_COLOR_MODELS
        return ImageHeader(*size, _get_orientation(page), is_high_bit_depth, _has_more_pages(tiff), xmp_orientation)


def _check_page(page: TiffPage) -> None:
    """Raise ``ValueError`` if the tags of ``page`` show that it is too large, unsupported or truncated."""
    check_image_size((page.imagewidth, page.imagelength))
    if not page.size:
        raise ValueError('the image directory has no width or no height')
    if page.dtype is None or page.dtype.kind == 'c':
        raise ValueError(f'SampleFormat={page.sampleformat:d} with BitsPerSample={page.bitspersample} is not supported')
    decoded_gib = max(page.size, math.prod(page.chunks)) * page.dtype.itemsize / 2**30
    if decoded_gib > _MAX_DECODED_GIB:
        raise ValueError(
            f'its {page.samplesperpixel} bands take {decoded_gib:.1f} GiB, and the limit is {_MAX_DECODED_GIB} GiB'
        )
    segment_count = min(len(page.dataoffsets), len(page.databytecounts))
    if segment_count < math.prod(page.chunked):
        raise ValueError(f'the file is truncated: it has {segment_count} of {math.prod(page.chunked)} strips or tiles')
    data_end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)))
    if page.is_contiguous:  # some writers overstate the byte count of uncompressed data
        data_end = min(data_end, page.dataoffsets[0] + page.nbytes)
    if data_end > (file_size := page.parent.filehandle.size):
        raise ValueError(f'the file is truncated: it has {file_size} of at least {data_end} bytes')


def decode_tiff(
    file: BinaryIO, pixel_range: PixelRange | None, page_offset: int | None = None
) -> tuple[NDArray[np.number], int]:
    """Return one page as stored, RGB ``[H, W, 3]`` or gray ``[H, W, 1]``, and its EXIF orientation.

    Args:
        file: The TIFF file.
        pixel_range: The model's range for high-bit-depth images. See :func:`invert_intensity`.
        page_offset: The file offset of the page's image directory. By default, the first full-size page is decoded.
    """
    with _open_tiff(file) as tiff:
        page = _find_main_page(tiff) if page_offset is None else _load_page(tiff, page_offset)
        _check_page(page)
        pixels = _decode_with_libtiff(page) if _needs_libtiff(page) else _decode_page(page, pixel_range)
        return pixels, _get_orientation(page)


def _needs_libtiff(page: TiffPage) -> bool:
    """Return whether tifffile lacks the codec, fails on planar color JPEG, or would leave the samples in YCbCr."""
    if page.compression == COMPRESSION.JPEG:
        is_color = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and not page.extrasamples
        return is_color and page.planarconfig == PLANARCONFIG.SEPARATE
    return page.photometric == PHOTOMETRIC.YCBCR or page.compression not in tifffile.TIFF.DECOMPRESSORS


def _decode_with_libtiff(page: TiffPage) -> NDArray[np.number]:
    """Decode RGB ``[H, W, 3]`` or gray ``[H, W, 1]`` as stored, with the libtiff in imagecodecs."""
    tiff = page.parent
    tiff.filehandle.seek(0)
    content = bytearray(tiff.filehandle.read())
    # Point the copy's header at the page, and reset the orientation, which libtiff would apply only partially.
    offset_size = tiff.tiff.offsetsize
    byte_order: Literal['little', 'big'] = 'little' if tiff.byteorder == '<' else 'big'
    content[offset_size : 2 * offset_size] = page.offset.to_bytes(offset_size, byte_order)
    if (tag := page.tags.get('Orientation')) is not None:
        content[tag.valueoffset : tag.valueoffset + tag.valuebytecount] = (1).to_bytes(tag.valuebytecount, byte_order)
    pixels = np.atleast_3d(imagecodecs.tiff_decode(content, asrgb=page.photometric not in _LOG_COLOR_MODELS))
    if page.compression == COMPRESSION.JPEG:  # imagecodecs returns the planes as stored
        mode = 'YCbCr' if page.photometric == PHOTOMETRIC.YCBCR else 'RGB'
        return np.asarray(Image.merge(mode, [Image.fromarray(plane) for plane in pixels]).convert('RGB'))
    return cv2.cvtColor(pixels, cv2.COLOR_XYZ2RGB) if page.photometric == PHOTOMETRIC.LOGLUV else pixels[..., :3]


def _read_samples(page: TiffPage) -> NDArray[np.number]:
    """Return the raw samples ``[H, W, bands]``, with 0 and 1 for bilevel data."""
    with _record_errors() as errors:
        samples = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planar bands, H, W, interleaved bands]
    if errors:
        raise ValueError(errors[0])
    samples = samples[0] if len(samples) == 1 else np.moveaxis(samples[..., 0], 0, -1)
    return samples.astype(np.uint8) if samples.dtype == np.bool_ else samples


def _scale_to_8_bits(samples: NDArray[np.number], page: TiffPage) -> NDArray[np.number]:
    """Scale samples of fewer than 8 bits to 0..255. Others are returned unchanged."""
    if isinstance(page.bitspersample, int) and page.bitspersample < 8:
        return (samples.astype(np.uint16) * 255 // (2**page.bitspersample - 1)).astype(np.uint8)
    return samples


def _decode_page(page: TiffPage, pixel_range: PixelRange | None) -> NDArray[np.number]:
    """Decode RGB ``[H, W, 3]`` or gray ``[H, W, 1]`` as stored, with tifffile."""
    samples = _read_samples(page)
    band_count = samples.shape[2]
    extra_types = dict(zip(reversed(range(1, band_count)), reversed(page.extrasamples), strict=False))
    if page.photometric == PHOTOMETRIC.RGB and band_count == 4:
        extra_types.setdefault(3, EXTRASAMPLE.UNASSALPHA)  # OpenCV omits the tag
    alpha_band = min((band for band, extra_type in extra_types.items() if extra_type in _ALPHA_TYPES), default=None)
    bands = _select_color_bands(page, [band for band in range(band_count) if band != alpha_band])
    colors = samples[..., : len(bands)] if bands == list(range(len(bands))) else samples[..., bands]

    if page.photometric == PHOTOMETRIC.PALETTE:
        colors = _apply_palette(colors[..., 0], page)
    else:
        colors = _scale_to_8_bits(colors, page)
    if alpha_band is None:
        return _convert_colors(colors, page, pixel_range)
    alpha = _scale_to_8_bits(samples[..., alpha_band], page)
    if extra_types[alpha_band] == EXTRASAMPLE.ASSOCALPHA:
        colors = unpremultiply_colors(colors, alpha)
    return remove_alpha(_convert_colors(colors, page, pixel_range), alpha)


def _select_color_bands(page: TiffPage, bands: list[int]) -> list[int]:
    """Return the ``bands`` that make up the image, in the order of its color model."""
    if page.photometric in _PILLOW_MODES:
        return bands[: Image.getmodebands(_PILLOW_MODES[page.photometric])]
    if len(bands) < 3 or page.photometric == PHOTOMETRIC.PALETTE:
        return bands[:1]
    # GDAL names each band's color here if the order is not RGB.
    roles = re.findall(r'sample="(\d+)"[^>]*role="colorinterp"[^>]*>(\w+)<', str(page.tags.valueof('GDAL_METADATA')))
    band_by_color = {color.lower(): int(band) for band, color in roles}
    rgb_bands = [band_by_color.get(color, -1) for color in ('red', 'green', 'blue')]
    return rgb_bands if set(rgb_bands) <= set(bands) else bands[:3]


def _apply_palette(indices: NDArray[np.number], page: TiffPage) -> NDArray[np.uint8]:
    if page.colormap is None:
        raise ValueError('the palette image has no ColorMap tag')
    palette = page.colormap.T
    if palette.max() > 255:  # some writers store 8-bit entries in the 16-bit field
        palette = palette >> 8
    return np.take(palette.astype(np.uint8), indices.astype(np.intp, casting='same_kind'), axis=0)


def _convert_colors(colors: NDArray[np.number], page: TiffPage, pixel_range: PixelRange | None) -> NDArray[np.number]:
    """Convert ``colors`` to RGB, or to gray in which 0 is black. High-bit-depth no-data values become NaN."""
    if page.photometric in _PILLOW_MODES:
        return _convert_with_pillow(colors, page)
    if colors.dtype != np.uint8 and 'GDAL_NODATA' in page.tags:
        colors = _mask_no_data(colors, page)
    # tifffile also reports MINISWHITE for a missing tag, which is right only for bilevel images.
    has_color_model = 'PhotometricInterpretation' in page.tags or page.bitspersample == 1
    if page.photometric == PHOTOMETRIC.MINISWHITE and has_color_model:
        return invert_intensity(colors, pixel_range)
    return colors


def _convert_with_pillow(colors: NDArray[np.number], page: TiffPage) -> NDArray[np.uint8]:
    """Convert CMYK or L*a*b* to uint8 RGB."""
    mode = _PILLOW_MODES[page.photometric]
    if colors.dtype.kind == 'f' or colors.shape[2] != Image.getmodebands(mode):
        raise ValueError(f'{mode} with {colors.shape[2]} bands of {colors.dtype} is not supported')
    high_bytes = (colors >> max(page.bitspersample - 8, 0)).astype(np.uint8)
    if page.photometric == PHOTOMETRIC.ICCLAB:  # a* and b* have an offset of 128 instead of a sign
        high_bytes[..., 1:] ^= 128
    return np.asarray(Image.frombytes(mode, colors.shape[1::-1], high_bytes.tobytes()).convert('RGB'))


def _mask_no_data(colors: NDArray[np.number], page: TiffPage) -> NDArray[np.number]:
    try:
        no_data = float(page.tags['GDAL_NODATA'].value)
    except ValueError:
        return colors
    with np.errstate(over='ignore'):  # the value may exceed float32
        mask = colors == no_data
    return np.where(mask, np.float32('nan'), colors) if mask.any() else colors
