# The paper's model on COCO, with the normalization, optimizer and loss scaling of MMDetection's CornerNet.
_base_ = ['_base_/runtime.py', '_base_/coco.py']

# To train on another dataset, set these here, in a derived config or with --cfg-options.
data_root = None
class_names = None
# The long side that images are resized to. None keeps the sizes in the pipelines.
size = None

model = dict(
    type='cornernet_mmdet.CornerNet',
    # Channels-last weights, fused batch norms and Adam; on a GPU also bf16 (fp16 before Ampere and in testing) and
    # CUDA graphs; on a CPU, bf16 or Winograd convolution where they are faster. False gives plain float32 PyTorch.
    fast=True,
    data_preprocessor=dict(type='cornernet_mmdet.CornerDataPreprocessor', pad_size_divisor=128, pad_size_offset=-1),
    backbone=dict(
        type='cornernet_mmdet.HourglassNet',
        num_stacks=2,
        downsample_times=5,
        stage_channels=[256, 256, 384, 384, 384, 512],
        stage_blocks=[2, 2, 2, 2, 2, 4],
        norm_cfg=dict(type='BN'),
    ),
    bbox_head=dict(
        type='cornernet_mmdet.CornerHead',
        num_classes=80,
        in_channels=256,
        in_indices=[0, 1],
        prior=0.1,
        pooling=dict(type='cornernet_mmdet.CornerPooling'),
        assigner=dict(type='cornernet_mmdet.CornerAssigner', min_iou=0.3, sigma='(2r+1)/6'),
        grouping=dict(
            type='cornernet_mmdet.EmbeddingGrouping',
            loss=dict(type='cornernet_mmdet.PullPushLoss', pull_weight=0.1, push_weight=0.1),
        ),
        loss_heatmap=dict(type='cornernet_mmdet.CornerFocalLoss', alpha=2.0, gamma=4.0),
        loss_offset=dict(type='cornernet_mmdet.RegressionLoss', beta=1.0),
    ),
    test_cfg=dict(
        corner_topk=100,
        local_maximum_kernel=3,
        distance_threshold=0.5,
        score_thr=0.001,
        max_per_img=100,
        nms=dict(type='soft_nms', method='gaussian', sigma=0.5, iou_threshold=0.5),
        flip=True,
    ),
)

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='cornernet_mmdet.RandomScaledCrop', size=511, by_centre=True),
    dict(type='cornernet_mmdet.ColourJitter', strength=0.4, lighting=0.1),
    dict(type='RandomFlip', prob=0.5),  # last, because OpenCV is slow on its negative-stride output
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='PackDetInputs'),
]
tta_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(
        type='TestTimeAug',
        transforms=[
            [dict(type='Resize', scale_factor=scale, keep_ratio=True) for scale in (1.0, 0.5, 0.75, 1.25, 1.5)],
            [dict(type='LoadAnnotations', with_bbox=True)],
            [dict(type='PackDetInputs')],
        ],
    ),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline, filter_cfg=dict(filter_empty_gt=True)))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

# COCO's own file, whose object areas and category ids the official figures need.
val_evaluator = dict(ann_file='data/coco/annotations/instances_val2017.json')
test_evaluator = val_evaluator

train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=210, val_interval=1)
optim_wrapper = dict(
    constructor='cornernet_mmdet.FastOptimWrapperConstructor',
    optimizer=dict(type='Adam', lr=5e-4),
    clip_grad=dict(max_norm=35),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=1 / 3, by_epoch=False, end=500),
    dict(type='MultiStepLR', milestones=[180], gamma=0.1),  # epoch_180.pth is kept
]
auto_scale_lr = dict(enable=False, base_batch_size=48)
env_cfg = dict(cudnn_benchmark=True)
