"""A Cholesky factor with further rows, for examples that join the training set.

A ridge in units of the mean diagonal moves when they do, which no new row can express. So the
factor keeps the ridge that it has, and the matrix is L Lᵀ + δ I, for a number δ, the *drift*. With
G = I + δ L⁻¹ L⁻ᵀ that is L G Lᵀ. The eigenvalues of G lie between 1 and the ratio of the two
ridges, so conjugate gradients invert it in a few steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._predict.linalg import factor, lapack
from ntkbatch._predict.linalg.factor import Factor
from ntkbatch._predict.numerics import host, precision
from ntkbatch._predict.numerics.precision import plain
from ntkbatch._predict.ridge import Ridge

_MOST_RATIO, _MOST_STEPS = 16, 100
"""Between ridges this far apart, so many steps reach the last digit of float64."""


class Border(NamedTuple):
    """The kernel of the new examples."""

    cross: Array
    """With the old ones, which are its columns."""
    corner: Array
    """With each other."""


@host.or_precise
def extend(
    lower: Array,
    drift: Array | None,
    jitter: Array,
    border: Border,
    y: Array,
    regularizer: Ridge,
    *,
    epsilon: float,
) -> tuple[Factor, Array | None]:
    """The factor and its drift, for the labels and the ridge of all examples.

    With a drift, the factor's likelihood is not that of the matrix: `settle` gives that.
    """
    xp, old = host.namespace(lower), len(lower)
    own, scale = xp.diagonal(border.corner), plain(regularizer.diag_reg)
    noise, diagonal = xp.broadcast_to(plain(regularizer.noise), (len(y),)), factor.diagonal(lower)
    held = wanted = scale
    if not regularizer.absolute:
        before = 0 if drift is None else drift
        unit = ((diagonal - noise[:old]).mean() + before) / (1 + jitter + scale)
        moved = scale * (own - unit).sum() / len(y)
        held, wanted, drift = scale * unit - before, scale * unit + moved, before + moved
    shift = held + noise[old:] + jitter * xp.where(own > 0, own, diagonal.mean())
    rows = factor.half_solve(lower, border.cross.T).T
    corner = lapack.shifted_cholesky(border.corner - lapack.matmul(rows, rows.T), shift)
    lower = bordered(lower, xp.zeros_like(rows.T), rows, corner)
    weights = solve(lower, drift, y, epsilon)
    # A smaller ridge lowers the least eigenvalue by no more than its own share.
    share = xp.where(wanted < held, wanted / xp.where(held > 0, held, 1), 1)
    is_near = (wanted <= _MOST_RATIO * held) & (held <= _MOST_RATIO * wanted)
    sizes = xp.concatenate([diagonal, own + shift])[:, None]
    return factor.assessed(lower, weights, y, sizes, jitter, epsilon, share * is_near), drift


@host.or_precise
def settle(lower: Array, drift: Array, y: Array, *, epsilon: float) -> Factor:
    """The factor of L Lᵀ + δ I. It takes no kernel, but as much arithmetic as the first did."""
    zero = host.namespace(lower).zeros_like(drift)
    matrix = lapack.matmul(lower, lower.T)
    return factor.of_matrix(matrix, y, Ridge(drift, True, zero), zero, epsilon=epsilon)


@host.or_precise
def labels(lower: Array, weights: Array) -> precision.Precise:
    """The y for which a factor with no drift gave these weights."""
    return precision.Double(lapack.matmul(lower, lapack.matmul(lower.T, weights)))


def bordered(matrix: Array, right: Array, below: Array, corner: Array) -> Array:
    if host.namespace(matrix, right, below, corner) is jnp:
        return jnp.block([[matrix, right], [below, corner]])
    old, side = len(matrix), len(matrix) + len(corner)
    whole: Array = np.empty((side, side), matrix.dtype)  # type: ignore[assignment]
    whole[:old, :old], whole[:old, old:], whole[old:, :old] = matrix, right, below
    whole[old:, old:] = corner
    return whole


def solve(lower: Array, drift: Array | None, b: Array, tolerance: float) -> Array:
    """(L Lᵀ + δ I)⁻¹ b."""
    whitened = corrected(lower, drift, factor.half_solve(lower, b), tolerance)
    return factor.back_solve(lower, whitened)


def corrected(lower: Array, drift: Array | None, b: Array, tolerance: float) -> Array:
    """G⁻¹ b, to a relative `tolerance`."""
    return b if drift is None else _corrected(lower, drift, b, tolerance)


class _State(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    square: Array
    """The residual's, for each column."""
    steps: Array | int


@host.or_jit
def _corrected(lower: Array, drift: Array, b: Array, tolerance: float) -> Array:
    xp = host.namespace(lower, drift, b)

    def times(v: Array) -> Array:
        return v + drift * factor.half_solve(lower, factor.back_solve(lower, v))

    def dots(a: Array, b: Array) -> Array:
        return host.einsum("ij,ij->j", a, b)[None]

    def ratio(a: Array, b: Array) -> Array:
        return xp.where(b > 0, a / xp.where(b > 0, b, 1), 0)

    def run(times: Callable[[Array], Array], b: Array) -> Array:
        size = xp.abs(b).max(0, keepdims=True)
        unit = ratio(b, size)  # Its squares stay in range.
        first = dots(unit, unit)

        def goes_on(state: _State) -> Array:
            return (state.square > tolerance**2 * first).any() & (state.steps < _MOST_STEPS)

        def step(state: _State) -> _State:
            product = times(state.direction)
            length = ratio(state.square, dots(state.direction, product))
            residual = state.residual - length * product
            square = dots(residual, residual)
            direction = residual + ratio(square, state.square) * state.direction
            x = state.x + length * state.direction
            return _State(x, residual, direction, square, state.steps + 1)

        state = _State(xp.zeros_like(unit), unit, unit, first, 0)
        if xp is jnp:
            return lax.while_loop(goes_on, step, state).x * size
        while goes_on(state):
            state = step(state)
        return state.x * size

    return run(times, b) if xp is np else lax.custom_linear_solve(times, b, run, symmetric=True)
