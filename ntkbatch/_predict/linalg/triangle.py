"""A large symmetric matrix, or its Cholesky factor, in half the memory of a square.

It is the block rows of the lower triangle, each up to the end of its diagonal block. A `Triangle`
has them on the host, in float64 and in Fortran's order, so that BLAS changes a range of columns in
place. The solves take any such rows, of NumPy or of JAX.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from jax import Array

from ntkbatch._predict.linalg import lapack, threads
from ntkbatch._predict.linalg.lapack import add_product, scipy_linalg
from ntkbatch._predict.numerics import host
from ntkbatch._predict.numerics.precision import Precise, in_float64

_LEAST_HEIGHT, _MOST_ROWS = 128, 16
_Matrix = TypeVar("_Matrix", Array, np.ndarray)
Factor: TypeAlias = Sequence[Precise | np.ndarray]


def _height(side: int) -> int:
    return min(max(_LEAST_HEIGHT, math.ceil(side / _MOST_ROWS)), side)


def row_bytes(side: int) -> int:
    """For a block row on its way between types."""
    return 16 * side * _height(side)


def peak_bytes(side: int) -> int:
    return 4 * side * (side + _height(side)) + row_bytes(side)


class Triangle:
    def __init__(self, rows: list[np.ndarray]) -> None:
        self.rows = rows

    @classmethod
    def zeros(cls, side: int) -> Self:
        height = _height(side)
        spans = [(start, min(start + height, side)) for start in range(0, side, height)]
        return cls([np.zeros((stop - start, stop), order="F") for start, stop in spans])

    def __len__(self) -> int:
        return self.rows[-1].shape[1]

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        """A range of columns, from their diagonal block down. Only the lower triangle counts."""
        start, stop = window[1].start, window[1].stop
        panel = np.zeros((len(self) - start, stop - start))
        for row in self.rows:
            first, end = _span(row).start, row.shape[1]
            if end > start:
                part = row[max(start - first, 0) :, start:stop]
                panel[max(first - start, 0) : end - start, : part.shape[1]] = part
        square = panel[: stop - start]
        square[...] = np.tril(square) + np.tril(square, -1).T
        return panel

    def diagonal(self) -> np.ndarray:
        return np.concatenate([row[:, _span(row)].diagonal() for row in self.rows])

    def add_gram(self, matrix: np.ndarray) -> None:
        """Adds `matrix`ᵀ `matrix`, which is best in float64 and in Fortran's order."""
        with threads.for_work(matrix.size * len(self) / 2):
            for row in self.rows:
                add_product(row, 1, matrix[:, _span(row)], matrix[:, : row.shape[1]], trans_a=1)

    def add_square(self, factor: Factor, scale: float) -> None:
        """Adds `scale` L Lᵀ."""
        for index, row in enumerate(self.rows):
            own = in_float64(factor[index])
            for other in map(in_float64, factor[: index + 1]):
                row[:, _span(other)] += scale * lapack.matmul(own[:, : other.shape[1]], other.T)

    def rescale(self, scale: float, shift: float) -> None:
        """A becomes `scale` A + `shift` I."""
        for row in self.rows:
            row *= scale
            block = row[:, _span(row)]
            np.fill_diagonal(block, block.diagonal() + shift)

    def factorize(self) -> None:
        """Becomes its Cholesky factor."""
        linalg = scipy_linalg()
        with threads.for_work(len(self) ** 3 / 6):
            for index, row in enumerate(self.rows):
                for other in self.rows[: index + 1]:
                    span = _span(other)
                    if span.start:
                        left = slice(span.start)
                        add_product(row[:, span], -1, row[:, left], other[:, left], trans_b=1)
                    if other is row:
                        row[:, span] = linalg.cholesky(row[:, span], lower=True)
                    else:
                        row[:, span] = linalg.blas.dtrsm(
                            1, other[:, span], row[:, span], side=1, lower=1, trans_a=1
                        )

    def released(self, convert: Callable[[np.ndarray], Precise]) -> tuple[Precise, ...]:
        """Its rows, each of which it drops once that is converted."""
        return tuple(convert(self.rows.pop(0)) for _ in range(len(self.rows)))


def half_solve(factor: Factor, b: _Matrix) -> _Matrix:
    """L⁻¹ b. NumPy's `b` is solved for in float64."""
    xp = host.namespace(b)
    solved = b[:0]
    for stored in factor:
        row: Any = in_float64(stored) if xp is np else stored
        span = _span(row)
        block = b[span] - lapack.matmul(row[:, : span.start], solved) if span.start else b[span]
        block = lapack.solve_triangular(row[:, span], block, lower=True, transposed=False)
        solved = xp.concatenate([solved, block])
    return solved


def solve(factor: Factor, b: np.ndarray) -> np.ndarray:
    """(L Lᵀ)⁻¹ b."""
    x = half_solve(factor, b)
    for row in map(in_float64, reversed(factor)):
        span = _span(row)
        x[span] = lapack.solve_triangular(row[:, span], x[span], lower=True, transposed=True)
        if span.start:
            x[: span.start] -= lapack.matmul(row[:, : span.start].T, x[span])
    return x


def _span(row: np.ndarray | Array) -> slice:
    """The columns of a block row's diagonal block."""
    return slice(row.shape[1] - row.shape[0], row.shape[1])
