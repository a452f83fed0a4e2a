"""The boxes of one image as NumPy arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class BoxPredictions(NamedTuple):
    """The N boxes that a backend predicts for one image."""

    boxes: NDArray[np.floating]  # [N, 4]
    scores: NDArray[np.floating]  # [N]
    labels: NDArray[np.integer]  # [N]

    def select(self, index: Any) -> 'BoxPredictions':
        """Return the rows at ``index``, which is a boolean mask, an array of indices or a slice."""
        return BoxPredictions(self.boxes[index], self.scores[index], self.labels[index])

    @property
    def max_score(self) -> float:
        """The highest score, or 0 if there are no boxes."""
        return float(self.scores.max(initial=0))
