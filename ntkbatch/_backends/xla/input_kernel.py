"""The state before the first operation."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._backends.xla.block_state import BlockState, spread
from ntkbatch._backends.xla.taps import total
from ntkbatch._core.sameness import as_words, mix
from ntkbatch._core.types import Shape
from ntkbatch._program import angles, structure
from ntkbatch._program.ops import Program

# Up to this many channels, products are written out: they fuse, and give the gap exactly.
_FEW_CHANNELS = 4


class Examples(NamedTuple):
    """Inputs, with what is computed once for each. Every field has a leading axis of examples."""

    x: jax.Array
    """(n, channels, P) for P positions."""
    variance: jax.Array
    fingerprint: jax.Array
    """A hash of each position's channels."""


def examples(x: jax.Array) -> Examples:
    x = x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
    planes = x.swapaxes(1, 2)
    return Examples(planes, jnp.mean(planes * planes, axis=1), _hash(as_words(x)))


def _hash(words: jax.Array) -> jax.Array:
    """Hashes the last of three axes. Integer sums, unlike float ones, ignore their order."""
    words = mix(words + np.uint32(0x9E3779B9) * lax.broadcasted_iota(np.uint32, words.shape, 2))
    # XLA fuses a reduction of two arrays with their making; a single one it would store first.
    sums = lax.reduce(
        (words, words * words), (np.uint32(0),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), (2,)
    )
    return sums[0] ^ sums[1]


def initial(
    program: Program,
    first: Examples,
    second: Examples | None,
    spatial: Shape,
    ntk: bool,
    platform: str,
) -> BlockState:
    """The input kernel, K = x1 . x2 / channels and T = 0. `second` is None for a lone example."""
    both = first if second is None else jax.tree.map(lambda *a: jnp.concatenate(a), first, second)
    x1, x2 = first.x, (second or first).x
    _, channels, positions = x1.shape
    full = bool(spatial) and structure.pools(program)
    shape = (x1.shape[0], x2.shape[0], *[positions] * (1 + full))
    r = angles.inverse_root(both.variance)
    if channels <= _FEW_CHANNELS:
        planes = [both.x[:, channel] for channel in range(channels)]
        nngp = total(lax.mul(*spread(plane, shape)) for plane in planes) / channels
        gap = total(lax.square(lax.sub(*spread(plane * r, shape))) for plane in planes)
        gap = lax.stop_gradient(gap) / (2 * channels)
    else:
        nngp = _products(x1, x2, full) / channels
        r1, r2 = spread(r, shape)
        gap = angles.gap_from_cosine(nngp * r1 * r2)
        # A long dot product of equal vectors can miss their variance by many roundings.
        gap = angles.zero_if(lax.eq(*spread(both.fingerprint, shape)), gap)
    same = None
    if structure.activates_after_pool(program):
        wholes = _hash(both.fingerprint[:, None])
        same = lax.eq(*spread(wholes, (*shape[:2], 1)))[..., 0]
    return BlockState(
        nngp=nngp,
        ntk=jnp.zeros_like(nngp) if ntk else None,
        gap=gap,
        q=both.variance,
        same=same,
        spatial=spatial,
        on_cpu=platform == "cpu",
    )


def _products(x1: jax.Array, x2: jax.Array, full: bool) -> jax.Array:
    """The sum over channels of x1 x2, as an array over pairs."""
    product = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    if x1.shape[2] == 1:
        return lax.expand_dims(product("ic,jc->ij", x1[..., 0], x2[..., 0]), range(2, 3 + full))
    return product("icp,jcq->ijpq" if full else "icp,jcp->ijp", x1, x2)
