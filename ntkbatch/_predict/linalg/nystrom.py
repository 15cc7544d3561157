"""A preconditioner from a random part of the training set.

With C the kernel between those landmarks and all examples, and W their own, K ≈ Cᵀ W⁻¹ C = Fᵀ F
(Williams and Seeger 2001). The preconditioner is Fᵀ F + D, inverted by Woodbury's identity. D is
the ridge plus the diagonal that Fᵀ F misses.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core.division import ceil_div
from ntkbatch._predict import ridge
from ntkbatch._predict.linalg import factor, lapack
from ntkbatch._runtime.progress import Progress

_MOST_BLOCKS, _LEAST_WIDTH = 16, 256
_MOST_SHIFT = 1e-2
_SQUARES, _EXTRA_BLOCKS = 5, 3
"""How many matrices of rank x rank, and how many further blocks, are alive while it is built."""


class Preconditioner(NamedTuple):
    blocks: list[Array]
    """F, a few columns at a time, so that building it never takes a second copy."""
    lower: Array
    """The Cholesky factor of I + F D⁻¹ Fᵀ."""
    diagonal: Array
    """D, as a column."""

    def solve(self, b: Array) -> Array:
        b = b / self.diagonal
        parts = jnp.split(b, np.cumsum([block.shape[1] for block in self.blocks[:-1]], dtype=int))
        projected = sum(block @ part for block, part in zip(self.blocks, parts, strict=True))
        inner = factor.solve(self.lower, projected).T
        return b - jnp.concatenate([(inner @ block).T for block in self.blocks]) / self.diagonal


def _width(count: int) -> int:
    return ceil_div(count, min(_MOST_BLOCKS, ceil_div(count, _LEAST_WIDTH)))


def block_bytes(count: int, rank: int, itemsize: int) -> int:
    return itemsize * rank * max(rank, _width(count))


def peak_bytes(count: int, rank: int, itemsize: int) -> int:
    return itemsize * rank * (count + _SQUARES * rank + _EXTRA_BLOCKS * _width(count))


def best_rank(count: int) -> int:
    """Building it takes 4 n rank² operations, which at this rank is the time of a few passes."""
    return min(count, math.ceil(16 * math.sqrt(count)))


def build(
    entries: Callable[[np.ndarray, np.ndarray | slice], Array],
    rank: int,
    diagonal: Array,
    shift: Array,
    show: bool | None,
) -> Preconditioner:
    """`entries` gives the kernel at an array of rows, and an array or a slice of columns."""
    count, width = len(diagonal), _width(len(diagonal))
    landmarks = np.sort(np.random.default_rng(0).choice(count, rank, replace=False))
    spans = [slice(start, start + width) for start in range(0, count, width)]
    root, blocks = _inverse_root(entries(landmarks, landmarks)), []
    with Progress(len(spans), show, "block") as bar:
        for span in spans:
            blocks.append(jax.block_until_ready(_whitened(root, entries(landmarks, span))))
            bar.advance()
    del root
    diagonal = _diagonal(jnp.concatenate(list(map(_square_sums, blocks))), diagonal, shift)
    gram = jnp.eye(rank, dtype=diagonal.dtype)
    for block, span in zip(blocks, spans, strict=True):
        gram = jax.block_until_ready(_with_block(gram, block, diagonal[span]))
    return Preconditioner(blocks, lapack.cholesky(gram), diagonal)


def _floor(diagonal: Array) -> Array:
    """The subtraction in `solve` loses what lies this far below the largest eigenvalue."""
    limits = jnp.finfo(diagonal.dtype)
    floor = jnp.maximum(10 * limits.eps * diagonal.sum(), ridge.LEAST_JITTER * diagonal.mean())
    return floor + limits.tiny**0.5


@jax.jit
def _inverse_root(w: Array) -> Array:
    """Of W with a shift well above its rounding errors, which may exceed those of its type."""
    w, identity = lax.stop_gradient(w + w.T) / 2, jnp.eye(len(w), dtype=w.dtype)

    def fails(shift: Array) -> Array:
        pivots = jnp.diagonal(lapack.cholesky(w + shift / 4 * identity))
        return ~jnp.isfinite(pivots).all() & (shift < _MOST_SHIFT * jnp.diagonal(w).mean())

    shift = lax.while_loop(fails, lambda shift: 10 * shift, _floor(jnp.abs(jnp.diagonal(w))))
    return factor.half_solve(lapack.cholesky(w + shift * identity), identity)


@jax.jit
def _whitened(root: Array, block: Array) -> Array:
    return jnp.matmul(root, lax.stop_gradient(block), precision="highest")


@jax.jit
def _square_sums(block: Array) -> Array:
    return jnp.sum(block**2, 0)


@jax.jit
def _diagonal(captured: Array, diagonal: Array, shift: Array) -> Array:
    missed = jnp.maximum(diagonal - captured, 0)
    return lax.stop_gradient(jnp.maximum(shift + missed, _floor(diagonal))[:, None])


@jax.jit
def _with_block(gram: Array, block: Array, diagonal: Array) -> Array:
    return gram + jnp.matmul(block, block.T / diagonal, precision="highest")
