# A small model for CPUs. By default it trains on scenes that it generates under data/scenes.
_base_ = ['_base_/shared_corners.py']

# To train on another dataset, set these here, in a derived config or with --cfg-options.
data_root = None
class_names = None
# The long side that images are resized to. None keeps the sizes in the pipelines.
size = None

# Parameters of the automatic settings of `cornernet train --model`.
preset = dict(
    name='tiny',
    fit=dict(object_side=20, sizes=(256, 1024), min_crop=160, passes=8, max_steps=4000),
    min_steps=600,
    large_batch_gib=7,
)

model = dict(
    backbone=dict(
        type='cornernet_mmdet.HourglassNet',
        num_stacks=1,
        downsample_times=3,
        stage_channels=[32, 48, 64, 96],
        stage_blocks=[1, 1, 1, 1],
        feat_channel=32,
    ),
    data_preprocessor=dict(pad_size_divisor=16),
    bbox_head=dict(num_classes=4, in_channels=32, feat_channels=16, grouping=dict(channels=16)),
)

# Images are resized to a long side of 320.
train_pipeline = _base_.train_pipeline
train_pipeline[2].update(size=192, long_side=320)
test_pipeline = _base_.test_pipeline
test_pipeline[1].update(scale=(320, 320))
tta_pipeline = _base_.tta_pipeline
tta_pipeline[1].transforms[0] = [
    dict(type='Resize', scale=(side, side), keep_ratio=True) for side in (320, 160, 240, 400, 480)
]

# No workers: on a few cores they would compete with the model.
scenes = dict(type='cornernet_mmdet.GeneratedScenes', data_root='data/scenes')
train_dataloader = dict(num_workers=0, persistent_workers=False, dataset=dict(scenes, pipeline=train_pipeline))
val_dataloader = dict(num_workers=0, dataset=dict(scenes, pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(max_iters=2000)
