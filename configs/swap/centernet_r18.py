# mmdet's CenterNet (Zhou et al.) with our head on its neck's map and the backbone's finest.
_base_ = ['mmdet::centernet/centernet_r18_8xb16-crop512-140e_coco.py', '../_base_/swap.py']

model = dict(
    neck=dict(type='cornernet_mmdet.CenterNetSkipNeck'),
    bbox_head=dict(_base_.corner_head, in_channels=64, num_levels=2),
    test_cfg=_base_.corner_test_cfg,
)
optim_wrapper = _base_.guarded_optim_wrapper
default_hooks = _base_.guarded_hooks
