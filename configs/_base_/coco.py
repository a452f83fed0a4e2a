# COCO data loaders and evaluator. A derived config sets the data_root and pipeline of each dataset.
train_dataloader = dict(
    batch_size=6,
    num_workers=4,
    persistent_workers=True,
    pin_memory=True,
    collate_fn=dict(type='cornernet_mmdet.data.collate'),
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(type='cornernet_mmdet.LabelledImages', data_root='data/coco', split='train'),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=2,
    pin_memory=True,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(type='cornernet_mmdet.LabelledImages', data_root='data/coco', split='val', test_mode=True),
)
val_evaluator = dict(type='cornernet_mmdet.CocoMetric')
test_dataloader = val_dataloader
test_evaluator = val_evaluator
