"""The Hermite coefficients of a function of a Gaussian, and their table for the compiled kernels.

For u = s x with x standard, f(u) is the sum of a_k(s) He_k(x) / sqrt(k!). Mehler's formula then
gives E[f(u) f(v)] as the sum of a_k(s1) a_k(s2) c^k, where c is the correlation.
"""

import functools
from collections.abc import Callable

import numpy as np

# As in `activations/tabulated.h` of the C++.
_EDGES = np.array([0, 0.5, 1, 2, 4, 8, 16, 32])
_ORDERS = 24
GROUP = 4
# For float32 and float64: the orders that are read, their rounding, and the error that is allowed.
_PRECISIONS = ((16, 2.0**-24, 1e-6), (_ORDERS, 2.0**-48, 1e-11))
_NEEDED = (0.25, 1.0)
"""A table that doesn't span these deviations would seldom serve."""


@functools.cache
def gauss_hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes x, and the matrix that takes f(s x) to the first `count` coefficients a_k(s)."""
    # Golub and Welsch (1969). The recurrence keeps the digits of the smallest weights.
    nodes = np.linalg.eigvalsh(np.diag(np.sqrt(np.arange(1.0, count)), -1))
    rows = [0 * nodes, np.exp(-(nodes**2) / 4)]
    for k in range(count - 1):
        rows.append((nodes * rows[-1] - np.sqrt(k) * rows[-2]) / np.sqrt(k + 1))
    basis = np.stack(rows[1:], 1)
    basis /= np.maximum(np.linalg.norm(basis, axis=1, keepdims=True), np.finfo(float).tiny)
    return nodes, basis[:, :1] * basis


def columns(count: int) -> int:
    """How many values the C++ keeps for each example: those of f and f', with a norm per group."""
    return 2 * (count + count // GROUP)


def tabulated(evaluate: Callable[[np.ndarray], np.ndarray], count: int) -> bytes | None:
    """The table of `count` coefficients of f and of f', or None if they aren't smooth in s.

    `evaluate` gives f and f' at an array of points, stacked. The table holds the range of s in
    which it was found to agree with the coefficients themselves, between its own points.
    """
    nodes, matrix = gauss_hermite(count)
    fitted = np.polynomial.chebyshev.chebpts1(_ORDERS)
    checked = np.polynomial.chebyshev.chebpts2(2 * _ORDERS)[1:]
    starts, widths = _EDGES[:-1, None], np.diff(_EDGES)[:, None]
    known = starts + widths * (fitted + 1) / 2
    tests = np.sort(np.r_[2.0 ** np.arange(-60, -8), (starts + widths * (checked + 1) / 2).flat])
    values = evaluate(np.r_[0, known.flat, tests][:, None] * nodes)

    with np.errstate(all="ignore"):  # A function may overflow, which ends the range.
        at_zero = values[:, 0, 0].copy()
        values[0] -= at_zero[0]
        at_known, right = np.split(values[:, 1:] @ matrix, [known.size], axis=1)
        at_known[0] /= known.reshape(-1, 1)
        inverse = np.linalg.inv(np.polynomial.chebyshev.chebvander(fitted, _ORDERS - 1))
        table = np.einsum("ij,fpjk->pfki", inverse, at_known.reshape(2, *known.shape, count))

        whole = right.copy()
        whole[0, :, 0] += at_zero[0]
        sizes = np.linalg.norm(whole, axis=-1)
        ranges = [_range(table, tests, right, sizes, *precision) for precision in _PRECISIONS]
        if any(low > _NEEDED[0] or high < _NEEDED[1] for low, high in ranges):
            return None
        numbers = np.r_[np.ravel(ranges), at_zero, table.flat]
        high = numbers.astype(np.float32)
        return np.stack([high, (numbers - high).astype(np.float32)], 1).tobytes()


def _range(
    table: np.ndarray,
    tests: np.ndarray,
    right: np.ndarray,
    sizes: np.ndarray,
    orders: int,
    rounding: float,
    allowed: float,
) -> tuple[float, float]:
    """The run of deviations around the needed ones in which the table is right."""
    piece = np.searchsorted(_EDGES, tests) - 1
    place = 2 * (tests - _EDGES[piece]) / np.diff(_EDGES)[piece] - 1
    series, basis = (
        table[piece, ..., :orders],
        np.polynomial.chebyshev.chebvander(place, orders - 1),
    )
    factors = np.stack([tests, np.ones_like(tests)])
    found = np.einsum("tfki,ti->ftk", series, basis) * factors[..., None]
    spread = np.linalg.norm(np.abs(series).sum(-1), axis=-1).T * factors
    error = np.linalg.norm(found - right, axis=-1) + rounding * spread
    # The table's numbers are pairs of float32, whose range is narrow.
    fits = (spread < 1e30) & ((sizes == 0) | (sizes > 1e-25 * factors))
    wrong = np.flatnonzero(~((error <= allowed * sizes) & fits).all(0))
    below, above = wrong[tests[wrong] < _NEEDED[1]], wrong[tests[wrong] >= _NEEDED[1]]
    low = tests[below[-1] + 1] if len(below) else 0.0
    return low, tests[above[0] - 1] if len(above) else tests[-1]
