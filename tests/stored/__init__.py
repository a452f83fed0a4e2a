"""Stored test assets: files of each format version as the releases wrote them, and one trained model.

``format_1.pth`` and ``format_2.pth`` hold a very narrow tiny model after 400 of 410 steps. ``format_1.onnx`` is the
export of the first.

``format_2_run.zip`` is an unfinished run of ``cornernet train``, after 396 of 400 steps on 40 generated scenes.
``format_2_best.pth`` is its result, and ``format_2.onnx`` the export of that. ``expected.json`` holds what release
0.3.0 predicted with each model on ``scene.jpg``, and that run's holdout and AP.

``tiny_scenes.pth`` serves the tests that need a working detector. It holds ``meta`` and ``state_dict``, with weight
matrices in float16, of the last checkpoint of::

    python tools/train.py configs/cornernet_tiny.py --cfg-options train_cfg.max_iters=300 randomness.seed=0
"""

from pathlib import Path

import torch

_DIRECTORY = Path(__file__).parent
FORMAT_1 = _DIRECTORY / 'format_1.pth'
FORMAT_1_ONNX = _DIRECTORY / 'format_1.onnx'
FORMAT_2 = _DIRECTORY / 'format_2.pth'
FORMAT_2_BEST = _DIRECTORY / 'format_2_best.pth'
FORMAT_2_ONNX = _DIRECTORY / 'format_2.onnx'
SCENE_IMAGE = _DIRECTORY / 'scene.jpg'
TINY_SCENES_CHECKPOINT = _DIRECTORY / 'tiny_scenes.pth'


def write_edited_checkpoint(path, change, source=FORMAT_1):
    """Save a copy of ``source`` at ``path``, after ``change`` has modified its dict in place."""
    content = torch.load(source)
    change(content)
    torch.save(content, path)
    return path
