"""The largest eigenvalues of a symmetric matrix that is known by its products.

This is block Lanczos (Golub and Underwood 1977) with full reorthogonalization and thick restarts
(Wu and Simon 2000). It keeps A V = V H + Q B Eᵀ, where V and the next block Q are orthonormal, and
Eᵀ picks the last block. For H y = θ y, the residual of (θ, V y) then has the norm |B Eᵀ y|.
"""

import contextlib
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

_SLABS, _SLAB_ENTRIES = 16, 2**20
_LEAST_PASSES = 2
"""One product cannot tell a flat spectrum from one with a small peak."""
_ASYMMETRY, _LEAST_VALUE = 1e-3, 1e-150
LEAST_BLOCKS = 3


class Eigenpairs(NamedTuple):
    values: np.ndarray
    """In falling order."""
    vectors: np.ndarray
    residuals: np.ndarray
    """|A v - λ v| / |λ| for each, or 0 where only rounding is left."""
    passes: int


class Subspace(NamedTuple):
    width: int
    """How many vectors each pass multiplies. No more copies of one eigenvalue can be found."""
    blocks: int
    """How many such blocks are held before a restart."""

    def peak_bytes(self, side: int, itemsize: int) -> int:
        """The basis and slabs of it, a block in three forms, and H with its eigenvectors."""
        size = self.width * self.blocks
        slabs = 3 * 8 * min(side * size // _SLABS, _SLAB_ENTRIES)
        return side * (size * itemsize + self.width * (8 + 2 * itemsize)) + slabs + 40 * size**2


def largest(
    times: Callable[[np.ndarray], np.ndarray],
    side: int,
    dtype: np.dtype,
    count: int,
    subspace: Subspace,
    tolerance: float,
    max_passes: int,
    agreed: Callable[[np.ndarray], np.ndarray],
) -> Eigenpairs:
    """`count` pairs. `agreed` makes a value the same in all processes that take part."""
    width, capacity, epsilon = subspace.width, subspace.width * subspace.blocks, np.finfo(dtype).eps
    random, basis = np.random.default_rng(0), _Basis(side, capacity, dtype)
    projected, passes = np.zeros((capacity, capacity)), 0
    block = _qr(random.standard_normal((width, side)).T)[0]
    while True:
        new = basis.append(agreed(block))
        block[...] = times(np.ascontiguousarray(basis.columns[:, new]))
        passes, size = passes + 1, basis.size
        noise = 1e-2 * epsilon * np.linalg.norm(block) / block.size**0.5
        along = basis.project_out(block)
        # Where the kernel's range is used up, noise supplies new directions.
        for column in block.T:
            column += noise * random.standard_normal(side)
        along += basis.project_out(block)
        block, coupling = _qr(block)
        basis.project_out(block)
        block, correction = _qr(block)
        projected[:size, new], projected[new, :size] = along, along.T
        values, ritz = (agreed(x)[..., ::-1] for x in np.linalg.eigh(projected[:size, :size]))
        require_symmetric(along[new], np.abs(values).max())
        norms = agreed(np.linalg.norm(correction @ coupling @ ritz[new, :count], axis=0))
        norms[norms <= epsilon * np.abs(values).max()] = 0
        residuals = norms / np.maximum(np.abs(values[:count]), _LEAST_VALUE)
        if passes == max_passes or (passes >= _LEAST_PASSES and residuals.max() <= tolerance):
            del block
            basis.rotate(ritz[:, :count])
            return Eigenpairs(values[:count], basis.columns[:, :count].copy(), residuals, passes)
        if size == capacity:
            kept = width * (subspace.blocks // 2)
            basis.rotate(ritz[:, :kept])
            projected[:kept, :kept] = np.diag(values[:kept])


def dense_bytes(side: int, count: int, itemsize: int) -> int:
    """For `dense`, with its matrix."""
    return side * (side + count) * (8 + itemsize) + 512 * side


def dense(matrix: np.ndarray, count: int) -> Eigenpairs:
    """The same from a matrix that is held, by LAPACK in float64."""
    side, scale = len(matrix), max(matrix.max(), -matrix.min())
    require_symmetric(matrix, scale)

    def decomposed(**options: object) -> tuple[np.ndarray, np.ndarray]:
        work, eigh = np.array(matrix.T, np.float64, order="F"), _scipy().eigh
        return eigh(work, overwrite_a=True, check_finite=False, **options)

    # Bisection can lose values where the range ends inside a cluster. QR is slower, and cannot.
    values = np.zeros(0)
    with contextlib.suppress(np.linalg.LinAlgError):
        values, vectors = decomposed(subset_by_index=(side - count, side - 1))
    if len(values) != count:
        values, vectors = decomposed(driver="ev")
    top = vectors[:, ::-1][:, :count].astype(matrix.dtype)
    return Eigenpairs(values[::-1][:count], top, np.zeros(count), 1)


def require_symmetric(matrix: np.ndarray, scale: float) -> None:
    gap = max(np.abs(row - column).max() for row, column in zip(matrix, matrix.T, strict=True))
    if gap > _ASYMMETRY * scale:
        raise ValueError(
            "`eigh` needs a symmetric kernel, but k(a, b) differs from k(b, a) by more than "
            "rounding explains. Use the mean of the two."
        )


def _qr(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In the place of `block`."""
    return _scipy().qr(block, overwrite_a=True, mode="economic", check_finite=False)


def _scipy() -> ModuleType:
    return importlib.import_module("scipy.linalg")


class _Basis:
    """Orthonormal columns in the kernel's type. Sums over them run in float64, a slab at a time."""

    def __init__(self, side: int, capacity: int, dtype: np.dtype) -> None:
        self.columns, self.size = np.empty((side, capacity), dtype), 0
        step = max(min(side // _SLABS, _SLAB_ENTRIES // capacity), 1)
        self._slabs = [slice(start, start + step) for start in range(0, side, step)]

    def append(self, block: np.ndarray) -> slice:
        new = slice(self.size, self.size + block.shape[1])
        self.columns[:, new], self.size = block, new.stop
        return new

    def project_out(self, block: np.ndarray) -> np.ndarray:
        """Takes V Vᵀ `block` from `block`, and returns Vᵀ `block`."""
        along = np.zeros((self.size, block.shape[1]))
        for rows in self._slabs:
            along += self._wide(rows).T @ block[rows]
        for rows in self._slabs:
            block[rows] -= self._wide(rows) @ along
        return along

    def rotate(self, weights: np.ndarray) -> None:
        """V becomes V `weights`."""
        weights = np.ascontiguousarray(weights)
        for rows in self._slabs:
            self.columns[rows, : weights.shape[1]] = self._wide(rows) @ weights
        self.size = weights.shape[1]

    def _wide(self, rows: slice) -> np.ndarray:
        return self.columns[rows, : self.size].astype(np.float64, copy=False)
