# The model that benchmarks.accuracy compares groupings on: the tiny preset's backbone, with per-class corner heatmaps
# and the training recipe of the long runs.
_base_ = ['../../configs/_base_/short_run.py']

data_root = None
class_names = None

model = dict(
    data_preprocessor=dict(pad_size_divisor=32, test_margin=16),
    backbone=dict(
        type='cornernet_mmdet.HourglassNet',
        num_stacks=1,
        downsample_times=3,
        stage_channels=[32, 48, 64, 96],
        stage_blocks=[1, 1, 1, 1],
        feat_channel=32,
    ),
    bbox_head=dict(in_channels=32, grouping=dict(channels=24, hidden=128, samples=150)),
)

size = 320
train_pipeline = _base_.train_pipeline
train_pipeline[2].update(size=192, border=64)
train_dataloader = dict(num_workers=0, persistent_workers=False, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(num_workers=0)

train_cfg = dict(max_iters=2000)
optim_wrapper = dict(optimizer=dict(lr=4e-3))
