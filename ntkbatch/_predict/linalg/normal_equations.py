"""Ridge regression on features Φ, from sums over the examples: (ΦᵀΦ + λ I) w = Φᵀy.

The sums are in float64. In float32 their rounding would be as large as a useful ridge.
"""

import math
from collections.abc import Sequence

import numpy as np

from ntkbatch._predict.linalg import lapack, shifts, threads, triangle
from ntkbatch._predict.linalg.triangle import Triangle
from ntkbatch._runtime import processes

_SHARED_ENTRIES = 2**18


class NormalEquations:
    def __init__(self, gram: Triangle, moments: np.ndarray, squares: np.ndarray) -> None:
        self.gram, self.moments, self.squares = gram, moments, squares
        """ΦᵀΦ, Φᵀy, and the sum of y² as an array."""

    @classmethod
    def empty(cls, width: int, columns: int) -> "NormalEquations":
        return cls(Triangle.zeros(width), np.zeros((width, columns)), np.zeros(()))

    def add(self, features: np.ndarray, y: np.ndarray, scales: np.ndarray | None = None) -> None:
        """Further examples, each multiplied by its entry of `scales`."""
        features = np.array(features, np.float64, order="F")
        if scales is not None:
            features *= scales[:, None]
            y = y * scales[:, None]
        self.gram.add_gram(features)
        self.moments += lapack.matmul(features.T, y)
        self.squares += (y**2).sum()

    def sum_over_processes(self) -> None:
        for array in (*self.gram.rows, self.moments, self.squares):
            sum_over_processes(array)

    def least_shift(self) -> float:
        """A smaller one is lost in the rounding of the sums."""
        return 64 * np.finfo(np.float64).eps * self.gram.diagonal().sum()


def sum_over_processes(array: np.ndarray) -> None:
    """In place, for an array that is contiguous in either order."""
    flat = array.reshape(-1, order="A")
    for start in range(0, flat.size, _SHARED_ENTRIES):
        slab = flat[start : start + _SHARED_ENTRIES]
        slab[:] = processes.gathered(slab).sum(0)


def log_evidence(misfit: float, log_determinant: float, count: int, columns: int) -> float:
    """log N(y | 0, C), for `misfit` = yᵀC⁻¹y summed over the `columns` of y, and log |C|."""
    return -(misfit + columns * (log_determinant + count * math.log(2 * math.pi))) / 2


def left_out(y: np.ndarray, fitted: np.ndarray, leverages: np.ndarray) -> np.ndarray:
    """Each label less its prediction from the other examples (Allen 1974)."""
    return (y - fitted) / (1 - leverages)[:, None]


class RidgePath:
    """The solutions at several `shifts` λ, each at least `least_shift`, from one factorization."""

    def __init__(self, equations: NormalEquations, added: Sequence[float]) -> None:
        self._squares, self._added = float(equations.squares), added
        self._width, self._columns = equations.moments.shape
        with threads.for_work(self._width**3):
            self._reduced = shifts.Reduced(equations.gram, np.zeros(()), equations.moments)

    @staticmethod
    def peak_bytes(width: int, columns: int) -> int:
        """With the equations."""
        return triangle.peak_bytes(width) + shifts.peak_bytes(width, columns, False)

    def weights(self) -> np.ndarray:
        """Those of every shift, side by side."""
        with threads.for_work(self._width**3):
            return np.hstack([self._reduced.solve(shift, False).weights for shift in self._added])

    def left_out_errors(self, features: np.ndarray, y: np.ndarray) -> np.ndarray:
        """For some of the examples that were summed, with a leading axis of shifts."""
        with threads.for_work(features.size * self._width / 8):
            rotated = self._reduced.rotated(features)
            return np.stack([left_out(y, *self._reduced.forms(s, rotated)) for s in self._added])

    def log_evidences(self, count: int) -> list[float]:
        """By Woodbury's identity, and |ΦΦᵀ + λ I| = |ΦᵀΦ + λ I| λ^(count - width)."""
        evidences = []
        for shift in self._added:
            with threads.for_work(self._width**3):
                explained, log_determinant = self._reduced.summary(shift)
            log_determinant += (count - self._width) * math.log(shift)
            misfit = (self._squares - explained) / shift
            evidences.append(log_evidence(misfit, log_determinant, count, self._columns))
        return evidences
