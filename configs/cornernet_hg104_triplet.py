# CenterNet's keypoint triplets (Duan et al., 2019): a center heatmap and cascade corner pooling.
_base_ = ['cornernet_hg104.py']

model = dict(
    bbox_head=dict(
        pooling=dict(type='cornernet_mmdet.CascadeCornerPooling'),
        grouping=dict(type='cornernet_mmdet.TripletGrouping'),
    )
)
