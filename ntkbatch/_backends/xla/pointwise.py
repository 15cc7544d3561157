"""The fused form of an activation that brings its own formula."""

import jax.numpy as jnp

from ntkbatch._backends.xla.block_state import BlockState
from ntkbatch._core.sameness import pin
from ntkbatch._program import angles, ops
from ntkbatch._program.pair import Pair


def pointwise(op: ops.Pointwise, state: BlockState) -> BlockState:
    q, cov = state.q * op.gain, state.nngp * op.gain
    own, _ = op.rule._expectations(Pair.of(q, q, q, jnp.zeros_like(q)))

    # Not `state.spread`: what the formula does to one variance must stay one step per example.
    (n1, n2), ones = cov.shape[:2], (1,) * (state.axes - 1)
    q1, q2 = q[:n1].reshape(n1, 1, -1, *ones), q[q.shape[0] - n2 :].reshape(1, n2, *ones, -1)
    nngp, slope = op.rule._expectations(Pair.of(cov, q1, q2, state.gap))

    # A steep formula magnifies rounding, which would leave equal variables with a gap.
    same = angles.coincide(state.gap, q1, q2)
    result = state.replace(
        nngp=pin(nngp, jnp.where(same, jnp.maximum(*state.spread(own)), nngp)),
        ntk=None if state.ntk is None else op.gain * state.ntk * slope,
        q=own,
    ).with_fresh_gap()
    return result.replace(gap=jnp.where(same, 0, result.gap))
