"""Helpers that read a dataset into plain values for comparison."""

import os

from cornernet_mmdet.annotations.dataset_reader import DatasetReader
from cornernet_mmdet.data import LabelledImages

from ..dataset_writers import CLASS_NAMES


def load_samples(root, split, classes=CLASS_NAMES):
    """Return {file name: (size, boxes)} as the training dataset loads ``split``. ``root`` may be a list of datasets."""
    roots = root if isinstance(root, list) else [root]
    dataset = LabelledImages(
        data_root=str(roots[0]),
        more_roots=[str(path) for path in roots[1:]],
        split=split,
        metainfo=dict(classes=classes),
        serialize_data=False,  # serialization runs a full garbage collection
    )
    samples = {}
    for info in map(dataset.get_data_info, range(len(dataset))):
        boxes = [(classes[instance['bbox_label']], *instance['bbox']) for instance in info['instances']]
        samples[os.path.basename(info['img_path'])] = ((info['width'], info['height']), boxes)
    return samples


def load_boxes(root, split, file_name, classes=CLASS_NAMES):
    """Return the (class name, x1, y1, x2, y2) of each box that the training dataset loads for one image."""
    _, boxes = load_samples(root, split, classes)[file_name]
    return boxes


def list_image_names(table):
    return [os.path.basename(path) for path in table.paths]


def read_warnings(root):
    """Return all warnings of a dataset as one string."""
    return '\n'.join(DatasetReader(root).collect_warnings())
