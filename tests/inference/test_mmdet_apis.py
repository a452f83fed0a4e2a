"""MMDetection's ``inference_detector`` and ``DetInferencer`` decode images as ``Detector`` does."""

import cv2
import numpy as np
import pytest
import tifffile
import torch
from mmcv.transforms import LoadImageFromFile
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine import Config
from PIL import ExifTags, Image

from cornernet_mmdet import Detector

from ..stored import FORMAT_2, write_edited_checkpoint

pytestmark = pytest.mark.usefixtures('float32')
FILE_NAMES = ['12_bit.png', 'dark.png', 'planar.tif', 'float.tif', 'rotated.webp', 'image.avif', 'alpha.png']


@pytest.fixture(scope='module')
def run_directory(scenes, tmp_path_factory):
    """A released checkpoint for 12-bit images with its config, and files that mmcv's decoder misreads or rejects."""
    directory = tmp_path_factory.mktemp('run')
    write_edited_checkpoint(
        directory / 'best.pth',
        lambda content: content['meta']['spec']['profile'].update(pixel_range=[0, 4096]),
        FORMAT_2,
    )
    (directory / 'config.py').write_text(torch.load(FORMAT_2)['meta']['cfg'])
    bgr = cv2.imread(str(scenes / 'val/00001.jpg'))
    rgb = bgr[..., ::-1]
    cv2.imwrite(str(directory / '12_bit.png'), bgr.astype(np.uint16) << 4)
    cv2.imwrite(str(directory / 'dark.png'), bgr.astype(np.uint16) << 2)  # would be mistaken for 10 bits
    cv2.imwrite(str(directory / 'alpha.png'), np.dstack([0 * bgr, bgr[..., 0]]))
    planes = rgb.transpose(2, 0, 1).astype(np.uint16) << 4
    tifffile.imwrite(directory / 'planar.tif', planes, photometric='rgb', planarconfig='separate')
    tifffile.imwrite(directory / 'float.tif', rgb.astype(np.float32) * 16, photometric='rgb')
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name in ('rotated.webp', 'image.avif'):
        Image.fromarray(rgb).save(directory / name, exif=exif, speed=10)
    return directory


@pytest.fixture(scope='module')
def detector(run_directory):
    return Detector(run_directory / 'best.pth', device='cpu')


@pytest.fixture(scope='module')
def model(run_directory):
    return init_detector(str(run_directory / 'config.py'), str(run_directory / 'best.pth'), device='cpu')


@pytest.fixture(scope='module')
def inferencer(run_directory):
    paths = str(run_directory / 'config.py'), str(run_directory / 'best.pth')
    return DetInferencer(*paths, device='cpu', show_progress=False)


@pytest.mark.parametrize('name', [*FILE_NAMES, 'array'])
def test_mmdet_apis_match_detector(name, run_directory, detector, model, inferencer):
    image = str(run_directory / name)
    if name == 'array':
        image = cv2.imread(str(run_directory / 'dark.png'), cv2.IMREAD_UNCHANGED)
    expected = detector(image, 0)
    assert len(expected.boxes) > 0
    for sample in (inference_detector(model, image), inferencer(image, return_datasamples=True)['predictions'][0]):
        np.testing.assert_allclose(sample.pred_instances.bboxes[:5], expected.boxes[:5], atol=0.01)
        np.testing.assert_allclose(sample.pred_instances.scores[:5], expected.scores[:5], atol=1e-4)


def test_det_inferencer_draws_on_decoded_pixels(run_directory, scenes, inferencer):
    (drawn,) = inferencer(str(run_directory / 'planar.tif'), return_vis=True, draw_pred=False)['visualization']
    np.testing.assert_array_equal(drawn[..., ::-1], cv2.imread(str(scenes / 'val/00001.jpg')))


def test_other_models_keep_mmcv_loader(run_directory, inferencer, monkeypatch):
    monkeypatch.setattr(inferencer, 'model', torch.nn.Identity())
    pipeline = inferencer._init_pipeline(Config.fromfile(run_directory / 'config.py'))
    assert type(pipeline.transforms[0].from_file) is LoadImageFromFile
