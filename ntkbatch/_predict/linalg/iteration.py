"""Preconditioned conjugate gradients, for each column of the right side at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import compat
from ntkbatch._predict import ridge
from ntkbatch._predict.linalg.nystrom import Preconditioner
from ntkbatch._predict.tracing import reports
from ntkbatch._runtime.progress import Progress

VECTORS = 16
"""How many arrays like the right side are alive during a step."""
_PASSES_BETWEEN_CHECKS = 50
_MOST_DRIFTS = 3


class Stop(NamedTuple):
    tolerance: float
    max_passes: int


class Outcome(NamedTuple):
    residual: Array
    """The largest |b - A x| / |b| of any column, from a product of its own."""
    passes: Array
    stalled: Array
    """Whether rounding kept the residual above the tolerance."""

    @property
    def is_singular(self) -> Array:
        """Whether rounding left much of the labels unexplained, not just the last digits."""
        return self.stalled & ~(self.residual < 0.1)

    def report(self, stop: Stop) -> None:
        start = (
            "Conjugate gradients did not converge: after {} passes the relative residual is "
            f"{{:.1e}}, above the tolerance of {stop.tolerance:g}."
        )
        reports.report(
            ~jnp.isfinite(self.residual),
            "Conjugate gradients broke down: the kernel is not positive semi-definite, or has "
            "non-finite entries (NaN or infinity). Check the kernel function.",
            error=np.linalg.LinAlgError,
        )
        failed, values = self.residual > stop.tolerance, (self.passes, self.residual)
        rounding = f"Rounding limits it, or the kernel is singular. {ridge.REMEDY}"
        reports.report(failed & self.stalled, f"{start} {rounding}", *values)
        slow = "Raise `max_passes`, `diag_reg`, or `memory_limit` for a better preconditioner."
        reports.report(failed & ~self.stalled, f"{start} {slow}", *values)


class _State(NamedTuple):
    x: Array
    r: Array
    direction: Array
    energy: Array
    """rᵀ P⁻¹ r, for each column."""
    residual: Array
    passes: Array
    drifts: Array
    """How often rounding had moved the running residual by much of the tolerance, or had left a
    direction with no curvature."""
    checking: Array
    """Whether the next pass multiplies x, for the true residual, and not the direction."""
    done: Array


def solve(
    times: Callable[[Array], Array],
    preconditioner: Preconditioner,
    b: Array,
    stop: Stop,
    progress: bool | None,
    agreed: Callable[[Array], Array],
    start: Array | None = None,
) -> tuple[Array, Outcome]:
    """Solves `times(x) = b`. `agreed` gives every process the same one of their values.

    Under a transform the solves of derivatives report their own failures. They have other right
    sides, so only outside one does it begin at the guess `start`.
    """

    def run(times: Callable[[Array], Array], b: Array) -> tuple[Array, Outcome]:
        guess = None if start is None or compat.is_tracing() else (start, times(start))
        state, unit, norms = _begin(preconditioner, b, guess)

        def step(state: _State) -> _State:
            v = jnp.where(state.checking, state.x, state.direction)
            return _advance(state, times(v), unit, preconditioner, stop)

        if compat.is_tracing():
            state = lax.while_loop(lambda state: ~state.done, step, state)
        else:
            with Progress(100, progress, "%") as bar:
                while not agreed(state.done):
                    state = step(state)
                    bar.move_to(_percent(float(state.residual), stop.tolerance))
        outcome = Outcome(state.residual, state.passes, state.drifts >= _MOST_DRIFTS)
        if compat.is_tracing():
            is_derivative = (jnp.abs(b - given) > 0).any()
            lax.cond(is_derivative, lambda: outcome.report(stop), lambda: None)
        return state.x * norms, outcome

    if not compat.is_tracing():
        return run(times, b)
    given = lax.stop_gradient(b)
    return lax.custom_linear_solve(times, b, run, symmetric=True, has_aux=True)


def _percent(residual: float, tolerance: float) -> int:
    """The residual falls by about the same factor in each pass."""
    share = math.log(residual) / math.log(tolerance) if 0 < residual < 1 else float(residual == 0)
    return int(100 * min(share, 1))


def _norms(columns: Array) -> Array:
    return jnp.linalg.norm(columns, axis=0, keepdims=True)


def _dots(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, 0, keepdims=True)


def _ratio(a: Array, b: Array) -> Array:
    """0 for a column that is solved exactly."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


@jax.jit
@jax.default_matmul_precision("highest")
def _begin(
    preconditioner: Preconditioner, b: Array, guess: tuple[Array, Array] | None
) -> tuple[_State, Array, Array]:
    """`guess` is an x and its product."""
    largest = jnp.abs(b).max(0, keepdims=True)
    norms = largest * _norms(_ratio(b, largest))
    unit = _ratio(b, norms)
    x, r = jnp.zeros_like(b), unit
    if guess is not None:
        x, r = _ratio(guess[0], norms), unit - _ratio(guess[1], norms)
    z, no = preconditioner.solve(r), jnp.bool_(False)
    passes, drifts = jnp.int32(guess is not None), jnp.int32(0)
    return _State(x, r, z, _dots(r, z), _norms(r).max(), passes, drifts, no, no), unit, norms


@jax.jit
@jax.default_matmul_precision("highest")
def _advance(
    state: _State, product: Array, b: Array, preconditioner: Preconditioner, stop: Stop
) -> _State:
    checked, passes = state.checking, state.passes + 1
    curvature = _dots(state.direction, product)
    length = jnp.where(checked, 0, _ratio(state.energy, curvature))
    flat = ~checked & ((curvature <= 0) & (_norms(state.r) > stop.tolerance)).any()
    r = jnp.where(checked, b - product, state.r - length * product)
    residual, change = _norms(r).max(), r - state.r
    drifted = checked & (_norms(change).max() > stop.tolerance / 2)
    z = preconditioner.solve(r)
    # Polak and Ribière's form tolerates the preconditioner's rounding. After a check that found
    # a drift, the old direction no longer belongs to the residual.
    kept = jnp.where(drifted, 0, _ratio(_dots(z, change), state.energy))
    goes_on = checked & ~drifted
    direction = jnp.where(goes_on, state.direction, z + kept * state.direction)
    drifts = state.drifts + (drifted | flat)
    ends = ~(residual > stop.tolerance) | (passes + 1 >= stop.max_passes) | (drifts >= _MOST_DRIFTS)
    return _State(
        state.x + length * state.direction,
        r,
        direction,
        jnp.where(goes_on, _dots(r, direction), _dots(r, z)),
        residual,
        passes,
        drifts,
        ~checked & (ends | (passes % _PASSES_BETWEEN_CHECKS == 0)),
        checked & ends,
    )
