# Base recipe of all models with the verifier. The schedulers have no end, so they span the whole run.
_base_ = ['runtime.py', 'coco.py']

model = dict(
    type='cornernet_mmdet.CornerNet',
    fast=True,
    data_preprocessor=dict(type='cornernet_mmdet.CornerDataPreprocessor', pad_size_divisor=64, test_margin=32),
    bbox_head=dict(
        type='cornernet_mmdet.CornerHead',
        num_classes=80,
        centroid_radius=2,
        grouping=dict(type='cornernet_mmdet.VerifierGrouping'),
    ),
    test_cfg=dict(
        corner_topk=100,
        score_thr=0.03,
        max_per_img=100,
        nms=dict(type='soft_nms', method='gaussian', sigma=1.0),
        flip=False,
    ),
)

# Images are resized to a long side of 640.
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='cornernet_mmdet.RandomScaledCrop', size=512, long_side=640),
    dict(type='cornernet_mmdet.ColourJitter', strength=0.2),
    dict(type='RandomFlip', prob=0.5),  # last, because OpenCV is slow on its negative-stride output
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(640, 640), keep_ratio=True),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='PackDetInputs'),
]
tta_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(
        type='TestTimeAug',
        transforms=[
            [dict(type='Resize', scale=(side, side), keep_ratio=True) for side in (640, 320, 480, 800, 960)],
            [dict(type='LoadAnnotations', with_bbox=True)],
            [dict(type='PackDetInputs')],
        ],
    ),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(
    constructor='cornernet_mmdet.FastOptimWrapperConstructor',
    optimizer=dict(type='AdamW', lr=1e-3, weight_decay=0.05),
    clip_grad=dict(max_norm=10),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=50),
    dict(type='CosineAnnealingLR', eta_min_ratio=0.01, by_epoch=False),
]
custom_hooks = [dict(type='EMAHook', ema_type='cornernet_mmdet.WeightAverage')]
auto_scale_lr = dict(enable=False, base_batch_size=6)
