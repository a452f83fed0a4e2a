# The paper's model for a 6 GiB card: gradient accumulation over three batches of 2, and activation checkpointing.
_base_ = ['cornernet_hg104.py']

model = dict(
    backbone=dict(with_cp=True),
    # These two are summed over a batch's images, and accumulation averages over batches.
    bbox_head=dict(grouping=dict(loss=dict(pull_weight=0.3, push_weight=0.3))),
)
train_dataloader = dict(batch_size=2)
optim_wrapper = dict(accumulative_counts=3)
param_scheduler = _base_.param_scheduler
param_scheduler[0].update(end=1500)
auto_scale_lr = dict(base_batch_size=16)
env_cfg = dict(cudnn_benchmark=False)  # the fastest algorithms may need large workspaces
