"""Every TIFF layout and color model decodes to the image that it stores."""

import io
import logging
import struct

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, ImageSequence

from cornernet_mmdet.image_io.decoding import convert_to_bgr, read_header, read_image
from cornernet_mmdet.utils.errors import InputError

from .sample_images import BGR, ENCODINGS, GRAY, GRAY_BGR, RGB

# Lossy codecs and chroma subsampling keep a gradient within a few levels.
GRADIENT = cv2.resize(np.array([[[200, 60, 40], [60, 180, 90]], [[50, 70, 210], [150] * 3]], np.uint8), (48, 32))


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / 'image.tif')


def encode_tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


def compute_max_error(actual, expected):
    return np.abs(actual.astype(int) - expected).max()


@given(
    encoding=st.sampled_from(list(ENCODINGS)),
    band_count=st.sampled_from([3, 4, 5, 8]),
    photometric=st.sampled_from(['rgb', 'minisblack']),
    planarconfig=st.sampled_from(['contig', 'separate']),
    tile=st.sampled_from([None, (16, 16)]),
    compression=st.sampled_from([None, 'lzw', 'zlib', 'zstd', 'packbits']),
    bigtiff=st.booleans(),
    byteorder=st.sampled_from('<>'),
)
def test_layout_does_not_change_pixels(encoding, band_count, **options):
    samples = ENCODINGS[encoding](np.dstack([RGB, *[255 - GRAY] * (band_count - 3)]))
    if options['planarconfig'] == 'separate':
        samples = samples.transpose(2, 0, 1)
    np.testing.assert_array_equal(read_image('image.tif', content=encode_tiff(samples, **options)), BGR)


@pytest.mark.parametrize('compression', [None, 'lzw'])
@pytest.mark.parametrize('encoding', ['uint8', 'uint12', 'uint16'])
def test_planar_rgb_matches_interleaved(encoding, compression, path):
    samples = ENCODINGS[encoding](RGB).transpose(2, 0, 1)
    tifffile.imwrite(path, samples, photometric='rgb', planarconfig='separate', compression=compression)
    np.testing.assert_array_equal(read_image(path), BGR)
    np.testing.assert_array_equal(convert_to_bgr(Image.open(path)), BGR)


@pytest.mark.parametrize('encoding', ENCODINGS)
def test_three_gray_bands_decode_as_rgb(encoding, path):
    tifffile.imwrite(path, ENCODINGS[encoding](RGB), photometric='minisblack', planarconfig='contig')
    np.testing.assert_array_equal(read_image(path), BGR)
    assert read_header(path)[:5] == (40, 24, 1, encoding != 'uint8', False)


def test_two_bands_decode_as_first_band(path):
    tifffile.imwrite(path, RGB[..., :2], photometric='minisblack', planarconfig='contig')
    np.testing.assert_array_equal(read_image(path), GRAY_BGR)


def test_gdal_color_interpretation_orders_bands(path):
    items = [
        f'<Item name="COLORINTERP" sample="{band}" role="colorinterp">{color}</Item>'
        for band, color in enumerate(['Blue', 'Green', 'Red'])
    ]
    tags = [(42112, 's', 0, f'<GDALMetadata>{"".join(items)}</GDALMetadata>')]
    tifffile.imwrite(path, np.dstack([BGR, GRAY]), photometric='minisblack', planarconfig='contig', extratags=tags)
    np.testing.assert_array_equal(read_image(path), BGR)


@pytest.mark.parametrize('encoding', ENCODINGS)
def test_min_is_white_is_inverted(encoding, path):
    tifffile.imwrite(path, ENCODINGS[encoding](255 - GRAY), photometric='miniswhite')
    np.testing.assert_array_equal(read_image(path), GRAY_BGR)


