# The paper's model with the full negative loss at every non-corner cell.
_base_ = ['../cornernet_hg104.py']

model = dict(bbox_head=dict(assigner=dict(radius=0)))
