"""Decoding formats other than TIFF: bit depths, alpha, PIL images and the size limit."""

import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from cornernet_mmdet.image_io.decoding import convert_to_bgr, read_header, read_image
from cornernet_mmdet.utils.errors import InputError

from .sample_images import BGR, ENCODINGS, GRAY, GRAY_BGR, RGB

PNG_12_BIT = imagecodecs.png_encode(ENCODINGS['uint12'](RGB))


@pytest.mark.parametrize(
    'gray, alpha, expected', [(GRAY, 255 - GRAY, GRAY_BGR), (0 * GRAY, GRAY, 255 - GRAY_BGR)], ids=['gray', 'alpha']
)
def test_16_bit_gray_alpha_png_is_decoded(gray, alpha, expected):
    content = imagecodecs.png_encode(ENCODINGS['uint16'](np.dstack([gray, alpha])))
    np.testing.assert_array_equal(read_image('image.png', content=content), expected)


@pytest.mark.parametrize(
    'mode, value', [('L', 100), ('LA', (100, 255)), ('RGBA', (100, 100, 100, 255)), ('I;16', 25700)]
)
def test_gray_alpha_and_16_bit_modes_decode_to_bgr(mode, value, tmp_path):
    path = tmp_path / 'ü.PNG'
    Image.new(mode, (5, 4), value).save(path)
    np.testing.assert_array_equal(read_image(str(path)), np.full((4, 5, 3), 100))


def test_image_stored_only_in_alpha_is_composited():
    image = Image.fromarray(np.dstack([np.zeros_like(RGB), GRAY]))
    np.testing.assert_array_equal(convert_to_bgr(image), 255 - GRAY_BGR)


def test_12_bit_color_in_16_bit_jpeg_2000_is_scaled():
    content = imagecodecs.jpeg2k_encode(ENCODINGS['uint12'](RGB), codecformat='jp2', reversible=True)
    np.testing.assert_array_equal(read_image('image.jp2', content=content), BGR)


def test_pil_image_from_memory_keeps_its_bit_depth_and_still_loads():
    image = Image.open(io.BytesIO(PNG_12_BIT))
    np.testing.assert_array_equal(convert_to_bgr(image), BGR)
    np.testing.assert_array_equal(np.asarray(image), RGB >> 4)


def test_loaded_pil_image_keeps_its_bit_depth_until_modified(tmp_path):
    path = tmp_path / 'image.png'
    path.write_bytes(PNG_12_BIT)
    with Image.open(path) as image:
        image.load()
    np.testing.assert_array_equal(convert_to_bgr(image), BGR)
    image.paste('red', (0, 0, 9, 9))
    np.testing.assert_array_equal(convert_to_bgr(image), np.asarray(image)[..., ::-1])


def write_blank_bitmap(directory, side):
    """Write a square PBM image as a sparse file. ``side`` must be a multiple of 8."""
    path = directory / 'image.pbm'
    with path.open('wb') as file:
        header_size = file.write(f'P4\n{side} {side}\n'.encode())
        file.truncate(header_size + side * side // 8)
    return path


def test_image_over_pixel_limit_is_rejected(tmp_path):
    with pytest.raises(InputError, match='128 megapixels'):
        read_image(str(write_blank_bitmap(tmp_path, 12_000)))


def test_100_megapixels_raise_no_warning_in_threads(tmp_path):
    path = write_blank_bitmap(tmp_path, 10_000)
    with warnings.catch_warnings(action='error'), ThreadPoolExecutor(4) as pool:
        assert {header.upright_size for header in pool.map(read_header, [str(path)] * 8)} == {(10_000, 10_000)}
    with pytest.warns(Image.DecompressionBombWarning), Image.open(path):  # the caller's own use of Pillow still warns
        pass


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'tif', 'webp', 'avif', 'gif', 'bmp', 'jp2'])
def test_pillow_limit_does_not_apply_to_decoding(suffix, tmp_path, monkeypatch):
    path = tmp_path / f'image.{suffix}'
    Image.fromarray(RGB).save(path)
    image = Image.open(path)
    monkeypatch.setattr(Image, 'MAX_IMAGE_PIXELS', GRAY.size - 1)
    with warnings.catch_warnings(action='error', category=Image.DecompressionBombWarning):
        np.testing.assert_array_equal(read_image(str(path)), convert_to_bgr(image))
