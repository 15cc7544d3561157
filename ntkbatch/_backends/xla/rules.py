"""What each operation does to a `BlockState`.

The gap of a sum of independent parts (taps, a bias, branches) needs no subtraction of nearly equal
numbers. With e the square root of a part's share of the variance, it is the sum over parts of
e1 e2 gap + (e1 - e2)^2 / 2.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._backends.xla import taps
from ntkbatch._backends.xla.block_state import BlockState, diagonal
from ntkbatch._backends.xla.taps import Taps, total
from ntkbatch._core.hints import stored
from ntkbatch._core.sameness import pin
from ntkbatch._program import angles, ops


def affine(op: ops.Affine, state: BlockState) -> BlockState:
    ones = (1,) * len(state.spatial)
    window = op.window or ops.Window(ones, ones, "VALID")
    moves = taps.slides(window, state.spatial)
    if window.padding == "CIRCULAR":
        wrap = functools.partial(taps.wrap, moves, state.spatial)
        extent = (
            n + move.before + move.after for n, move in zip(state.spatial, moves, strict=True)
        )
        state = state.moved(wrap, tuple(extent))

    weight, gain = (value / math.prod(window.shape) for value in (op.w_var, op.ntk_gain))
    if state.ntk is not None:
        state = state.replace(ntk=weight * state.ntk + gain * state.nngp)
    *early, last = taps.passes(moves, state.spatial, padded=window.pads_with_zeros)
    for part in early:
        state = _window_sum(state, part, 1, None)
    state = _window_sum(state, last, weight, op.b_var)
    if state.ntk is not None:
        state = state.replace(ntk=state.ntk + op.ntk_bias)

    spatial = tuple(move.size for move in moves)
    if spatial == state.spatial:
        return state
    return state.moved(functools.partial(taps.stops, moves, state.spatial), spatial)


def _window_sum(state: BlockState, window: list[Taps], weight: Any, bias: Any) -> BlockState:
    """K' = weight sum(K) + bias and T' = sum(T), at every anchor."""
    margin = taps.margins(window)
    zero = 0 * lax.stop_gradient(state.q[: state.nngp.shape[0], 0]) if state.on_cpu else None
    summed = functools.partial(taps.window_sum, window=window, axes=state.axes, zero=zero)
    nngp, q = weight * summed(state.nngp), weight * taps.window_sum(state.q, window, 1)
    if bias is not None:
        nngp, q = nngp + bias, q + bias

    padded = taps.pad(stored(state.q), margin, 1) if any(margin) else state.q
    s = jnp.sqrt(lax.stop_gradient(weight * padded))
    r = angles.inverse_root(q)
    s1, s2 = state.spread(taps.shifted(s, margin, 1, 0))
    r1, r2 = state.spread(r)
    shares = [] if bias is None else [jnp.sqrt(lax.stop_gradient(bias)) * r]
    for column in window:
        inside = r * column.mask(r.shape[1]).astype(r.dtype)[None] if column.inside else r
        shares += [taps.shifted(s, margin, 1, shift) * inside for shift in column.shifts]
    gap = summed(s1 * s2 * state.gap) * r1 * r2
    gap += 0.5 * total(lax.square(lax.sub(*state.spread(e))) for e in shares)
    ntk = jax.tree.map(summed, state.ntk)
    return state.replace(nngp=nngp, ntk=ntk, gap=gap, q=q)


def add(states: Sequence[BlockState]) -> BlockState:
    """The state of a sum of independent branches."""
    nngp, ntk, q = jax.tree.map(lambda *a: total(a), *((s.nngp, s.ntk, s.q) for s in states))
    r = angles.inverse_root(q)
    gap = total(_share_of_gap(s, r) for s in states)
    same = jax.tree.map(lambda *a: functools.reduce(lax.bitwise_and, a), *(s.same for s in states))
    return states[0].replace(nngp=nngp, ntk=ntk, gap=gap, q=q, same=same)


def _share_of_gap(part: BlockState, r: jax.Array) -> jax.Array:
    """What `part` adds to the gap of a whole whose variances are 1 / r^2."""
    e1, e2 = part.spread(lax.stop_gradient(angles.root(part.q)) * r)
    return e1 * e2 * part.gap + 0.5 * lax.square(e1 - e2)


def ab_relu(op: ops.ABRelu, state: BlockState) -> BlockState:
    a, b = jnp.asarray(op.a), jnp.asarray(op.b)
    scale = lax.mul(*state.spread(angles.root(state.q)))
    nngp, slope, gap = angles.rectified(a, b, state.nngp, scale, state.gap)
    ntk = None if state.ntk is None else slope * state.ntk
    return state.replace(nngp=nngp, ntk=ntk, gap=gap, q=(a * a + b * b) / 2 * state.q)


def erf(op: ops.Erf, state: BlockState) -> BlockState:
    """Williams (1997), "Computing with infinite networks": K' = a^2 (2 / pi) arcsin(z) + c^2.

    Here z = g K / sqrt((1 + g q1)(1 + g q2)) and g = 2 b^2.
    """
    a, b, c = map(jnp.asarray, (op.a, op.b, op.c))
    gain, height, shift = 2 * b * b, a * a * (2 / np.pi), c * c
    u = 1 / (1 + gain * state.q)
    v = gain * state.q * u
    q = height * angles.arcsine(v, jnp.sqrt(u * (1 + v))) + shift

    (u1, u2), (v1, v2), (r1, r2) = map(state.spread, (u, v, jnp.sqrt(u)))
    slope = gain * r1 * r2
    z = slope * state.nngp
    # 1 - z^2 cancels when the variances are large; in terms of the gap it does not.
    exact = u1 + v1 * (u2 + v2 * jnp.abs(state.gap * (2 - state.gap)))
    cosine = jnp.sqrt(pin(1 - z * z, exact))
    nngp = height * angles.arcsine(z, cosine) + shift
    ntk = None if state.ntk is None else height * slope / cosine * state.ntk
    return state.replace(nngp=nngp, ntk=ntk, q=q).with_fresh_gap()


def flatten(state: BlockState) -> BlockState:
    state = state.at_equal_positions()
    mean = functools.partial(_mean, state.spatial)
    state = state.replace(gap=_share_of_gap(state, angles.inverse_root(mean(state.q, 1))))
    return state.moved(mean, ())


def pool(
    op: ops.AvgPool | ops.GlobalAvgPool, state: BlockState, own: Any
) -> tuple[BlockState, Any]:
    """Pools a full state, and returns `own` too.

    That is, for each example with itself at equal positions, the pooled NNGP and the pooled
    s1 s2 gap, where s = sqrt(q). If it is None and an activation needs it, the state is that of a
    lone example and yields it.
    """
    if not state.spatial:
        return state, None
    if isinstance(op, ops.GlobalAvgPool):
        spatial: tuple[int, ...] = ()
        pooled = functools.partial(_mean, state.spatial)
    else:
        spatial = tuple(move.size for move in taps.slides(op.window, state.spatial))
        pooled = functools.partial(taps.pool, op, state.spatial)
    if state.same is None:
        return state.moved(pooled, spatial), None  # Nothing will read its gap or variances.

    s = lax.stop_gradient(angles.root(state.q))
    result = state.replace(gap=lax.mul(*state.spread(s)) * state.gap).moved(pooled, spatial)
    if own is None:
        own = tuple((diagonal(a) if spatial else a)[0] for a in (result.nngp, result.gap))
    # Where positions cancel, rounding can leave a variance below zero.
    q, spread = pin(own[0], jnp.maximum(own[0], 0)), lax.stop_gradient(own[1])

    # With m the pooled s, K' = m1 m2 - pooled(s1 s2 gap) and q' = m^2 - spread. Rearranged so that
    # what cancels is as small as the spread within a window, not as large as the variance.
    m, r = pooled(s, 1), angles.inverse_root(q)
    inverse = 1 / jnp.where(m == 0, np.inf, m)
    parts = m, r, spread, spread * inverse, lax.stop_gradient(angles.root(q)) * inverse
    (m1, m2), (r1, r2), (v1, v2), (w1, w2), (a1, a2) = map(result.spread, parts)
    rest = (m2 - m1) * (w1 - w2) + m1 * m2 * lax.square(a1 - a2)
    gap = (result.gap - (v1 + v2) / 2 - rest / 2) * r1 * r2
    size = jnp.maximum(result.gap, (v1 + v2) / 2) * r1 * r2
    # Different images can share a window, and its gap is then zero. Over the whole that takes a
    # multiple, which is too rare to spend the last digits of float32 on.
    gap = angles.snapped(gap, size if spatial or gap.dtype == np.float64 else 0)
    gap = jnp.where(size < 1, gap, angles.gap_from_cosine(result.nngp * r1 * r2))
    same = lax.broadcast_in_dim(state.same, gap.shape, (0, 1))
    if spatial:
        same &= lax.eq(*(lax.broadcasted_iota(np.int32, gap.shape, axis) for axis in (2, 3)))
    return result.replace(gap=angles.zero_if(same, gap), q=q), own


def _mean(spatial: tuple[int, ...], array: jax.Array, axes: int) -> jax.Array:
    """The mean over positions, one spatial axis at a time: short sums round less than long ones."""
    lead = array.shape[:-axes]
    for length in reversed(spatial * axes):
        # On a CPU a product with a vector is twice as fast as a reduction.
        ones = np.ones(length, array.dtype)
        array = lax.dot(array.reshape(-1, length), ones, precision=lax.Precision.HIGHEST)
    return array.reshape(*lead, 1) / math.prod(spatial * axes)
