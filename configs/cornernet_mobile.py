# The fast model: an ImageNet MobileNetV4 and a head at stride 8.
_base_ = ['_base_/shared_corners.py']

# To train on another dataset, set these here, in a derived config or with --cfg-options.
data_root = None
class_names = None
# The long side that images are resized to. None keeps the sizes in the pipelines.
size = None

# Parameters of the automatic settings of `cornernet train --model`.
preset = dict(
    name='mobile',
    fit=dict(object_side=32, sizes=(320, 1024), min_crop=224, passes=20, max_steps=8000),
    min_steps=1500,
    bytes_per_pixel=300,
)

model = dict(
    data_preprocessor=dict(pad_size_divisor=16),
    backbone=dict(
        type='cornernet_mmdet.TimmBackbone',
        architecture='mobilenetv4_conv_small',
        removed_modules=['blocks.4'],  # it only widens the last map from 128 to 960 channels
        frozen_modules=['conv_stem', 'bn1', 'blocks.0'],
        freeze_depthwise=True,
        # A model on the Hugging Face hub, or the path of its model.safetensors.
        init_cfg=dict(
            type='Pretrained',
            checkpoint='hf://timm/mobilenetv4_conv_small.e2400_r224_in1k@331fb803779522b685cf942e15f914fb6741c1eb',
        ),
    ),
    neck=dict(type='cornernet_mmdet.TopDownNeck', channels=[32, 96, 96], out_indices=[0, 1]),
    bbox_head=dict(
        feat_channels=16, centroid_radius=1, context_index=-1, grouping=dict(channels=16, boxes_per_corner=2)
    ),
    test_cfg=dict(nms=dict(method='parallel')),
)

train_pipeline = _base_.train_pipeline
train_pipeline[2].update(size=256)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
# Muon's large updates would destroy the pretrained features, so the backbone uses AdamW at a lower rate.
optim_wrapper = dict(
    optimizer=dict(weight_decay=0.1), paramwise_cfg=dict(custom_keys=dict(backbone=dict(muon=False, lr_mult=0.1)))
)
