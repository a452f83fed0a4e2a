"""The synthetic data and the configs that the benchmarks compare."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmdet.registry import MODELS
from mmengine.config import Config
from numpy.typing import NDArray

from cornernet_mmdet.data import LabelledImages
from cornernet_mmdet.data.synthetic import draw_scene
from cornernet_mmdet.models.utils.feature_shapes import infer_output_shapes

CLASSES = LabelledImages.METAINFO['classes']
_CONFIG_DIRECTORY = Path(__file__).parents[1] / 'configs'
_MMDET_CORNERNET_CONFIG = 'cornernet/cornernet_hourglass104_8xb6-210e-mstest_coco.py'
_IMAGE_SIZE = (640, 480)
_DISTINCT_IMAGE_COUNT = 32


def generate_photo(width: int, height: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return a synthetic scene with enough noise to compress like a photograph."""
    image = cv2.resize(draw_scene(rng)[0], (width, height))
    return np.asarray(cv2.add(image, rng.integers(0, 12, image.shape, np.uint8)), np.uint8)


def read_coco_objects(coco_path: Path) -> tuple[list[str], list[NDArray[np.float64]]]:
    """Return a COCO file's class names, and ``[N, 5]`` x, y, width, height and label for each image with objects."""
    content = json.loads(coco_path.read_text())
    label_by_id = {category['id']: label for label, category in enumerate(content['categories'])}
    rows_by_image: dict[int, list[list[float]]] = {}
    for annotation in content['annotations']:
        row = [*annotation['bbox'], label_by_id[annotation['category_id']]]
        rows_by_image.setdefault(annotation['image_id'], []).append(row)
    class_names = [category['name'] for category in content['categories']]
    return class_names, [np.array(rows, np.float64) for rows in rows_by_image.values()]


def write_dataset(root: Path, coco_path: Path, image_count: int, boxes_per_image: int | None = None) -> None:
    """Write a train split of 640x480 JPEGs, with boxes sampled from the COCO file ``coco_path``.

    Each image gets the boxes of one random COCO image, or ``boxes_per_image`` random boxes if that is set.
    """
    rng = np.random.default_rng(0)
    _, coco_objects = read_coco_objects(coco_path)
    all_objects = np.concatenate(coco_objects)
    for directory in ('train', 'annotations'):
        (root / directory).mkdir(parents=True)
    jpegs = [
        cv2.imencode('.jpg', generate_photo(*_IMAGE_SIZE, rng), [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()
        for _ in range(_DISTINCT_IMAGE_COUNT)
    ]
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(image_count):
        (root / 'train' / f'{image_id}.jpg').write_bytes(jpegs[image_id % len(jpegs)])
        images.append(dict(id=image_id, file_name=f'{image_id}.jpg', width=_IMAGE_SIZE[0], height=_IMAGE_SIZE[1]))
        if boxes_per_image:
            objects = all_objects[rng.integers(len(all_objects), size=boxes_per_image)]
        else:
            objects = coco_objects[rng.integers(len(coco_objects))]
        box_sizes = np.clip(objects[:, 2:4], 2, _IMAGE_SIZE)
        boxes = np.hstack([np.minimum(objects[:, :2], _IMAGE_SIZE - box_sizes), box_sizes])
        for box, label in zip(boxes.tolist(), objects[:, 4].astype(int).tolist(), strict=True):
            ids = dict(id=len(annotations), image_id=image_id, category_id=label)
            annotations.append(dict(ids, bbox=box, area=box[2] * box[3]))
    categories = [dict(id=label, name=name) for label, name in enumerate(CLASSES)]
    content = dict(images=images, annotations=annotations, categories=categories)
    (root / 'annotations/train.json').write_text(json.dumps(content))


def build_plugin_config(preset: str, **overrides: Any) -> Config:
    """Return our config for ``preset``, with 80 classes, no test-time flip and no pretrained weights."""
    cfg = Config.fromfile(_CONFIG_DIRECTORY / f'cornernet_{preset}.py')
    cfg.model.backbone.pop('init_cfg', None)
    cfg.merge_from_dict({'model.test_cfg.flip': False, 'model.bbox_head.num_classes': len(CLASSES), **overrides})
    if preset == 'hg104_verified':  # it is compared with the paper's model, so it gets the same input size
        cfg.model.data_preprocessor.update(test_margin=0)
    return cfg


def load_mmdet_config(relative_path: str) -> Config:
    """Load one of the configs that the mmdet package ships."""
    return Config.fromfile(str(files('mmdet') / '.mim' / 'configs' / relative_path))


def build_mmdet_cornernet_config(preset: str = 'hg104') -> Config:
    """Return MMDetection's CornerNet config: unchanged for ``hg104``, else with our backbone, neck and pipeline."""
    cfg = load_mmdet_config(_MMDET_CORNERNET_CONFIG)
    if preset == 'hg104':
        return cfg
    plugin_cfg = build_plugin_config(preset)
    cfg.model.update(neck=plugin_cfg.model.get('neck'))
    if cfg.model.neck:  # MMDetection's detector does not infer these settings
        backbone_shapes = infer_output_shapes(MODELS.build(plugin_cfg.model.backbone))
        cfg.model.neck.update(out_indices=[0], in_channels=[shape.channels for shape in backbone_shapes])
        head_channels = plugin_cfg.model.neck.channels[0]
    else:
        head_channels = plugin_cfg.model.bbox_head.in_channels
    cfg.model.backbone = plugin_cfg.model.backbone
    cfg.model.bbox_head.update(in_channels=head_channels, num_feat_levels=1)
    cfg.test_dataloader.dataset.pipeline[1].test_pad_mode = ['size_divisor', 32]
    cfg.train_dataloader.batch_size = plugin_cfg.train_dataloader.batch_size
    cfg.train_dataloader.dataset.pipeline = plugin_cfg.train_dataloader.dataset.pipeline
    return cfg


def replace_crop_with_resize(cfg: Config) -> None:
    """Make the training pipeline resize whole images instead of cropping them, so that every box reaches the loss."""
    dataset = cfg.train_dataloader.dataset
    resize = dict(type='Resize', scale=(511, 511), keep_ratio=False)
    dataset.pipeline = [resize if 'Crop' in transform['type'] else transform for transform in dataset.pipeline]
