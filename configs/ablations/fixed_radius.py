# The paper's model with one Gaussian radius for objects of every size.
_base_ = ['../cornernet_hg104.py']

model = dict(bbox_head=dict(assigner=dict(radius=2.5)))
