# Shared settings of swap/. mmengine forbids duplicate keys in base configs, so each config assigns these itself.
custom_imports = dict(imports=['cornernet_mmdet'])
runner_type = 'cornernet_mmdet.engine.Runner'

corner_head = dict(
    _delete_=True,
    type='cornernet_mmdet.CornerHead',
    num_classes=80,
    context_index=2,  # the neck's second map
    centroid_radius=2,
    pooling=dict(type='cornernet_mmdet.LightCornerPooling'),
    grouping=dict(type='cornernet_mmdet.SharedVerifierGrouping'),
)
corner_test_cfg = dict(_delete_=True, score_thr=0.03, nms=dict(type='soft_nms', method='gaussian', sigma=1.0))

# Skip steps that are not finite, and keep the best checkpoint and the last three.
guarded_optim_wrapper = dict(type='cornernet_mmdet.GuardedOptimWrapper', clip_grad=dict(max_norm=35))
guarded_hooks = dict(
    runtime_info=dict(type='cornernet_mmdet.BatchedInfoHook'),
    checkpoint=dict(max_keep_ckpts=3, save_best='auto', rule='greater'),
)
