"""Training and prediction see the same pixels, whatever the file format, bit depth and orientation."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from cornernet_mmdet import Detector
from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.data import LabelledImages
from cornernet_mmdet.data.size_config import apply_size
from cornernet_mmdet.data.transforms.augmentation import RandomScaledCrop
from cornernet_mmdet.image_io.decoding import convert_to_bgr, read_header, read_image
from cornernet_mmdet.utils.errors import InputError

from ..annotations.dataset_views import load_samples
from ..dataset_writers import make_coco_dict, write_file
from ..helpers import load_config
from ..runs import build_checkpointing_runner
from ..stored import FORMAT_1, FORMAT_2, write_edited_checkpoint
from .sample_images import BGR, ENCODINGS, GRAY, RGB

XMP_ROTATE_90 = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
HIGH_BIT_DEPTH_ENCODINGS = dict(
    uint10=lambda image: image.astype(np.uint16) << 2,
    uint12=lambda image: (image * (4095 / 255)).round().astype(np.uint16),
    uint14=lambda image: image.astype(np.uint16) << 6,
    uint16=ENCODINGS['uint16'],
    int16=lambda image: image.astype(np.int16) * 8 - 1000,
    int32=lambda image: image.astype(np.int32) << 4,
    normalized_float=ENCODINGS['float32'],
    float_of_8_bits=lambda image: image.astype(np.float32),
    float_of_12_bits=lambda image: image.astype(np.float32) * 16,
)


@pytest.fixture(scope='module')
def detector():
    return Detector(FORMAT_1)


def load_for_training(path):
    """Annotate the image at ``path``, validate it, and return the pixels that the training pipeline loads."""
    content = make_coco_dict({path.name: (read_header(str(path)).upright_size, [('no', 1, 1, 9, 9)])})
    write_file(path.parent / 'train.json', json.dumps(content))
    assert DatasetReader(path.parent, decode=True).get_classes() == ['no']
    dataset = LabelledImages(
        data_root=str(path.parent),
        metainfo=dict(classes=['no']),
        pipeline=[dict(type='LoadImageFromFile')],
        serialize_data=False,  # serialization runs a full garbage collection
    )
    return dataset[0]['img']


@pytest.mark.parametrize(
    'file_name, mode',
    [
        *(('a.jpg', mode) for mode in ('RGB', 'L', 'CMYK')),
        *(('a.png', mode) for mode in ('RGB', 'RGBA', 'P', '1', 'LA')),
        *((name, 'RGB') for name in ('a.jfif', 'a.avif', 'a.gif', 'a.webp', 'a.bmp', 'a.tif', 'a.ppm', 'a.jp2')),
    ],
)
def test_path_pil_image_and_training_give_same_pixels(file_name, mode, tmp_path):
    path = tmp_path / file_name
    Image.fromarray(RGB).convert(mode).save(path)
    expected = np.asarray(Image.open(path).convert('RGB'))[..., ::-1]
    np.testing.assert_array_equal(read_image(str(path)), expected)
    np.testing.assert_array_equal(convert_to_bgr(Image.open(path)), expected)
    np.testing.assert_array_equal(convert_to_bgr(Image.open(path).copy()), expected)
    np.testing.assert_array_equal(load_for_training(path), expected)


def test_pil_image_and_path_give_same_boxes(detector, scenes):
    path = scenes / 'val/00001.jpg'
    np.testing.assert_array_equal(detector(Image.open(path), 0).boxes, detector(path, 0).boxes)


@pytest.mark.parametrize('is_gray', [False, True])
@pytest.mark.parametrize('encoding', HIGH_BIT_DEPTH_ENCODINGS)
def test_high_bit_depth_image_gives_8_bit_pixels(encoding, is_gray, tmp_path):
    image = BGR[..., :1] if is_gray else BGR
    expected = np.broadcast_to(image, BGR.shape)
    samples = HIGH_BIT_DEPTH_ENCODINGS[encoding](image)
    params_by_file_name = {'a.tif': [cv2.IMWRITE_TIFF_COMPRESSION, 1]}
    if samples.dtype == np.uint16:
        params_by_file_name['a.png'] = []
    for file_name, params in params_by_file_name.items():
        path = tmp_path / file_name
        cv2.imwrite(str(path), samples, params)
        np.testing.assert_array_equal(read_image(str(path)), expected)
        np.testing.assert_array_equal(load_for_training(path), expected)
        if is_gray or samples.dtype == np.uint16:  # Pillow opens no other layout
            np.testing.assert_array_equal(convert_to_bgr(Image.open(path)), expected)


@pytest.mark.slow
def test_training_pixel_range_applies_to_validation_test_and_prediction(scenes, tmp_path):
    data_root = tmp_path / 'data'
    for split, shift in dict(train=4, val=1).items():  # val alone would be detected as 10-bit
        annotations = (scenes / f'annotations/{split}.json').read_text()
        write_file(data_root / f'annotations/{split}.json', annotations.replace('jpg', 'png'))
        (data_root / split).mkdir()
        for path in scenes.glob(f'{split}/*'):
            samples = cv2.imread(str(path)).astype(np.uint16) << shift
            cv2.imwrite(str(data_root / split / f'{path.stem}.png'), samples, [cv2.IMWRITE_PNG_COMPRESSION, 0])
    train_runner = build_checkpointing_runner(data_root, tmp_path / 'run', **{'train_cfg.max_iters': 3})
    train_runner.train()
    assert train_runner.val_dataloader.dataset[0]['inputs'].max() <= 31

    checkpoint_path = tmp_path / 'run/iter_3.pth'
    detector = Detector(checkpoint_path)
    assert detector.spec.pixel_range == (0, 4096)
    assert detector.spec.magnification == 96 / 320
    expected_scores = detector(cv2.imread(str(scenes / 'val/00001.jpg')) // 8, 0).scores
    np.testing.assert_array_equal(detector(data_root / 'val/00001.png', 0).scores, expected_scores)

    test_runner = build_checkpointing_runner(data_root, tmp_path / 'test', load_from=str(checkpoint_path))
    test_runner.test()
    assert test_runner.test_dataloader.dataset[0]['inputs'].max() <= 31


@pytest.mark.parametrize('orientation', range(1, 9))
@pytest.mark.parametrize(
    'file_name, is_16_bit', [('a.tif', False), ('a.tif', True), ('a.png', True), ('a.webp', False)]
)
def test_exif_orientation_applies_to_header_and_pixels(file_name, is_16_bit, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x112] = orientation
    path = tmp_path / file_name
    Image.fromarray(GRAY.astype(np.uint16) << 8 if is_16_bit else GRAY).save(path, exif=exif, lossless=True)
    reference = Image.fromarray(GRAY)
    reference.info['exif'] = exif.tobytes()
    upright = ImageOps.exif_transpose(reference)
    assert read_header(str(path)).upright_size == upright.size
    for pixels in (read_image(str(path)), convert_to_bgr(Image.open(path)), load_for_training(path)):
        np.testing.assert_array_equal(pixels[..., 0], np.asarray(upright))


@pytest.mark.parametrize('tool_applied_xmp', [False, True])
@pytest.mark.parametrize('file_name', ['a.jpg', 'a.tif'])
def test_xmp_orientation_is_ignored_for_pixels_and_undone_for_boxes(file_name, tool_applied_xmp, tmp_path):
    path = tmp_path / file_name
    stored = Image.new('L', (64, 40))
    stored.paste(255, (8, 8, 24, 16))
    stored.save(path, xmp=XMP_ROTATE_90, tiffinfo={700: XMP_ROTATE_90})
    displayed = stored.transpose(Image.Transpose.ROTATE_270) if tool_applied_xmp else stored
    content = make_coco_dict({file_name: (displayed.size, [('no', *displayed.getbbox())])})
    write_file(tmp_path / 'val.json', json.dumps(content))
    assert load_samples(tmp_path, 'val')[file_name] == ((64, 40), [('no', 8, 8, 24, 16)])
    assert Image.fromarray(read_image(str(path))[..., 0] > 127).getbbox() == (8, 8, 24, 16)


def test_multipage_file_is_rejected_as_single_image(detector, tmp_path):
    path = tmp_path / 'a.tif'
    Image.fromarray(RGB).save(path, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    with pytest.raises(InputError, match='several pages'):
        detector(path)
    image = Image.open(path)
    image.seek(1)
    np.testing.assert_array_equal(convert_to_bgr(image), 255 - BGR)


def test_large_image_has_same_scale_in_training_and_testing():
    sample = dict(img=np.zeros((2200, 3070, 3), np.uint8), gt_bboxes=np.array([[1400, 1000, 1600, 1200]], np.float32))
    (box,) = RandomScaledCrop(1535, [1], border=9999)(sample)['gt_bboxes']
    assert (box[2:] - box[:2]).tolist() == pytest.approx([100, 100], abs=1)

    native_size_cfg = load_config('cornernet_hg104', **{'model.data_preprocessor.max_side': 4000})
    apply_size(native_size_cfg)
    assert native_size_cfg.train_dataloader.dataset.pipeline[2].max_side == 4000

    resizing_cfg = load_config('cornernet_r18')
    resizing_cfg.train_dataloader.dataset.pipeline[2].long_side = 2048
    apply_size(resizing_cfg)
    assert resizing_cfg.model.data_preprocessor.max_side == 2048


def test_checkpoint_with_invalid_data_profile_is_rejected(tmp_path):
    def set_invalid_image_size(checkpoint):
        checkpoint['meta']['spec']['profile'].update(usual_size=[0, 0])

    path = write_edited_checkpoint(tmp_path / 'a.pth', set_invalid_image_size, FORMAT_2)
    with pytest.raises(InputError, match=r'profile\.usual_size.* got 0'):
        Detector(path)
