"""The gradients of the native kernels, from the C++ in `src/backward`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._backends.native import schedule
from ntkbatch._backends.native.call import OnCpu
from ntkbatch._backends.native.ffi_call import Blank
from ntkbatch._backends.protocol import Cotangents
from ntkbatch._core.selection import pick
from ntkbatch._core.types import TreeDef
from ntkbatch._program import ops
from ntkbatch._program.ops import Program


class NativeBackward:
    """A `BackwardPass`."""

    cost = 4.0

    def kernels(
        self, program: Program, x1: Array, x2: Array | None, given: Cotangents
    ) -> list[Array]:
        if x2 is None:
            return _gradients(schedule.TRIANGLE, program, [x1], given)
        return _gradients(schedule.RECTANGLE, program, [x1, x2], given)

    def variances(self, program: Program, x: Array, given: Cotangents) -> list[Array]:
        return _gradients(schedule.VARIANCES, program, [x], given)


def _gradients(job: int, program: Program, inputs: list[Array], given: Cotangents) -> list[Array]:
    tree: TreeDef
    leaves, tree = jax.tree.flatten(program)
    if any(len(x) == 0 for x in inputs):
        return [jnp.zeros_like(x) for x in pick(given.moving, [*leaves, *inputs])]
    shape, dtype = inputs[0].shape[1:], inputs[0].dtype
    steps, moving = schedule.find(program, shape), given.moving[len(leaves) :]
    flat = list(map(steps.flattened, inputs))
    coefficients = steps.coefficients(program, dtype)

    nngp, ntk = (*given.results, None)[:2]
    wants_ntk = ntk is not None or (job != schedule.VARIANCES and steps.needs_distances)
    seeds = [np.zeros(0, dtype) if seed is None else seed for seed in (nngp, ntk)]
    shapes = [x.shape if moves else (0,) for x, moves in zip(flat, moving, strict=True)]
    blanks = [Blank(size, dtype) for size in (coefficients.shape, *shapes, (0,))[:3]]
    of_parameters = np.array(_moves_a_formula(tree.unflatten(given.moving[: len(leaves)])))
    of_coefficients, *of_inputs = OnCpu.here()(
        steps,
        (job, True, wants_ntk),
        blanks,
        coefficients,
        flat[0],
        flat[-1],
        *seeds,
        of_parameters,
    )
    found = _of_leaves(steps, leaves, given.moving, of_coefficients[0])
    for x, gradient in pick(moving, list(zip(inputs, of_inputs, strict=False))):
        found += jax.linear_transpose(steps.flattened, x)(gradient)
    return found


def _moves_a_formula(moving: Program) -> bool:
    """Whether a parameter of a listed activation moves, which costs a further pass for each."""
    each = jax.tree.leaves(moving, is_leaf=lambda op: isinstance(op, ops.Erf | ops.Pointwise))
    rules = (
        op.rule if isinstance(op, ops.Pointwise) else op for op in each if isinstance(op, ops.Op)
    )
    return any(jax.tree.leaves(list(rules)))


def _of_leaves(
    steps: schedule.Schedule, leaves: list[Array], moving: Sequence[bool], gradient: Array
) -> list[Array]:
    """The transpose of `Schedule.coefficients`."""
    found, end = {}, len(gradient)
    for index, shape in reversed(steps.leaves):
        if moving[index]:
            part, own = gradient[end - math.prod(shape) : end].reshape(shape), leaves[index].shape
            found[index] = part if own == shape else part.sum(range(len(shape) - len(own)))
        end -= math.prod(shape)
    return [
        jnp.asarray(found[i], leaf.dtype) if i in found else jnp.zeros_like(leaf)
        for i, leaf in enumerate(leaves)
        if moving[i]
    ]
