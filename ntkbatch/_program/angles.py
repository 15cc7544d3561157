"""The angle t between two Gaussian variables, from the gap 1 - cos t.

The NTK of a rectifier is linear in t, and t = sqrt(2 gap) near 0: a cosine rounded to float32
would leave t wrong by 3e-4. So values come from the gap, which is propagated without cancellation.
The gap is not differentiable where an input is zero, so derivatives come from the covariance.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ntkbatch._core.sameness import pin

# How far rounding can take a computed cosine of parallel vectors from 1, in units of eps.
ROUNDING = 4


def root(q: jax.Array) -> jax.Array:
    """The square root of a variance, with every derivative zero at zero."""
    empty = q <= 0
    return pin(
        jnp.sqrt(jnp.where(empty, 1, q)), jnp.sqrt(jnp.where(empty, 0, lax.stop_gradient(q)))
    )


def inverse_root(q: jax.Array) -> jax.Array:
    """1 / sqrt(q), or zero where q is zero. It carries no derivative."""
    q = lax.stop_gradient(q)
    return 1 / jnp.sqrt(jnp.where(q <= 0, np.inf, q))


def snapped(gap: jax.Array, size: jax.Array | float = 1) -> jax.Array:
    """A difference of numbers of this `size`, or zero if rounding alone explains it."""
    return jnp.where(gap < ROUNDING * jnp.finfo(gap.dtype).eps * size, 0, gap)


def gap_from_cosine(cosine: jax.Array) -> jax.Array:
    return snapped(1 - lax.stop_gradient(cosine))


def coincide(gap: jax.Array, q1: jax.Array, q2: jax.Array) -> jax.Array:
    """Whether two variables are one: parallel, and with variances that differ by rounding alone."""
    return (gap == 0) & (snapped(jnp.abs(q1 - q2), q1) == 0)


def zero_if(equal_hashes: jax.Array, gap: jax.Array) -> jax.Array:
    """Zero for equal inputs. Asking for a small gap too makes a collision of hashes harmless."""
    return jnp.where(equal_hashes & (gap < 1024 * jnp.finfo(gap.dtype).eps), 0, gap)


def angle(gap: jax.Array) -> jax.Array:
    """arccos(1 - gap)."""
    obtuse = gap > 1
    near = jnp.where(obtuse, snapped(2 - gap, 2), gap)
    chord, ratio = jnp.sqrt(near), _polynomial(_chord_over_angle(gap.dtype), near)
    # The division comes last because XLA stores a quotient, where it would repeat cheaper steps
    # for each of their readers.
    return jnp.where(obtuse, np.pi * ratio - chord, chord) / ratio


def excess(t: jax.Array) -> jax.Array:
    """sin t - t cos t on [0, pi], with a small relative error."""
    square = t * t
    return t * square * _polynomial(_excess_over_cube(t.dtype), square)


def arc(k: jax.Array, scale: jax.Array, gap: jax.Array, t: jax.Array) -> tuple[jax.Array, ...]:
    """k, t and scale (sin t - t cos t), differentiable in k = scale cos t and the scale.

    `gap` and `t` supply the values. Where t is 0 or pi, or the scale 0, t has derivative zero.
    """
    fixed = lax.stop_gradient(scale)
    k, value = pin(k, fixed * (1 - gap)), fixed * excess(t)
    sine = jnp.sqrt(gap * snapped(2 - gap, 2))
    # Below this the rounding error of the tangents, divided by the sine, outweighs the slope.
    cusp = (sine * sine < jnp.finfo(sine.dtype).eps) | (fixed == 0)
    gap = jnp.where(cusp, 1, pin(-k / jnp.where(cusp, 1, scale), gap))
    moving = jnp.sqrt(gap * (2 - gap))
    t = pin(jnp.arctan2(moving, 1 - gap), t)
    return k, t, pin(scale * jnp.where(cusp, sine, moving) - t * k, value)


def rectified(
    a: ArrayLike, b: ArrayLike, k: jax.Array, scale: jax.Array, gap: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For f(x) = a min(x, 0) + b max(x, 0): E[f(u) f(v)], E[f'(u) f'(v)] and the outputs' gap.

    Cho and Saul (2009), "Kernel methods for deep learning", for two slopes.
    """
    a, b = jnp.asarray(a), jnp.asarray(b)
    mean, bend = (a * a + b * b) / 2, (a - b) ** 2 / (2 * np.pi)
    defined = jnp.where(scale == 0, 1, gap)
    t = angle(defined)
    k, slope, above = arc(k, scale, defined, t)
    ratio = lax.stop_gradient(bend / jnp.where(mean == 0, 1, mean))
    return mean * k + bend * above, mean - bend * slope, snapped(gap - ratio * excess(t), gap)


def arcsine(sine: jax.Array, cosine: jax.Array) -> jax.Array:
    """The angle t in [-pi/2, pi/2] with this sine and cosine, to a small relative error."""
    s, c = lax.stop_gradient((sine, cosine))
    chord = s / jnp.sqrt(1 + c)  # sign(t) sqrt(1 - cos t)
    return pin(jnp.arctan2(sine, cosine), chord / _polynomial(_chord_over_angle(s.dtype), 1 - c))


@functools.cache
def _chord_over_angle(dtype: np.dtype) -> np.ndarray:
    """sqrt(g) / arccos(1 - g) on [0, 1], from the series of its reciprocal."""
    n = np.arange(1, 50)
    series = np.cumprod(np.r_[1, (2 * n - 1) ** 2 / (4 * n * (2 * n + 1))])
    reciprocal = [1.0]
    for order in n:
        reciprocal.append(-float(np.dot(series[order:0:-1], reciprocal)))
    return _economized(np.array(reciprocal) / np.sqrt(2), 1, 8 if dtype.itemsize == 4 else 18)


@functools.cache
def _excess_over_cube(dtype: np.dtype) -> np.ndarray:
    """(sin t - t cos t) / t^3 as a polynomial in t^2, on [0, pi^2]."""
    series = [(-1) ** n * (2 * n + 2) / math.factorial(2 * n + 3) for n in range(16)]
    return _economized(np.array(series), np.pi**2, 6 if dtype.itemsize == 4 else 10)


def _economized(taylor: np.ndarray, end: float, terms: int) -> np.ndarray:
    """A power series on [0, end], cut short as a Chebyshev series. From the constant up."""
    chebyshev = np.polynomial.Polynomial(taylor).convert([0, end], np.polynomial.Chebyshev)
    return chebyshev.truncate(terms).convert(kind=np.polynomial.Polynomial).coef


def _polynomial(coefficients: np.ndarray, x: jax.Array) -> jax.Array:
    constants = coefficients.astype(x.dtype)
    result = lax.mul(x, constants[-1])
    for constant in constants[-2:0:-1]:
        result = lax.mul(lax.add(result, constant), x)
    return lax.add(result, constants[0])
