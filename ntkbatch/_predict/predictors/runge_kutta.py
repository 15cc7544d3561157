"""Adaptive Runge-Kutta steps (Dormand and Prince 1980) that JAX can differentiate as they are.

The adjoint method of `odeint` retraces the path backwards in time, where every mode that decayed
grows. Here the backward pass takes the forward steps again, from checkpoints.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from ntkbatch._core import compat

_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
"""The solution of order five, which is the last stage, less that of order four."""
DECAY_LIMIT, TURN_LIMIT = 2.5, 1.0
"""A step damps a mode if it is no longer than these, over the mode's rate or its frequency."""
_FAN_OUT, _LEVELS = 64, 4
MOST_STEPS = _FAN_OUT**_LEVELS
"""Between two times, under a derivative, which then holds `_FAN_OUT * _LEVELS` states."""

StepLimit: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]
"""From the state and the last guess of its fastest mode, the longest step and a better guess."""


class KahanSum(NamedTuple):
    """A sum with what rounding lost of it (Kahan 1965), so that a slow mode never stalls."""

    total: Array
    lost: Array

    def plus(self, term: Array) -> "KahanSum":
        total = self.total + (term + self.lost)
        return KahanSum(total, (term + self.lost) - (total - self.total))


class Point(NamedTuple):
    x: KahanSum
    velocity: Array
    step: Array
    """The length to try next."""
    mode: Array
    """What the `StepLimit` keeps from one step to the next."""


class _Leg(NamedTuple):
    point: Point
    elapsed: KahanSum
    done: Array


class Integrator(NamedTuple):
    """Of dx/dt = `velocity(x)`. Only with a `limit` can it be differentiated."""

    velocity: Callable[[Array], Array]
    tolerance: float
    unit: Array
    """The size of x, below which the tolerance is absolute."""
    limit: StepLimit | None

    def start(self, x: Array, mode: Array) -> Point:
        velocity = self.velocity(x)
        step = lax.stop_gradient(0.01 * self.unit / jnp.abs(velocity).max())
        return Point(KahanSum(x, jnp.zeros_like(x)), velocity, step, mode)

    def advanced(self, point: Point, duration: Array, skip: Array) -> Point:
        """It is NaN if the steps run out, or if none is short enough."""

        def step(leg: _Leg) -> _Leg:
            return self._stepped(leg, duration)

        zero = jnp.zeros_like(point.step)
        leg = compat.vary_together(_Leg(point, KahanSum(zero, zero), skip), duration)
        if self.limit is None:
            return lax.while_loop(lambda leg: ~leg.done, step, leg).point
        point, _, done = _checkpointed(step, leg, _LEVELS)
        return point._replace(x=point.x._replace(total=point.x.total * jnp.where(done, 1, jnp.nan)))

    def _stepped(self, leg: _Leg, duration: Array) -> _Leg:
        (x, velocity, tried, mode), elapsed, done = leg
        if self.limit is not None:
            longest, mode = self.limit(x.total, mode)
            tried = jnp.minimum(tried, longest)
        left = duration - elapsed.total - elapsed.lost
        last = ~(tried < left)
        # Only the last step depends on the duration, and so carries its derivative.
        length = jnp.where(done, 0, jnp.where(last, left, tried))
        slopes = [velocity]
        for weights in _STAGES:
            reached = x.plus(length * _combined(weights, slopes))
            slopes.append(self.velocity(reached.total))
        allowed = self.tolerance * (self.unit + jnp.abs(x.total))
        error, taken = lax.stop_gradient((length * _combined(_ERROR, slopes) / allowed, length))
        # A derivative errs by several times more than the path, so it gets the stricter norm.
        error = jnp.sqrt(jnp.mean(error**2)) if self.limit is None else jnp.abs(error).max()
        accepted = (error <= 1) & ~done
        step = taken * jnp.clip(jnp.nan_to_num(0.9 * error**-0.2), 0.2, 5)
        step = jnp.where(done | (last & accepted), jnp.maximum(tried, step), step)
        failed = ~accepted & ~done & ~(step > jnp.finfo(step.dtype).tiny)
        x, velocity, elapsed = jax.tree.map(
            lambda new, old: jnp.where(accepted, new, old),
            (reached, slopes[-1], elapsed.plus(taken)),
            (x._replace(total=jnp.where(failed, jnp.nan, x.total)), velocity, elapsed),
        )
        return _Leg(Point(x, velocity, step, mode), elapsed, done | failed | (last & accepted))


def _combined(weights: Sequence[float], slopes: Sequence[Array]) -> Array:
    first, *others = (w * slope for w, slope in zip(weights, slopes, strict=True) if w)
    return sum(others, first)


def _checkpointed(step: Callable[[_Leg], _Leg], leg: _Leg, levels: int) -> _Leg:
    """A `while_loop` as nested scans, which skip what is left once it is done."""

    def block(leg: _Leg) -> _Leg:
        if not levels:
            return step(leg)
        return lax.fori_loop(0, _FAN_OUT, lambda _, leg: _checkpointed(step, leg, levels - 1), leg)

    def unless_done(leg: _Leg) -> _Leg:
        return lax.cond(_anywhere(~leg.done), block, lambda leg: leg, leg)

    return jax.checkpoint(unless_done, prevent_cse=False)(leg)


@custom_vmap
def _anywhere(flag: Array) -> Array:
    """One flag for all values of a `vmap`, under which a `cond` would otherwise skip nothing."""
    return flag


_anywhere.def_vmap(lambda size, mapped, flags: (_anywhere(flags.any()), False))
