"""Tiles are used by default only if they give better predictions than the full image."""

import numpy as np
import pytest

from cornernet_mmdet import Detector
from cornernet_mmdet.inference.auto_tiling import has_wide_field_of_view
from cornernet_mmdet.inference.backends import Backend
from cornernet_mmdet.spec import DataProfile, ModelSpec, Preprocessing
from cornernet_mmdet.utils.box_predictions import BoxPredictions


class FixedScoreBackend(Backend):
    """Predicts 30 small boxes in every view, with one score for full images and another for tiles."""

    def __init__(self, score_thr, full_view_score, tile_score):
        profile = DataProfile((640, 480), 640, 4 / 3, 0.2, 100, None)
        self.spec = ModelSpec(('cell',), Preprocessing((320, 320)), score_thr=score_thr, profile=profile)
        self.full_view_score = full_view_score
        self.tile_score = tile_score

    def detect(self, images, scale_factor, max_boxes, min_score):
        boxes = np.float32([[300, 200 + 5 * index, 320, 204 + 5 * index] for index in range(30)])
        scores = np.full(30, self.tile_score if scale_factor else self.full_view_score, np.float32)
        return [(BoxPredictions(boxes, scores, np.zeros(30, int)), 0) for _ in images]


@pytest.mark.parametrize('shape', [(960, 1280), (1920, 2560), (640, 2560)], ids=['2x', '4x', 'strip'])
@pytest.mark.parametrize(
    'score_thr, full_view_score, tile_score, expects_tiles',
    [
        pytest.param(0.19, 0.26, 0.26, False, id='weak model, enlarged photo'),
        pytest.param(0.19, 0.23, 0.27, True, id='weak model, mosaic'),
        pytest.param(0.44, 0.70, 0.50, False, id='good model, enlarged photo'),
        pytest.param(0.44, 0.70, 0.70, True, id='good model, mosaic'),
    ],
)
def test_default_tiling_follows_scores_and_ignores_score_thr(
    shape, score_thr, full_view_score, tile_score, expects_tiles
):
    detector = Detector(FixedScoreBackend(score_thr, full_view_score, tile_score))
    image = np.zeros((*shape, 3), np.uint8)
    assert detector(image).origin.tiled is expects_tiles
    assert detector(image, score_thr=0).origin.tiled is expects_tiles


@pytest.mark.parametrize(
    'probe_scores, tile_count, full_view_scores, expected',
    [
        pytest.param([[0.7] * 15], 1, [0.7] * 10, False, id='equal scores, slightly more boxes'),
        pytest.param([[0.7] * 26], 1, [0.7] * 10, True, id='equal scores, many more boxes'),
        pytest.param([[0.7, 0.6, 0.6]] * 5, 50, [0.65, 0.6, 0.6], True, id='boxes in every probed tile'),
        pytest.param([[0.6]] + [[]] * 49, 50, [], True, id='one confident box, empty full view'),
        pytest.param([[0.5]] + [[0.2]] * 4, 50, [0.65, 0.6], False, id='lower scores'),
        pytest.param([[0.4]] * 3 + [[]] * 47, 50, [], False, id='few weak boxes, empty full view'),
    ],
)
def test_wide_field_of_view_requires_more_boxes_or_higher_score(probe_scores, tile_count, full_view_scores, expected):
    def make_view(scores):
        return BoxPredictions(None, np.float32(scores), None)

    probe_views = list(map(make_view, probe_scores))
    assert has_wide_field_of_view(probe_views, tile_count, make_view(full_view_scores), 0.35) is expected
