"""Runs a program on one block of pairs."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ntkbatch._backends.xla import factors, rules
from ntkbatch._backends.xla.block_state import BlockState
from ntkbatch._backends.xla.pointwise import pointwise
from ntkbatch._core.hints import vary_like
from ntkbatch._program import ops, structure
from ntkbatch._program.ops import Program

Pooled = Sequence[Any] | None
"""What each operation of a program knows of lone examples. It is None for all but pools."""
Results = tuple[jax.Array, jax.Array | None]
"""The NNGP and the NTK of one or more outputs, each (outputs, n1, n2)."""


def run(
    program: Program, state: BlockState, pooled: Pooled, stay_full: bool = False
) -> tuple[BlockState, Pooled, list[Results]]:
    """The state after `program`, what its pools know of lone examples, and what it reads out.

    `pooled` is a tree like the second, and like the program, for the examples of `state`. It is
    None when it is being learnt, from the state of one example with itself, or when no activation
    follows a pool.
    """
    learnt, read = [], []
    last = len(program) if stay_full else structure.last_pool(program)
    for index, op in enumerate(program):
        given = _part(pooled, index)
        if isinstance(op, ops.Readout):
            end, own, _ = run(op.tail, state, given)
            read.append(results_of(end))
        elif isinstance(op, ops.Loop):
            state, own, results = _loop(op, state, given)
            read += results
        else:
            state, own = _apply(op, state, given)
        learnt.append(own)
        if index == last:
            state = state.at_equal_positions()
    return state, tuple(learnt), read


def results_of(state: BlockState) -> Results:
    """Those of a state with no spatial axes."""
    return jax.tree.map(lambda k: k[None, ..., 0], (state.nngp, state.ntk))


def joined(results: list[Results]) -> Results:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)


def _loop(
    op: ops.Loop, state: BlockState, pooled: Pooled
) -> tuple[BlockState, Pooled, list[Results]]:
    def step(state: BlockState, each: tuple[Program, Pooled]) -> tuple[BlockState, Any]:
        state, learnt, read = run(each[0], state, each[1], stay_full=True)
        return state, (learnt, read and [joined(read)])

    state = vary_like(state, (state.q, op.body))
    again = jax.checkpoint(step, prevent_cse=False)
    state, (learnt, read) = lax.scan(again, state, (op.body, pooled), op.count)
    return state, learnt, jax.tree.map(lambda k: lax.collapse(k, 0, 2), read)


def _part(pooled: Pooled, index: int) -> Pooled:
    return None if pooled is None else pooled[index]


def _apply(op: ops.Op, state: BlockState, pooled: Pooled) -> tuple[BlockState, Pooled]:
    match op:
        case ops.Affine():
            return rules.affine(op, state), None
        case ops.ABRelu():
            return rules.ab_relu(op, state), None
        case ops.Erf():
            return rules.erf(op, state), None
        case ops.Pointwise():
            return pointwise(op, state), None
        case ops.Normalize():
            return factors.normalize(op, state), None
        case ops.Mask():
            return factors.mask(op, state), None
        case ops.Dropout():
            return factors.dropout(op, state), None
        case ops.Flatten():
            return rules.flatten(state), None
        case ops.AvgPool() | ops.GlobalAvgPool():
            return rules.pool(op, state, pooled)
        case ops.Sum():
            results = [
                run(branch, state, _part(pooled, index), stay_full=True)
                for index, branch in enumerate(op.branches)
            ]
            states, learnt, _ = zip(*results, strict=True)
            return rules.add(states), learnt
    raise NotImplementedError(f"{type(op).__name__} has no fused rule.")
