"""Draws from a normal distribution whose covariance may be singular."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core import arrays
from ntkbatch._core.types import Shape
from ntkbatch._predict.kernels import padding
from ntkbatch._predict.linalg import lapack
from ntkbatch._predict.numerics import host
from ntkbatch._predict.solvers.budget import Budget
from ntkbatch._predict.solvers.protocol import MemoryNeed
from ntkbatch._predict.variances import Variances
from ntkbatch._runtime.memory import format_bytes

_MATRICES, _COPIES = 7, 3
"""How many arrays like the covariance, and like the draws, are alive at once."""
_FEW = 2**12
"""Up to so many numbers are drawn in powers of two, so that few sizes are compiled."""


def checked_shape(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    except TypeError:
        raise TypeError(
            f"`shape` must be the number of draws, or a tuple of integers, but is {shape!r}. Under "
            "`jit`, make it a static argument."
        ) from None
    if min(sizes, default=0) < 0:
        raise ValueError(f"`shape` must not be negative, but is {shape!r}.")
    return sizes


def check_key(key: object) -> None:
    if not arrays.is_one_key(key):
        raise TypeError(
            "`key` must be one random key, such as `jax.random.key(0)`, and comes before `x`. For "
            "several draws, give `shape`."
        )


def require_room(points: int, numbers: int, budget: Budget) -> None:
    least = budget.resident + 8 * (_MATRICES * points**2 + _COPIES * numbers)
    summary = f"Drawing {numbers:,} numbers at {points:,} points needs {format_bytes(least)}"
    MemoryNeed(least, summary, "ask for fewer points or draws at once").require_within(budget)


def white(key: Array, shape: Shape, axis: int, budget: Budget) -> Array:
    """Enough standard normal numbers for draws of this shape, whose `axis` counts the points."""
    count = math.prod(shape)
    require_room(shape[axis], count, budget)
    return jax.random.normal(key, (padding.capacity(count, 1 if count <= _FEW else 32, 64),))


def around(mean: Array, variances: Variances, white: Array, lead: Shape) -> Array:
    """Draws of shape (*lead, *mean.shape). Each output has the covariance of `variances`."""
    covariance = host.applied(Variances.repaired, variances)
    return _colored(mean, covariance, variances.prior, white, lead=lead)


@host.or_precise
def _colored(mean: Array, covariance: Array, prior: Array, white: Array, *, lead: Shape) -> Array:
    """The root is taken in units of the `prior`, in which all entries are rounded alike."""
    xp, points = host.namespace(covariance), len(mean)
    scale = xp.sqrt(xp.where(prior > 0, prior, 1))[:, None]
    root = (_root if xp is np else _differentiable_root)(covariance / scale / scale.T)
    white = white[: math.prod(lead) * mean.size].reshape(points, -1)
    noise = (scale * lapack.matmul(root, white)).reshape(points, *lead, *mean.shape[1:])
    return mean[(None,) * len(lead)] + xp.moveaxis(noise, 0, len(lead))


def _spectrum(matrix: Array) -> tuple[Array, Array]:
    """The roots of the eigenvalues, and the eigenvectors.

    A negative eigenvalue shows the size of rounding errors. Any that is no larger counts as 0.
    """
    xp = host.namespace(matrix)
    values, vectors = lapack.eigh(matrix)
    noise = xp.maximum(-values[0], len(values) * xp.finfo(values.dtype).eps * values[-1])
    is_lost = values <= noise
    return xp.where(is_lost, 0, xp.sqrt(xp.where(is_lost, 1, values))), vectors


def _root(matrix: Array) -> Array:
    """The symmetric square root, which unlike the eigenvectors is continuous in the matrix."""
    roots, vectors = _spectrum(matrix)
    return lapack.matmul(vectors * roots[None], vectors.T)


_differentiable_root = jax.custom_jvp(_root)


@_differentiable_root.defjvp
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """S dS + dS S = dA, which has a solution at repeated eigenvalues too."""
    roots, vectors = _spectrum(*primals)
    sums = roots[:, None] + roots[None]
    gains = jnp.where(sums > 0, 1 / jnp.where(sums > 0, sums, 1), 0)

    def between(a: Array, middle: Array) -> Array:
        return lapack.matmul(lapack.matmul(a, middle), a.T)

    change = between(vectors, gains * between(vectors.T, *tangents))
    return lapack.matmul(vectors * roots[None], vectors.T), change
