"""Runs a program on one block of pairs."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from ntkbatch._backends.xla import rules
from ntkbatch._backends.xla.block_state import BlockState
from ntkbatch._backends.xla.pointwise import pointwise
from ntkbatch._core.hints import vary_like
from ntkbatch._program import ops, structure
from ntkbatch._program.ops import Program

Pooled = Sequence[Any] | None
"""What each operation of a program knows of lone examples. It is None for all but pools."""


def run(
    program: Program, state: BlockState, pooled: Pooled, stay_full: bool = False
) -> tuple[BlockState, Pooled]:
    """Applies `program`, and returns what each pool knows of lone examples, in a tree like it.

    `pooled` is such a tree for the examples of `state`. It is None when it is being learnt, from
    the state of one example with itself, or when no activation follows a pool.
    """
    learnt = []
    last = len(program) if stay_full else structure.last_pool(program)
    for index, op in enumerate(program):
        given = _part(pooled, index)
        state, own = _apply(op, state, given)
        learnt.append(own)
        if index == last:
            state = state.at_equal_positions()
    return state, tuple(learnt)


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
        case ops.Flatten():
            return rules.flatten(state), None
        case ops.AvgPool() | ops.GlobalAvgPool():
            return rules.pool(op, state, pooled)
        case ops.Sum():
            results = [
                run(branch, state, _part(pooled, index), stay_full=True)
                for index, branch in enumerate(op.branches)
            ]
            states, learnt = zip(*results, strict=True)
            return rules.add(states), learnt
        case ops.Loop():
            step = jax.checkpoint(
                lambda state, each: run(each[0], state, each[1], stay_full=True), prevent_cse=False
            )
            return lax.scan(step, vary_like(state, (state.q, op.body)), (op.body, pooled), op.count)
    raise NotImplementedError(f"{type(op).__name__} has no fused rule.")
