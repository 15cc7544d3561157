"""How one `rank` is shared among a network's layers.

A layer's work is its positions times the product of two widths. So widths go as the root of
rank / positions, and each layer costs about the same. The constants were chosen by leave-one-out
error on training images, which depends far more on the last activation than on the others.
"""

import math
from typing import NamedTuple

_AMPLE_RANK = 512
"""Above it the inner layers' work grows only as the root of the rank."""
_MOST_TO_REDUCE = 4096
"""The most landmarks whose principal components are worth their cubic cost."""


class Widths(NamedTuple):
    rank: int

    def landmarks(self, positions: int) -> int:
        """Those of an activation other than the last."""
        return self._share(32768, positions)

    def last_landmarks(self, columns: int, examples: int) -> int:
        """The principal components of more landmarks make better columns, given enough examples."""
        return max(min(4 * columns, _MOST_TO_REDUCE, examples), columns)

    def channels(self, positions: int) -> int:
        """The features that a position keeps after an activation."""
        return self._share(2048, positions)

    def patch(self, positions: int) -> int:
        """Those that it keeps of a window, or of a sum of branches."""
        return self._share(4096, positions)

    def candidates(self, landmarks: int) -> int:
        """How many points the landmarks are chosen from."""
        return max(2048, min(4 * landmarks, 8192), 3 * landmarks // 2)

    @property
    def tolerance(self) -> float:
        """The share of the variance for which a layer need not keep features."""
        return 1 / self.rank

    @property
    def effort(self) -> float:
        """The work of the inner layers is in proportion to this."""
        return min(self.rank, math.sqrt(_AMPLE_RANK * self.rank))

    def _share(self, work: int, positions: int) -> int:
        width = math.sqrt(work * self.effort / positions)
        return min(max(self.rank, 32), 16 * math.ceil(width / 16))
