"""(K + λ I)⁻¹ y for many λ, from one factorization.

K = Q T Qᵀ with T block tridiagonal (Bischof, Lang and Sun 2000, "A framework for symmetric band
reduction"). A shift changes only T, whose own factors take O(n). The reduction is all matrix
products, and so several times faster than one to tridiagonal form or to eigenvectors.

It runs on the host, in float64. Every array is in Fortran's order with the examples along its
columns, so that BLAS changes a range of them in place. Only SciPy's BLAS is used: the threads of
NumPy's would compete with its own.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ntkbatch._predict.linalg.lapack import add_product, scipy_linalg
from ntkbatch._predict.linalg.triangle import Triangle


class Solution(NamedTuple):
    weights: np.ndarray
    log_determinant: float
    inverse_diagonal: np.ndarray | None


class _Block(NamedTuple):
    """A block row of the Cholesky factor of T + λ I."""

    left: np.ndarray | None
    diagonal: np.ndarray


def peak_bytes(side: int, columns: int, with_diagonals: bool) -> int:
    """Half the matrix, a dozen block rows, the right sides and, for inverse diagonals, Q."""
    return 4 * side**2 + 8 * side * (12 * _width(side) + 4 * columns + side * with_diagonals)


def _width(side: int) -> int:
    """Wider blocks make faster products, and more work for each shift."""
    return min(max(16 * round(math.sqrt(side) / 11), 16), 128)


class Reduced:
    """A symmetric `matrix` plus the diagonal `noise`, and the right sides `y`."""

    def __init__(self, matrix: np.ndarray | Triangle, noise: np.ndarray, y: np.ndarray) -> None:
        side, width = len(matrix), _width(len(matrix))
        self._spans = [slice(at, min(at + width, side)) for at in range(0, side, width)]
        # The upper triangle. Each block row gives way to its reflectors.
        rows = [np.array(matrix[s.start :, s].T, np.float64, order="F") for s in self._spans]
        for row, span in zip(rows, self._spans, strict=True):
            np.fill_diagonal(row, row.diagonal() + np.broadcast_to(noise, side)[span])
        self._diagonal: list[np.ndarray] = []
        self._below: list[np.ndarray] = []
        self._reflectors: list[tuple[np.ndarray, np.ndarray]] = []
        while rows:
            row = rows.pop(0)
            self._diagonal.append(row[:, :width].copy("F"))
            if rows:
                self._eliminate(row[:, width:].T, rows)
        self._y = self._times_q(np.array(y.T, np.float64, order="F"))
        self._q: np.ndarray | None = None

    def is_definite(self, shift: float) -> bool:
        return self._factor(shift) is not None

    def solve(self, shift: float, with_diagonal: bool) -> Solution:
        """For a shift that `is_definite`."""
        factor = self._factor(shift)
        assert factor is not None
        blocks = list(self._forward(factor, self._y))
        for index in reversed(range(len(blocks))):
            if index + 1 < len(blocks):
                add_product(blocks[index], -1, blocks[index + 1], factor[index + 1].left)
            blocks[index] = scipy_linalg().blas.dtrsm(
                1, factor[index].diagonal, blocks[index], side=1, lower=1
            )
        weights = self._times_q(np.asfortranarray(np.hstack(blocks)), transposed=True).T
        inverse = self._inverse(factor) if with_diagonal else None
        return Solution(weights, _log_determinant(factor), inverse)

    def summary(self, shift: float) -> tuple[float, float]:
        """The trace of yᵀ A⁻¹ y, and log |A|, for A = K + `shift` I."""
        factor = self._factor(shift)
        assert factor is not None
        return sum((u**2).sum() for u in self._forward(factor, self._y)), _log_determinant(factor)

    def rotated(self, rows: np.ndarray) -> np.ndarray:
        """`rows` as `forms` takes them."""
        return self._times_q(np.array(rows, np.float64, order="F"))

    def forms(self, shift: float, rotated: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """bᵀ A⁻¹ y and bᵀ A⁻¹ b, for each row b that was `rotated`."""
        factor = self._factor(shift)
        assert factor is not None
        mixed, own = np.zeros((len(rotated), len(self._y)), order="F"), np.zeros(len(rotated))
        for z, u in zip(*(self._forward(factor, b) for b in (rotated, self._y)), strict=True):
            add_product(mixed, 1, z, u, trans_b=1)
            own += np.einsum("ij,ij->i", z, z)
        return mixed, own

    def _eliminate(self, column: np.ndarray, rest: list[np.ndarray]) -> None:
        """Makes a block `column` triangular by H = I - V S Vᵀ, and the `rest` into Hᵀ A H."""
        rank = min(column.shape)
        packed, s, _ = scipy_linalg().lapack.dgeqrt(rank, column)
        self._below.append(np.triu(packed[:rank]))
        v = np.asfortranarray(packed[:, :rank].T)
        v[:, :rank] = np.triu(v[:, :rank], 1) + np.eye(rank)
        self._reflectors.append((v, np.asfortranarray(np.triu(s))))
        u, w = scipy_linalg().blas.dtrmm(1, s, v, trans_a=1), np.zeros_like(v)
        spans = [slice(v.shape[1] - r.shape[1], v.shape[1] - r.shape[1] + len(r)) for r in rest]
        for row, span in zip(rest, spans, strict=True):
            add_product(w[:, span.start :], 1, u[:, span], row)
            if span.stop < v.shape[1]:
                add_product(w[:, span], 1, u[:, span.stop :], row[:, len(row) :], trans_b=1)
        add_product(w, -0.5, scipy_linalg().blas.dgemm(1, w, u, trans_b=1), v)
        first, second = (np.asfortranarray(np.vstack(pair)) for pair in ((v, w), (w, v)))
        for row, span in zip(rest, spans, strict=True):
            add_product(row, -1, first[:, span], second[:, span.start :], trans_a=1)

    def _times_q(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        """b Q or b Qᵀ, in place."""
        for v, s in self._reflectors[:: -1 if transposed else 1]:
            part = b[:, -v.shape[1] :]
            along = scipy_linalg().blas.dgemm(1, part, v, trans_b=1)
            add_product(
                part, -1, scipy_linalg().blas.dtrmm(1, s, along, side=1, trans_a=transposed), v
            )
        return b

    def _factor(self, shift: float) -> list[_Block] | None:
        blocks: list[_Block] = []
        for diagonal, below in zip(self._diagonal, [None, *self._below], strict=True):
            block, left = diagonal.copy("F"), None
            np.fill_diagonal(block, block.diagonal() + shift)
            if below is not None:
                left = scipy_linalg().blas.dtrsm(
                    1, blocks[-1].diagonal, below, side=1, lower=1, trans_a=1
                )
                add_product(block, -1, left, left, trans_b=1)
            lower, fault = scipy_linalg().lapack.dpotrf(block, lower=1, overwrite_a=1)
            if fault:
                return None
            blocks.append(_Block(left, lower))
        return blocks

    def _forward(self, factor: list[_Block], b: np.ndarray) -> Iterator[np.ndarray]:
        """The blocks of b L⁻ᵀ."""
        solved = None
        for (left, diagonal), span in zip(factor, self._spans, strict=True):
            block = b[:, span].copy("F")
            if solved is not None:
                add_product(block, -1, solved, left, trans_b=1)
            solved = scipy_linalg().blas.dtrsm(
                1, diagonal, block, side=1, lower=1, trans_a=1, overwrite_b=1
            )
            yield solved

    def _inverse(self, factor: list[_Block]) -> np.ndarray:
        """The diagonal of the inverse: the squared lengths of the rows of Q L⁻ᵀ."""
        if self._q is None:
            self._q = self._times_q(np.eye(self._y.shape[1], order="F"))
        return np.sum([np.einsum("ij,ij->i", z, z) for z in self._forward(factor, self._q)], 0)


def _log_determinant(factor: list[_Block]) -> float:
    return 2 * sum(np.log(block.diagonal.diagonal()).sum() for block in factor)


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a b in float64, for an `a` of any type, which is converted a few rows at a time."""
    step, columns = _width(len(b)) * 4, np.asfortranarray(b)
    parts = (a[at : at + step].T for at in range(0, len(a), step))
    return np.vstack([scipy_linalg().blas.dgemm(1, part, columns, trans_a=1) for part in parts])
