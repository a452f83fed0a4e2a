# The default model: DINOv2-S at stride 16, a trained stem at strides 4 and 8, and a classifying verifier.
_base_ = ['_base_/shared_corners.py']

# To train on another dataset, set these here, in a derived config or with --cfg-options.
data_root = None
class_names = None
# The long side that images are resized to. None keeps the sizes in the pipelines.
size = None

# Parameters of the automatic settings of `cornernet train --model`.
preset = dict(
    name='dino',
    fit=dict(object_side=32, sizes=(320, 1024), min_crop=256, passes=9, max_steps=4000),
    min_steps=500,
    max_size=2048,
    bytes_per_pixel=300,
)

model = dict(
    data_preprocessor=dict(pad_size_divisor=16),
    backbone=dict(
        type='cornernet_mmdet.DinoV2',
        # A model on the Hugging Face hub, or the path of its model.safetensors.
        init_cfg=dict(
            type='Pretrained', checkpoint='hf://facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056'
        ),
    ),
    neck=dict(type='cornernet_mmdet.LightNeck'),
    bbox_head=dict(context_index=-1, grouping=dict(channels=None)),
    test_cfg=dict(nms=dict(method='parallel')),
)

train_pipeline = _base_.train_pipeline
train_pipeline[2].update(size=320)
train_dataloader = dict(batch_size=4, dataset=dict(pipeline=train_pipeline))
# On a CPU, each crop's frozen features are computed once and used several times. They take 12 MB a megapixel.
train_cfg = dict(type='cornernet_mmdet.StepLoop', replay=dict(repeats=5, megapixels=170))
optim_wrapper = dict(optimizer=dict(weight_decay=0.3))
auto_scale_lr = dict(base_batch_size=4)
