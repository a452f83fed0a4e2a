# mmdet's FCOS with our head on its pyramid.
_base_ = ['mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py', '../_base_/swap.py']

model = dict(
    bbox_head=dict(_base_.corner_head, in_channels=256, feat_channels=128, num_levels=5),
    test_cfg=_base_.corner_test_cfg,
)
optim_wrapper = _base_.guarded_optim_wrapper
default_hooks = _base_.guarded_hooks
