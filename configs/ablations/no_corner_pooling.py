# The paper's model with the pooling left out of its pooling blocks.
_base_ = ['../cornernet_hg104.py']

model = dict(bbox_head=dict(pooling=dict(op=None)))
