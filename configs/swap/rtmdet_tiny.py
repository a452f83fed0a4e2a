# mmdet's RTMDet with our head on its pyramid.
_base_ = ['mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py', '../_base_/swap.py']

model = dict(
    bbox_head=dict(_base_.corner_head, in_channels=96, num_levels=3),
    test_cfg=_base_.corner_test_cfg,
)
# At RTMDet's full rate, half of the head's ReLUs die early, and the AP depends on the seed.
optim_wrapper = dict(_base_.guarded_optim_wrapper, paramwise_cfg=dict(custom_keys=dict(bbox_head=dict(lr_mult=0.25))))
default_hooks = _base_.guarded_hooks
