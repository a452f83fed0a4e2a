custom_imports = dict(imports=['cornernet_mmdet'])
default_scope = 'mmdet'
# An import path, because the runner is built before the default scope is set.
runner_type = 'cornernet_mmdet.engine.Runner'

default_hooks = dict(
    runtime_info=dict(type='cornernet_mmdet.BatchedInfoHook'),
    logger=dict(type='LoggerHook', interval=50),
    checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=3, save_best='auto', rule='greater'),
    visualization=dict(type='DetVisualizationHook'),
)
env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0),
    dist_cfg=dict(backend='nccl'),
)
visualizer = dict(type='DetLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')], name='visualizer')
log_processor = dict(window_size=50)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
tta_model = dict(type='cornernet_mmdet.MultiScaleModel')
