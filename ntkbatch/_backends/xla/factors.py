"""The operations that multiply a kernel by a factor of each example and position, and Dropout."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._backends.xla.block_state import BlockState
from ntkbatch._core.hints import stored
from ntkbatch._program import ops


def normalize(op: ops.Normalize, state: BlockState) -> BlockState:
    q = state.q.mean(1, keepdims=True) if op.over_positions else state.q
    q += lax.square(op.floor)
    factors = jnp.where(q <= 0, 0, op.gain * lax.rsqrt(jnp.where(q <= 0, 1, q)))
    return _scaled(state, jnp.broadcast_to(stored(factors), state.q.shape))


def mask(op: ops.Mask, state: BlockState) -> BlockState:
    assert state.masks is not None
    return _scaled(state, state.masks[:, op.channel, : math.prod(state.spatial)])


def _scaled(state: BlockState, factors: jax.Array) -> BlockState:
    """No angle changes, and where a factor is zero nothing reads the gap."""
    first, second = state.spread(factors)
    nngp, ntk = jax.tree.map(lambda k: k * first * second, (state.nngp, state.ntk))
    return state.replace(nngp=nngp, ntk=ntk, q=state.q * factors * factors)


def dropout(op: ops.Dropout, state: BlockState) -> BlockState:
    """Each output gains an independent part, whose share of its variance is 1 - rate."""
    shape, rate = state.nngp.shape, lax.stop_gradient(op.rate)
    if state.diagonal is None:
        itself = jnp.ones(shape[:2], bool)
    else:
        itself = state.diagonal & (jnp.asarray(op.one_set) > 0)
    own = lax.broadcast_in_dim(itself, shape, (0, 1))
    if state.axes == 2:
        own &= lax.eq(*(lax.broadcasted_iota(np.int32, shape, axis) for axis in (2, 3)))
    gain = 1 / op.rate
    nngp, ntk = jax.tree.map(lambda k: jnp.where(own, k * gain, k), (state.nngp, state.ntk))
    return state.replace(
        nngp=nngp,
        ntk=ntk,
        gap=jnp.where(own, state.gap, rate * state.gap + (1 - rate)),
        q=state.q * gain,
        same=None if state.same is None else state.same & (itself | (rate == 1)),
    )
