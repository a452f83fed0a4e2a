# For `mim search cornernet_mmdet`. No trained weights are published; docs/benchmarks.md has the measured AP.
Collections:
  - Name: CornerNet
    Paper: https://arxiv.org/abs/1808.01244
Models:
  - Name: cornernet_dino
    In Collection: CornerNet
    Config: configs/cornernet_dino.py
    Metadata:
      Architecture: [DINOv2-S, Verifier]
  - Name: cornernet_mobile
    In Collection: CornerNet
    Config: configs/cornernet_mobile.py
    Metadata:
      Architecture: [MobileNetV4, Verifier]
  - Name: cornernet_tiny
    In Collection: CornerNet
    Config: configs/cornernet_tiny.py
    Metadata:
      Architecture: [One small hourglass, Verifier]
  - Name: cornernet_r18
    In Collection: CornerNet
    Config: configs/cornernet_r18.py
    Metadata:
      Architecture: [ResNet-18, Verifier]
  - Name: cornernet_hg104
    In Collection: CornerNet
    Config: configs/cornernet_hg104.py
    Metadata:
      Architecture: [Hourglass-104, Embedding]
  - Name: cornernet_hg104_6gb
    In Collection: CornerNet
    Config: configs/cornernet_hg104_6gb.py
    Metadata:
      Architecture: [Hourglass-104, Embedding]
  - Name: cornernet_hg104_triplet
    In Collection: CornerNet
    Config: configs/cornernet_hg104_triplet.py
    Metadata:
      Architecture: [Hourglass-104, Triplets]
  - Name: cornernet_hg104_verified
    In Collection: CornerNet
    Config: configs/cornernet_hg104_verified.py
    Metadata:
      Architecture: [Hourglass-104, Verifier]
  - Name: cornernet_hg104_mmdet_aug
    In Collection: CornerNet
    Config: configs/cornernet_hg104_mmdet_aug.py
    Metadata:
      Architecture: [Hourglass-104, Embedding]
