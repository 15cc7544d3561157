"""Choosing landmarks, and the matrices that make features of them. It all runs in NumPy."""

import importlib
import itertools
from collections.abc import Callable
from types import ModuleType

import numpy as np

from ntkbatch._core.division import ceil_div

_LANES = 16
"""A product costs as much as one whose width is the next multiple of this."""
PROPOSALS = 128
"""How many columns of a kernel are asked for at a time."""
COMMON_ROWS = 128
"""So many examples are enough to find what the kernels of all have in common."""
_PANEL = 512


def peak_bytes(candidates: int, width: int, count: int, dtype: np.dtype) -> int:
    """Those of choosing landmarks among points of this width, and of whitening them."""
    count, size = min(count, candidates), dtype.itemsize
    choosing = candidates * (count + 4 * PROPOSALS) * size
    return 2 * candidates * width * size + max(choosing, count**2 * (8 + 2 * size))


def principal_bytes(rows: int, width: int, dtype: np.dtype) -> int:
    return 2 * rows * width * dtype.itemsize + 24 * min(rows, width) ** 2


def choose(
    columns: Callable[[np.ndarray], np.ndarray],
    diagonal: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """The indices of at most `count` landmarks, fewer if those explain the kernel to rounding.

    It is randomly pivoted Cholesky with rejection in blocks (Epperly, Tropp and Webber,
    arXiv:2410.03969): each is drawn in proportion to the variance that earlier ones leave out.
    """
    count, unit = min(count, len(diagonal)), diagonal.max()
    if unit <= 0:
        return np.zeros(1, int)
    left, chosen = diagonal / unit, list[int]()
    floor = 256 * np.finfo(left.dtype).eps * left
    factor = np.empty((count, len(left)), left.dtype)
    while len(chosen) < count and (left > floor).any():
        odds = np.where(left > floor, left, 0).astype(float)
        drawn, done = rng.choice(len(left), PROPOSALS, p=odds / odds.sum()), factor[: len(chosen)]
        rows = columns(drawn).T / unit - done[:, drawn].T @ done
        bars = np.maximum(rng.random(PROPOSALS) * left[drawn], floor[drawn])
        left[drawn] = np.minimum(left[drawn], rows[range(PROPOSALS), drawn])
        kept, lower = _accepted(rows[:, drawn].astype(float), bars, count - len(chosen))
        if kept:
            new = np.linalg.inv(lower).astype(left.dtype) @ rows[kept]
            factor[len(chosen) : len(chosen) + len(kept)] = new
            chosen += list(drawn[kept])
            left -= np.einsum("ij,ij->j", new, new)
            left[chosen] = 0
    return np.array(chosen or [0])


def _accepted(block: np.ndarray, bars: np.ndarray, most: int) -> tuple[list[int], np.ndarray]:
    """The proposals whose variance clears its bar when their turn comes, and their factor."""
    kept, lower = list[int](), np.zeros_like(block)
    for i, bar in enumerate(bars):
        column = block[i:, i] - lower[i:, :i] @ lower[i, :i]
        if column[0] > bar and len(kept) < most:
            lower[i:, i] = column / np.sqrt(column[0])
            kept.append(i)
    return kept, lower[np.ix_(kept, kept)]


def whitening(kernel: np.ndarray) -> np.ndarray:
    """A matrix W for which W W' is the inverse of `kernel`, with what rounding asks added to it."""
    size, diagonal = len(kernel), np.diagonal(kernel).astype(float)
    scale = np.divide(1, np.sqrt(np.abs(diagonal)), np.zeros(size), where=diagonal > 0)
    jitter, work = 4 * float(np.finfo(kernel.dtype).eps), np.empty((size, size), order="F")
    while jitter < 1:
        np.multiply(kernel, scale[:, None], out=work)
        work *= scale
        work[range(size), range(size)] = 1 + jitter
        upper, failed = _scipy().lapack.dpotrf(work, overwrite_a=True)
        # A factor that only just exists would magnify rounding.
        if not failed and np.diagonal(upper).min() ** 2 > jitter / 2:
            inverse, _ = _scipy().lapack.dtrtri(upper, overwrite_c=True)
            inverse *= scale[:, None]
            return inverse.astype(kernel.dtype, order="C")
        jitter *= 8
    raise ValueError(
        "An activation's kernel is not positive semidefinite, so no features give it. Check the "
        "formula of any `Elementwise` layer."
    )


def common_part(rows: np.ndarray, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The direction that holds most of these kernels with the landmarks, and its features."""
    direction = principal(rows[:COMMON_ROWS], 1)
    return direction, precise_product(direction.T, matrix)


def precise_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Summed in float64, of which only a panel of each factor is held."""
    result = np.empty((len(left), right.shape[1]), left.dtype)
    for i, j in itertools.product(*(range(0, size, _PANEL) for size in result.shape)):
        rows, columns = slice(i, i + _PANEL), slice(j, j + _PANEL)
        result[rows, columns] = left[rows].astype(float) @ right[:, columns]
    return result


def principal(rows: np.ndarray, count: int, tolerance: float = 0.0) -> np.ndarray:
    """As columns, at most `count` orthonormal directions that hold most of the rows' energy.

    Fewer are given if they leave out no more than this share of it.
    """
    is_tall, unit = len(rows) >= rows.shape[1], float(max(rows.max(), -rows.min())) or 1.0
    tall = rows if is_tall else rows.T
    gram = np.zeros((tall.shape[1],) * 2, order="F")
    for start in range(0, len(tall), 1024):
        part = tall[start : start + 1024].astype(float) / unit
        gram = _scipy().blas.dsyrk(1.0, part.T, 1.0, gram, overwrite_c=True)
    values, vectors = _scipy().eigh(gram, lower=False, overwrite_a=True, driver="evd")
    if values[-1] <= 0:
        return np.eye(rows.shape[1], 1, dtype=rows.dtype)
    least = max(tolerance, (16 * np.finfo(rows.dtype).eps) ** 2, len(values) * 1e-16)
    needed = int((np.cumsum(np.maximum(values, 0)) > least * values.sum()).sum())
    count = min(count, _LANES * ceil_div(needed, _LANES) if tolerance else needed)
    top = vectors[:, ::-1][:, :count].astype(rows.dtype)
    return top if is_tall else np.linalg.qr(tall @ top)[0]


def _scipy() -> ModuleType:
    """Imported on use, since it would slow the import of the package."""
    return importlib.import_module("scipy.linalg")
