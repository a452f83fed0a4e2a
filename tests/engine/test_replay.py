"""Repeating each view several times."""

import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.data.flip_config import has_horizontal_flip
from cornernet_mmdet.engine.loops.replay import ReplaySchedule, flip_batch_randomly
from cornernet_mmdet.models import DinoV2
from cornernet_mmdet.training.config_builder import build_training_config
from cornernet_mmdet.training.options import TrainOptions
from cornernet_mmdet.utils.errors import SignalExit

from ..helpers import make_instances, make_sample
from ..runs import build_checkpointing_runner
from .helpers import SignalHook, assert_same_weights, cpu_only


def make_schedule(repeats, capacity, sample_count, image_count):
    schedule = ReplaySchedule(repeats, capacity)
    schedule.fit_to_run(sample_count, image_count)
    return schedule


def list_views(schedule, start_index, stop_index):
    return list(itertools.islice(schedule.iterate_views(start_index, seed=0), stop_index - start_index))


@given(st.integers(1, 8), st.integers(1, 60), st.integers(1, 400), st.integers(1, 100), st.data())
def test_views_are_ordered_fit_capacity_and_cover_all_images(repeats, capacity, sample_count, image_count, data):
    schedule = make_schedule(repeats, capacity, sample_count, image_count)
    views = list_views(schedule, 0, sample_count)
    view_count = len(set(views))
    assert list(dict.fromkeys(views)) == list(range(view_count))
    assert all(newest - view < capacity for view, newest in zip(views, itertools.accumulate(views, max), strict=True))
    assert 0 <= view_count - max(sample_count / repeats, min(sample_count, image_count)) <= 1
    assert schedule.compute_cost(sample_count) == sample_count + 3 * view_count

    start_index = data.draw(st.integers(0, sample_count))
    resumed_schedule = make_schedule(repeats, capacity, sample_count, image_count)
    assert list_views(resumed_schedule, start_index, sample_count) == views[start_index:]


def test_views_repeat_equally_if_all_fit_capacity():
    schedule = make_schedule(repeats=5, capacity=100, sample_count=200, image_count=10)
    assert Counter(list_views(schedule, 0, 200)) == dict.fromkeys(range(40), 5)


def test_frozen_window_repeats_previous_views():
    schedule = ReplaySchedule(repeats=5, capacity=100)
    views = schedule.iterate_views(0, seed=0)
    assert list(itertools.islice(views, 7)) == list(range(7))
    schedule.freeze_window()
    assert Counter(itertools.islice(views, 21)) == dict.fromkeys(range(7), 3)


def test_flip_keeps_boxes_and_ignored_boxes_aligned_with_image():
    images = torch.zeros(20, 1, 8, 10)
    images[..., 2:5, 1:4] = 1
    samples = [make_sample([1, 2, 4, 5]) for _ in images]
    for sample in samples:
        sample.ignored_instances = make_instances([1, 2, 4, 5])
    flip_batch_randomly(dict(inputs=images, data_samples=samples))
    assert {sample.gt_instances.bboxes[0, 0].item() for sample in samples} == {1, 6}
    for image, sample in zip(images, samples, strict=True):
        x1, y1, x2, y2 = sample.gt_instances.bboxes[0].int().tolist()
        assert image[0, y1:y2, x1:x2].sum() == 9
        assert torch.equal(sample.gt_instances.bboxes, sample.ignored_instances.bboxes)


@pytest.mark.parametrize('flip, expected', [(None, True), (False, False)])
def test_flip_option_controls_replay_flip(flip, expected, scenes):
    cfg = build_training_config(DatasetReader(scenes), TrainOptions(gpus=0, flip=flip))
    assert has_horizontal_flip(cfg) == expected


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize('has_bf16', [False, True])
def test_replay_encodes_each_view_once_and_resumes_exactly(has_bf16, scenes, tmp_path, monkeypatch):
    def build_runner(directory_name, **overrides):
        options = {
            'train_cfg.type': 'cornernet_mmdet.StepLoop',
            'train_cfg.replay': dict(repeats=3, megapixels=1),
            'train_cfg.val_interval': 6,
            'val_dataloader.dataset.indices': 1,
            'default_hooks.checkpoint.interval': 9,
            'default_hooks.checkpoint.save_best': None,
        }
        return build_checkpointing_runner(
            scenes, tmp_path / directory_name, name='cornernet_dino', **options, **overrides
        )

    training_batch_sizes = []
    compute_tokens = DinoV2.compute_tokens

    def count_and_compute_tokens(backbone, images):
        if backbone.training:
            training_batch_sizes.append(len(images))
        return compute_tokens(backbone, images)

    monkeypatch.setattr(DinoV2, 'compute_tokens', count_and_compute_tokens)
    monkeypatch.setattr('cornernet_mmdet.compat.has_bf16', lambda device: has_bf16)
    build_runner('uninterrupted').train()
    assert sum(training_batch_sizes) == 6 + 2 * 12  # the views of 18 samples, and 12 flip examples with their flips
    for step in (2, 5):
        runner = build_runner('interrupted', resume=True)
        runner.register_hook(SignalHook(step))
        with pytest.raises(SignalExit):
            runner.train()
    build_runner('interrupted', resume=True, **{'train_dataloader.num_workers': 1}).train()
    assert_same_weights(tmp_path / 'uninterrupted', tmp_path / 'interrupted')
