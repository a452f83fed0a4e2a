# The recipe for short runs on a few hundred images: class-agnostic corners, a light head, and Muon.
_base_ = ['short_run.py']

model = dict(
    data_preprocessor=dict(pad_size_divisor=32, test_margin=8),
    bbox_head=dict(
        pooling=dict(type='cornernet_mmdet.LightCornerPooling'),
        grouping=dict(type='cornernet_mmdet.SharedVerifierGrouping', hidden=128, samples=90),
    ),
)

train_pipeline = _base_.train_pipeline
train_pipeline[2].update(ratios=(0.78, 0.85, 0.92, 1.0, 1.09, 1.18, 1.28), focus=0.75, min_visible=0.15)
train_pipeline[2].update(inside=True, overhang=12)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))

optim_wrapper = dict(optimizer=dict(type='cornernet_mmdet.Muon', lr=4e-3))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=20),
    dict(type='PolyLR', power=0.75, by_epoch=False),
]
custom_hooks = []
