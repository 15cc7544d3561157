"""(K + λ I)⁻¹ y for many λ, from one factorization.

K = Q T Qᵀ with T tridiagonal, which is the first and cheaper part of finding eigenvectors (Golub
and Van Loan, "Matrix Computations", 8.3.1). A shift changes only T, whose own factors take O(n).
It runs on the host, in float64 and in place.
"""

from typing import NamedTuple

import numpy as np

LEAST_SIDE = 3


class Solutions(NamedTuple):
    """Each array has a leading axis of shifts."""

    sound: np.ndarray
    """Whether the least eigenvalue is above the floor. If not, the rest means nothing."""
    weights: np.ndarray
    log_determinants: np.ndarray
    inverse_diagonals: np.ndarray | None


def peak_bytes(side: int, columns: int, shifts: int) -> int:
    """With the matrix itself."""
    return 8 * side * (side + 128 + 4 * shifts * (columns + 2))


def solve(
    matrix: np.ndarray, shifts: np.ndarray, y: np.ndarray, floor: float, with_diagonals: bool
) -> Solutions:
    """For a symmetric `matrix` of float64, which is overwritten."""
    from scipy.linalg import lapack  # It takes a tenth of a second to import.

    side, work = len(matrix), 64 * max(len(matrix), len(shifts) * y.shape[1]) + 2**13
    packed, main, off, tau, _ = lapack.dsytrd(matrix.T, lower=1, lwork=work, overwrite_a=1)
    # Q leaves the first row alone. Its reflectors are those of a QR that starts one entry on.
    reflectors = packed.ravel("F")[1 : 1 + side * (side - 1)].reshape((side, side - 1), order="F")

    def times_q(b: np.ndarray, transpose: str) -> np.ndarray:
        return np.vstack([b[:1], lapack.dormqr("L", transpose, reflectors, tau, b[1:], work)[0]])

    sound = np.array([lapack.dpttrf(main + shift - floor, off)[2] == 0 for shift in shifts])
    pivots, below = np.ones((len(shifts), side)), np.zeros((len(shifts), side - 1))
    rotated, solved = times_q(y, "T"), np.zeros((side, len(shifts), y.shape[1]))
    for index in np.flatnonzero(sound):
        pivots[index], below[index], _ = lapack.dpttrf(main + shifts[index], off)
        solved[:, index] = lapack.dpttrs(pivots[index], below[index], rotated)[0]
    weights = times_q(solved.reshape(side, -1), "N").reshape(solved.shape).swapaxes(0, 1)
    diagonals = None
    if with_diagonals:
        q = lapack.dorghr(packed, tau, lwork=work, overwrite_a=1)[0]
        diagonals = _inverse_diagonals(q, pivots, below)
    return Solutions(sound, weights, np.log(pivots).sum(1), diagonals)


def _inverse_diagonals(q: np.ndarray, pivots: np.ndarray, below: np.ndarray) -> np.ndarray:
    """With T + λ I = L D Lᵀ, they are the squared lengths of the columns of D^(-1/2) L⁻¹ Qᵀ."""
    row = np.tile(q[:, 0], (len(pivots), 1))
    total = row**2 / pivots[:, :1]
    for column, pivot, step in zip(q.T[1:], pivots.T[1:], below.T, strict=True):
        row = column - step[:, None] * row
        total += row**2 / pivot[:, None]
    return total
