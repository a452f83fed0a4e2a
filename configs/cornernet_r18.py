# An ImageNet ResNet-18 and a light neck. Its 3,000 steps suit a few hundred images.
_base_ = ['_base_/shared_corners.py']

# To train on another dataset, set these here, in a derived config or with --cfg-options.
data_root = None
class_names = None
# The long side that images are resized to. None keeps the sizes in the pipelines.
size = None

# Parameters of the automatic settings of `cornernet train --model`.
preset = dict(name='r18', min_steps=3000, large_batch_gib=7)

model = dict(
    backbone=dict(
        type='ResNet',
        depth=18,
        norm_eval=False,
        # A model on the Hugging Face hub, or the path of a .safetensors or .pth file.
        init_cfg=dict(type='Pretrained', checkpoint='hf://timm/resnet18.a1_in1k'),
    ),
    neck=dict(type='cornernet_mmdet.TopDownNeck', channels=[64, 128, 192, 256], out_indices=[0, -2]),
    bbox_head=dict(context_index=-1, grouping=dict(channels=64)),
)

# Muon's large updates would destroy the pretrained features, so the backbone uses AdamW at a lower rate.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(muon=False, lr_mult=0.1))))
