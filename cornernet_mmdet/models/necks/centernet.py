"""CenterNet's neck with a skip connection from the backbone."""

from collections.abc import Sequence

from mmdet.models.necks import CTResNetNeck
from torch import Tensor

from ...registry import MODELS


@MODELS.register_module()
class CenterNetSkipNeck(CTResNetNeck):
    """MMDetection's ``CTResNetNeck``, with the same weights. Returns its output and the backbone's finest feature map.

    The output is upsampled from stride 32 alone, which localizes an object's center but not its edges.
    """

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return super().forward(features)[0], features[0]
