# Hourglass-104 with the pair verifier, on COCO for as many epochs as the paper's model.
_base_ = ['_base_/recipe.py']

# To train on another dataset, set these here, in a derived config or with --cfg-options.
data_root = None
class_names = None
# The long side that images are resized to. None keeps the sizes in the pipelines.
size = None

# Parameters of the automatic settings of `cornernet train --model`.
preset = dict(name='hg104', min_steps=3000, large_batch_gib=30, low_memory=dict(below_gib=11, batch_size=2))

model = dict(
    data_preprocessor=dict(pad_size_divisor=128, test_margin=16),
    backbone=dict(type='cornernet_mmdet.HourglassNet'),
    bbox_head=dict(in_channels=256, in_indices=[0, 1]),
    test_cfg=dict(flip=True),
)

train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=210, val_interval=1)
optim_wrapper = dict(optimizer=dict(lr=5e-4))
auto_scale_lr = dict(base_batch_size=48)
env_cfg = dict(cudnn_benchmark=True)
