# recipe.py with an iteration-based loop.
_base_ = ['recipe.py']

train_dataloader = dict(sampler=dict(type='InfiniteSampler'))
train_cfg = dict(type='IterBasedTrainLoop', max_iters=3000, val_interval=1000)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=500), logger=dict(log_metric_by_epoch=False))
log_processor = dict(by_epoch=False)
