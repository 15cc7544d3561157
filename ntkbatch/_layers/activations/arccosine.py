"""Relu's Gaussian moments, with finite derivatives at parallel and at zero inputs.

Write p = sqrt(q1 q2) and cos t = K / p. The angle t has a cusp at parallel inputs, where it is
given the derivative 0, the mean of its one-sided ones. At p = 0 it is pi / 2.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

Pair = tuple[Array, Array]


def tolerance(x: Array) -> float:
    """How far rounding can take the cosine of parallel inputs from 1."""
    return 4 * float(jnp.finfo(x.dtype).eps)


def relu_moments(cov: Array, q1: Array, q2: Array) -> Pair:
    """E[relu(u) relu(v)] and E[step(u) step(v)]."""
    p = _root(q1) * _root(q2)
    _, supplement = _sine_and_supplement(_cosine(cov, p))
    return _value(cov, p), supplement / (2 * math.pi)


def _root(q: Array) -> Array:
    zero = q <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, q)))


@jax.custom_jvp
def _cosine(cov: Array, p: Array) -> Array:
    c = jnp.where(p == 0, 0, cov / jnp.where(p == 0, 1, p))
    return jnp.where(jnp.abs(c) >= 1 - tolerance(c), jnp.sign(c), c)


@_cosine.defjvp
def _cosine_jvp(primals: Pair, tangents: Pair) -> Pair:
    # The quotient rule as JAX writes it squares p, which overflows.
    (cov, p), (d_cov, d_p) = primals, tangents
    c = _cosine(cov, p)
    return c, jnp.where(p == 0, 0, (d_cov - c * d_p) / jnp.where(p == 0, 1, p))


def _sine_and_supplement(c: Array) -> Pair:
    """sin t and pi - t."""
    parallel = jnp.abs(c) >= 1
    inner = jnp.where(parallel, 0, c)
    sine = jnp.where(parallel, 0, jnp.sqrt((1 - inner) * (1 + inner)))
    return sine, jnp.where(parallel, math.pi * (c > 0).astype(c.dtype), jnp.arccos(-inner))


@jax.custom_jvp
def _value(cov: Array, p: Array) -> Array:
    c = _cosine(cov, p)
    sine, supplement = _sine_and_supplement(c)
    return p * ((sine + supplement * c) / (2 * math.pi))


@_value.defjvp
def _value_jvp(primals: Pair, tangents: Pair) -> Pair:
    # The angle's own derivative, which is infinite at parallel inputs, cancels.
    (cov, p), (d_cov, d_p) = primals, tangents
    sine, supplement = _sine_and_supplement(_cosine(cov, p))
    return _value(cov, p), (supplement * d_cov + sine * d_p) / (2 * math.pi)
