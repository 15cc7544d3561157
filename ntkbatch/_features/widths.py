"""How one `rank` is shared among a network's layers.

A layer's work is its positions times the product of two widths. So widths go as the root of
rank / positions: each layer then costs about the same, and the whole is linear in the rank.
"""

import math
from typing import NamedTuple

K = dict(m=32768, d=2048, r=8192, tol=1.0, cand=4, last=1, lost=1)


class Widths(NamedTuple):
    rank: int

    def landmarks(self, positions: int) -> int:
        """Those of an activation other than the last."""
        return self._share(K["m"], positions)

    def channels(self, positions: int) -> int:
        """The features that a position keeps after an activation."""
        return self._share(K["d"], positions)

    def patch(self, positions: int) -> int:
        """Those that it keeps of a window, or of a sum of branches."""
        return self._share(K["r"], positions)

    def candidates(self, landmarks: int) -> int:
        """How many points the landmarks are chosen from."""
        return max(2048, min(K["cand"] * landmarks, 8192 + landmarks // 2), 3 * landmarks // 2)

    @property
    def tolerance(self) -> float:
        """The share of the variance for which a layer need not keep features."""
        return K["tol"] / self.rank

    def _share(self, work: int, positions: int) -> int:
        width = math.sqrt(work * self.rank / positions)
        return min(max(self.rank, 32), 16 * math.ceil(width / 16))