def test_bright_min_is_white_image_stays_bright_in_model_range(path):
    tifffile.imwrite(path, ENCODINGS['uint16'](GRAY // 8), photometric='miniswhite')
    np.testing.assert_array_equal(read_image(path, (0, 2**16)), 255 - GRAY_BGR // 8)


@pytest.mark.parametrize('photometric', ['minisblack', 'miniswhite'])
@pytest.mark.parametrize('bits', [1, 2, 4])
def test_low_bit_depth_spans_black_to_white(bits, photometric, path):
    levels = GRAY >> (8 - bits)
    tifffile.imwrite(path, levels.astype(bool) if bits == 1 else levels, bitspersample=bits, photometric=photometric)
    expected = levels * (255 // (2**bits - 1))
    if photometric == 'miniswhite':
        expected = 255 - expected
    np.testing.assert_array_equal(read_image(path)[..., 0], expected)


@pytest.mark.parametrize(
    'mode, compression',
    [
        *((mode, 'tiff_lzw') for mode in ('P', 'PA', 'LA', 'RGBA', 'CMYK', 'LAB', 'YCbCr')),
        *((mode, 'jpeg') for mode in ('L', 'RGB', 'CMYK', 'YCbCr')),
        *(('1', compression) for compression in ('raw', 'group3', 'group4', 'tiff_ccitt')),
    ],
)
def test_color_models_match_pillow(mode, compression, path):
    Image.fromarray(GRADIENT).convert(mode).save(path, compression=compression)
    assert compute_max_error(read_image(path)[..., ::-1], np.asarray(Image.open(path).convert('RGB'))) <= 1


@pytest.mark.parametrize('compression', ['jpeg', 'lzw'])
@pytest.mark.parametrize('mode', ['RGB', 'YCbCr'])
def test_planar_color_models_are_converted(mode, compression):
    planes = np.asarray(Image.fromarray(GRADIENT).convert(mode)).transpose(2, 0, 1)
    options = dict(photometric=mode.lower(), planarconfig='separate', compression=compression, subsampling=(1, 1))
    content = encode_tiff(planes, **options).replace(b'JFIF', b'none')  # libtiff writes no such marker
    assert compute_max_error(read_image('image.tif', content=content)[..., ::-1], GRADIENT) <= 8


def test_16_bit_cmyk_is_converted(path):
    tifffile.imwrite(path, ENCODINGS['uint16'](np.dstack([255 - RGB, 0 * GRAY])), photometric='separated')
    np.testing.assert_array_equal(read_image(path), BGR)


def test_log_luv_is_converted(path):
    cv2.imwrite(path, ENCODINGS['float32'](GRADIENT), [cv2.IMWRITE_TIFF_COMPRESSION, tifffile.COMPRESSION.SGILOG])
    assert compute_max_error(read_image(path), GRADIENT) <= 4


@pytest.mark.parametrize('orientation', range(1, 9))
@pytest.mark.parametrize('layout', ['planar', 'ycbcr', 'ycbcr_jpeg'])
def test_orientation_tag_is_applied_once(layout, orientation, path):
    image = Image.fromarray(GRADIENT)
    samples, options = dict(
        planar=(ENCODINGS['uint16'](GRADIENT).transpose(2, 0, 1), dict(photometric='rgb', planarconfig='separate')),
        ycbcr=(np.asarray(image.convert('YCbCr')), dict(photometric='ycbcr', subsampling=(1, 1), byteorder='>')),
        ycbcr_jpeg=(GRADIENT, dict(photometric='rgb', compression='jpeg')),
    )[layout]
    tifffile.imwrite(path, samples, extratags=[(274, 'H', 1, orientation)], **options)
    image.getexif()[274] = orientation
    expected = ImageOps.exif_transpose(image)
    assert read_header(path).upright_size == expected.size
    assert compute_max_error(read_image(path)[..., ::-1], np.asarray(expected)) <= 8


@pytest.mark.parametrize('encoding', ['uint8', 'uint16', 'float32'])
def test_premultiplied_alpha_is_unpremultiplied(encoding, path):
    samples = ENCODINGS[encoding](np.dstack([RGB // 3, 0 * GRAY + 85]))
    tifffile.imwrite(path, samples, photometric='rgb', extrasamples=['assocalpha'])
    assert compute_max_error(read_image(path), BGR // 3 * 3) <= 1


@pytest.mark.parametrize('encoding', ['uint8', 'uint16'])
def test_image_in_alpha_is_composited(encoding, path):
    samples = ENCODINGS[encoding](np.dstack([0 * GRAY, GRAY]))
    tifffile.imwrite(path, samples, photometric='minisblack', extrasamples=['unassalpha'])
    np.testing.assert_array_equal(read_image(path), 255 - GRAY_BGR)


@pytest.mark.parametrize(
    'dtype, no_data', [(np.uint16, 65535), (np.int16, -1), (np.float32, 1e20), (np.float32, np.nan), (np.int32, -9999)]
)
def test_no_data_is_black_and_does_not_affect_range(dtype, no_data, path):
    samples = ENCODINGS['uint12'](GRAY).astype(dtype)
    samples[12:] = no_data
    tifffile.imwrite(path, samples, extratags=[(42113, 's', 0, str(no_data))])
    pixels = read_image(path)
    np.testing.assert_array_equal(pixels[:12], GRAY_BGR[:12])
    assert not pixels[12:].any()


@pytest.mark.parametrize('dtype', [np.int8, np.int16, np.int64, np.float16])
def test_signed_samples_keep_their_order(dtype, path):
    tifffile.imwrite(path, (GRAY.astype(int) - 128).astype(dtype))
    np.testing.assert_array_equal(read_image(path), GRAY_BGR)
    assert read_header(path).is_high_bit_depth


@pytest.mark.parametrize('layout', ['overview_last', 'thumbnail_first', 'sub_ifd'])
def test_reduced_pages_are_skipped(layout, path):
    with tifffile.TiffWriter(path) as writer:
        if layout != 'overview_last':
            writer.write(RGB[::4, ::4], subfiletype=1, subifds=int(layout == 'sub_ifd'), metadata=None)
        writer.write(RGB, metadata=None)
        writer.write(RGB[::2, ::2], subfiletype=1, metadata=None)
    np.testing.assert_array_equal(read_image(path), BGR)
    assert read_header(path)[:5] == (40, 24, 1, False, False)


@pytest.mark.parametrize(
    'options',
    [{}, dict(subfiletype=2), dict(truncate=True), dict(imagej=True, truncate=True), dict(volumetric=True)],
    ids=str,
)
def test_stack_header_reports_more_pages(options, path):
    tifffile.imwrite(path, np.stack([GRAY, 255 - GRAY]), photometric='minisblack', **options)
    assert read_header(path).has_more_pages
    np.testing.assert_array_equal(read_image(path), GRAY_BGR)


@pytest.mark.parametrize('is_loaded', [False, True])
def test_pil_pages_keep_their_bit_depth(is_loaded, path):
    tifffile.imwrite(path, ENCODINGS['uint12'](np.stack([RGB, 255 - RGB])), photometric='rgb')
    for frame, expected in zip(ImageSequence.Iterator(Image.open(path)), [BGR, 255 - BGR], strict=True):
        if is_loaded:
            frame.load()
        np.testing.assert_array_equal(convert_to_bgr(frame), expected)


@given(st.floats(0, 1, exclude_max=True), st.sampled_from([None, 'lzw', 'jpeg']), st.sampled_from([None, (16, 16)]))
def test_truncated_file_is_rejected(fraction, compression, tile):
    content = encode_tiff(RGB, compression=compression, tile=tile)
    with pytest.raises(InputError, match=r'image\.tif: the image cannot be read'):
        read_image('image.tif', content=content[: int(len(content) * fraction)])


def test_sparse_tiles_are_black(path):
    tiles = iter([GRAY[:16, :16], None])
    tifffile.imwrite(path, tiles, shape=(16, 32), dtype=np.uint8, tile=(16, 16), compression='zlib')
    np.testing.assert_array_equal(read_image(path)[..., 0], np.pad(GRAY[:16, :16], [(0, 0), (0, 16)]))


def test_short_strip_is_rejected_even_if_logging_is_disabled(path, caplog):
    tifffile.imwrite(path, RGB, compression='lzw')
    with tifffile.TiffFile(path, mode='r+') as tiff:
        tiff.pages.first.tags['StripByteCounts'].overwrite(1000)
    logging.disable()
    try:
        with pytest.raises(InputError, match='truncated strip'):
            read_image(path)
    finally:
        logging.disable(logging.NOTSET)
    tifffile.imread(path)
    assert 'truncated strip' in caplog.text  # the caller's own use of tifffile still logs


@pytest.mark.parametrize('side, message', [(12_000, '128 megapixels'), (11_000, 'limit is 4 GiB')])
def test_oversized_file_is_rejected_from_its_header(side, message):
    samples = np.zeros((24, 24, 40), np.uint8)
    content = encode_tiff(samples, photometric='minisblack', planarconfig='contig', byteorder='<')
    for tag in (256, 257):  # ImageWidth and ImageLength
        content = content.replace(struct.pack('<HHII', tag, 4, 1, 24), struct.pack('<HHII', tag, 4, 1, side))
    with pytest.raises(InputError, match=message):
        read_image('image.tif', content=content)
