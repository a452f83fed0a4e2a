"""The conversion of a teacher's stored outputs to the targets of an augmented sample."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.datasets.transforms import RandomFlip, Resize
from mmdet.structures import DetDataSample

from cornernet_mmdet.data import RandomScaledCrop
from cornernet_mmdet.data.teacher_targets import (
    Manifest,
    TeacherOutput,
    TeacherTargets,
    count_labeled_repeats,
    warp_features,
    write_manifest,
)
from cornernet_mmdet.engine.loops.replay import flip_batch_randomly
from cornernet_mmdet.models.distillation import FeatureDistillation
from cornernet_mmdet.models.utils import MapShape

from ..helpers import make_sample


def make_coordinate_map(height, width):
    """Return ``[2, height, width]`` with the x and y of each cell's center, from 0 to 1."""
    return np.stack(np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height))


@given(st.integers(100, 300), st.integers(100, 300), st.integers(0, 2**16), st.booleans())
def test_features_follow_pixels_through_augmentation(height, width, seed, resizes_first):
    np.random.seed(seed)
    image = np.ones((height, width, 3), np.float32)
    image[..., :2] = make_coordinate_map(height, width).transpose(1, 2, 0)
    # The image covers the middle half of the teacher's map, whose features are the image's coordinates.
    features = 2 * make_coordinate_map(24, 40) - 0.5
    output = TeacherOutput(features.astype(np.float16), np.float32([[0.25, 0.25], [0.75, 0.75]]), None, None)
    transforms = [RandomScaledCrop(96, long_side=128, pad_value=(0, 0, 0)), RandomFlip(prob=0.5)]
    results = dict(img=image, img_shape=(height, width))
    for transform in [Resize(scale=(150, 120))] * resizes_first + transforms:
        results = transform(results)

    sample_to_image = np.linalg.inv(results['homography_matrix'] @ np.diag([width, height, 1]))
    warped = warp_features(output, sample_to_image, (96, 96)).numpy().transpose(1, 2, 0)
    pixels = results['img']
    cell_centers = (pixels[7::16, 7::16] + pixels[8::16, 8::16]) / 2
    is_inside = cell_centers[..., 2] > 0.999
    assert is_inside.any()
    np.testing.assert_allclose(warped[is_inside], cell_centers[is_inside], atol=0.005)
    is_outside = (pixels[..., 2].reshape(6, 16, 6, 16)[:, 6:10, :, 6:10] == 0).all((1, 3))
    assert not warped[is_outside, 2].any()


def test_replay_flips_features_with_image():
    images = torch.arange(4.0).expand(20, 1, 2, 4).clone()
    samples = [make_sample() for _ in images]
    for sample, image in zip(samples, images, strict=True):
        sample.teacher_features = image.clone()
    flip_batch_randomly(dict(inputs=images, data_samples=samples))
    assert len(images.unique(dim=0)) == 2
    assert torch.equal(torch.stack([sample.teacher_features for sample in samples]), images)


@given(st.integers(1, 10**4), st.integers(0, 10**6))
def test_labeled_images_remain_a_sizable_fraction_of_an_epoch(labeled_count, unlabeled_count):
    repeats = count_labeled_repeats(labeled_count, unlabeled_count)
    fraction = repeats * labeled_count / (repeats * labeled_count + unlabeled_count)
    assert fraction > 0.14
    assert repeats == 1 or fraction < 0.26


def test_box_is_sampled_more_often_the_higher_its_score(tmp_path):
    write_manifest(tmp_path, Manifest('digest', ['a'], 0.4, set(), []))
    targets = TeacherTargets(str(tmp_path))
    samples = [targets.sample_instances([0, 1, 2], [0.19, 0.4, 0.61]) for _ in range(400)]
    assert np.bincount(np.concatenate(samples).astype(int)) / 400 == pytest.approx([0, 0.5, 1], abs=0.06)


def make_distillation_batch(features, mask):
    return [DetDataSample(teacher_features=torch.cat(pair)) for pair in zip(features, mask, strict=True)]


def test_loss_is_unexplained_variance_of_cells_inside_image():
    loss = FeatureDistillation([MapShape(9, 4), MapShape(5, 16), MapShape(9, 32)], channels=3, weight=2)
    student = torch.randn(2, 5, 4, 6)
    mask = (torch.rand(2, 1, 4, 6) < 0.7).float()
    predicted = loss.projection(student).detach()

    def compute_loss(teacher):
        teacher = teacher + 100 * (1 - mask) * torch.randn_like(teacher)
        return loss([None, student, None], make_distillation_batch(teacher, mask), (64, 96)).item()

    assert compute_loss(predicted + 7) == pytest.approx(0, abs=1e-6)
    assert compute_loss(2 * predicted) == pytest.approx(2 * 0.25)
    assert compute_loss(torch.ones_like(predicted)) == 0


def test_batch_without_teacher_features_has_zero_gradient():
    """DDP needs a gradient for every parameter."""
    loss = FeatureDistillation([MapShape(5, 4)], channels=3)
    loss([torch.randn(1, 5, 16, 16)], [DetDataSample()], (64, 64)).backward()
    assert torch.equal(loss.projection.weight.grad, torch.zeros(3, 5, 1, 1))
