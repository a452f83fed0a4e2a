"""Transfer of a checkpoint's weights to a model with other classes or layers."""

import copy
import functools

import cv2
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cornernet_mmdet import Detector
from cornernet_mmdet.checkpoints.finetune import transfer_weights
from cornernet_mmdet.utils.errors import InputError

from .. import original_weights
from ..helpers import build_small_model
from ..processes import read_logged_records
from ..runs import TINY_CONFIG, build_checkpointing_runner, invoke_cli, make_short_run_args

STACK = 'bbox_head.stacks.0'
HEATMAP_LAYERS = [f'{STACK}.top_left.heatmap.out', f'{STACK}.bottom_right.heatmap.out']
CLASS_LAYERS_BY_GROUPING = dict(
    EmbeddingGrouping=HEATMAP_LAYERS,
    TripletGrouping=[*HEATMAP_LAYERS, f'{STACK}.grouping.centre.heatmap.out'],
    VerifierGrouping=[*HEATMAP_LAYERS, f'{STACK}.grouping.rating'],
    SharedVerifierGrouping=[f'{STACK}.grouping.rating'],
)


def find_changed_layers(weights, source_weights):
    changed_keys = [key for key in weights if key not in source_weights or not weights[key].equal(source_weights[key])]
    return {key.rpartition('.')[0] for key in changed_keys}


@functools.cache
def build_per_class_embedding_model(class_count, role):
    """Build a model once for each ``role``, so that the source and the target have different weights."""
    grouping = {'bbox_head.grouping.per_class': True, 'bbox_head.grouping.dimensions': 2}
    return build_small_model(**grouping, **{'bbox_head.num_classes': class_count})


@pytest.mark.parametrize('grouping', CLASS_LAYERS_BY_GROUPING)
@pytest.mark.parametrize('classes', ['xyz', 'xy'])
def test_new_classes_reset_only_class_layers(grouping, classes):
    source_weights = build_small_model(grouping).state_dict()
    model = build_small_model(grouping, **{'bbox_head.num_classes': len(classes)})
    result = transfer_weights(model, source_weights, 'abc', classes)
    assert result.reset == CLASS_LAYERS_BY_GROUPING[grouping]
    assert result.new == []
    assert result.unused == []
    assert find_changed_layers(result.weights, source_weights) == set(result.reset)
    model.load_state_dict(result.weights)


@given(st.lists(st.sampled_from('abcdeAx'), min_size=1, unique=True))
def test_class_rows_are_matched_by_name(classes):
    source_weights = build_per_class_embedding_model(5, 'source').state_dict()
    model = build_per_class_embedding_model(len(classes), 'target')
    initial_weights = copy.deepcopy(model.bbox_head.state_dict(prefix='bbox_head.'))
    weights = transfer_weights(model, source_weights, 'abcde', classes).weights
    for key in (f'{HEATMAP_LAYERS[0]}.weight', f'{STACK}.grouping.top_left_embedding.out.bias'):
        source_rows = source_weights[key].view(5, -1)
        initial_rows = initial_weights[key].view(len(classes), -1)
        expected_rows = [
            initial_rows[label] if name == 'x' else source_rows['abcde'.index(name.lower())]
            for label, name in enumerate(classes)
        ]
        assert torch.equal(weights[key].flatten(), torch.cat(expected_rows))


def test_other_grouping_replaces_only_grouping_layers():
    source_weights = build_small_model().state_dict()
    result = transfer_weights(build_small_model('VerifierGrouping'), source_weights, 'abc', 'abc')
    assert result.format_report() == [
        f'New in the model: {STACK}.grouping',
        f'Not used from the file: {STACK}.grouping',
    ]
    assert all(layer.startswith(f'{STACK}.grouping') for layer in find_changed_layers(result.weights, source_weights))


@pytest.mark.slow
def test_train_command_fine_tunes_authors_weights_with_their_normalization(scenes, tmp_path):
    network = original_weights.Network(channels=(16, 16), blocks=(1, 1))
    network(cv2.imread(str(scenes / 'val/00001.jpg')))
    weights_path = network.save(tmp_path / 'a.pkl')
    arguments = ['train', scenes, '--weights', weights_path, '--epochs', 1, '--size', 96, '--out', tmp_path / 'run']
    with pytest.raises(InputError, match=r'--model is r18, but .* has the preset tiny'):
        invoke_cli(*arguments, '--model', 'r18')
    assert f'New in the model: {HEATMAP_LAYERS[0]}' in invoke_cli(*arguments).stderr

    model = Detector(tmp_path / 'run/best.pth').model
    stem_weight = model.backbone.stem[0].conv.weight
    torch.testing.assert_close(stem_weight, network.weights['pre.0.conv.weight'], atol=2e-2, rtol=0)
    assert torch.equal(model.data_preprocessor.mean, original_weights.MEAN)
    assert not model.data_preprocessor.bgr_to_rgb
    assert model.data_preprocessor.pad_value is None
    assert type(model.bbox_head.stacks[1].grouping).__name__ == 'SharedVerifierGrouping'


@pytest.mark.slow
def test_resume_before_first_checkpoint_applies_load_from_with_reordered_classes(checkpoint, scenes, tmp_path):
    options = make_short_run_args(scenes, tmp_path, 1, f'load_from={checkpoint}', 'class_names=star,box,triangle,disc')
    # mmengine shares one logger and one visualizer among the runs of the same name in a process.
    options += ['experiment_name=reordered_classes', 'visualizer.name=reordered_classes']
    invoke_cli('mmdet', 'train', TINY_CONFIG, '--resume', *options)
    (log_path,) = tmp_path.glob('*/*.log')
    assert 'except for the classes star, box, triangle, disc' in log_path.read_text()
    assert read_logged_records(tmp_path)[-1]['coco/bbox_mAP_50'] > 0.5


def test_load_from_without_matching_layer_is_rejected(scenes, tmp_path):
    torch.save({'fc.weight': torch.zeros(3)}, tmp_path / 'a.pth')
    with pytest.raises(InputError, match=r"Nothing in \S+ fits the model: 'fc\.weight'"):
        build_checkpointing_runner(scenes, tmp_path / 'run', load_from=str(tmp_path / 'a.pth')).train()
