# Targets and embeddings as described in the paper's first version.
_base_ = ['../cornernet_hg104.py']

model = dict(bbox_head=dict(assigner=dict(min_iou=0.7, sigma='r/3'), grouping=dict(per_class=True)))
