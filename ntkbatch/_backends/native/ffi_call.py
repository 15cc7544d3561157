"""The call into the C++, as a JAX primitive.

It takes sets of coefficients (sets, size) and flattened examples (n, features), and gives arrays
(sets * outputs, n1, n2). A mapped axis joins one of those, so `vmap` multiplies no scratch memory.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from ntkbatch._backends.native.schedule import RECTANGLE, TRIANGLE, VARIANCES, Schedule, find
from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._program import structure
from ntkbatch._program.ops import Program

Blank = jax.ShapeDtypeStruct


class Handler(Protocol):
    """The way into the C++ on one kind of device. It is hashable."""

    def __call__(
        self, schedule: Schedule, job: tuple[int, ...], results: list[Blank], /, *operands: Array
    ) -> Sequence[Array]:
        """The NNGP, the NTK and the scratch, from the coefficients, x1 and x2.

        `job` is the part of the header in `src/call.h` that the schedule leaves open.
        """


class Request(NamedTuple):
    handler: Handler
    job: int
    wants_nngp: bool
    wants_ntk: bool


_kernels_p = Primitive("ntkbatch_native")
_kernels_p.multiple_results = True


def kernels(
    handler: Handler, program: Program, x1: Array, x2: Array | None, ntk: bool
) -> tuple[Array, Array | None]:
    """`Backend.kernels`."""
    job, inputs = (TRIANGLE, (x1,)) if x2 is None else (RECTANGLE, (x1, x2))
    results = _run(Request(handler, job, True, ntk), program, *inputs)
    if not structure.readouts(program):
        results = [result[0] for result in results]
    return results[0], results[1] if ntk else None


def variances(handler: Handler, program: Program, x: Array) -> Array:
    """`Backend.variances`."""
    return _run(Request(handler, VARIANCES, True, False), program, x)[0][0, 0]


def _run(request: Request, program: Program, *inputs: Array) -> list[Array]:
    shape, dtype = inputs[0].shape[1:], inputs[0].dtype
    if (inputs[-1].shape[1:], inputs[-1].dtype) != (shape, dtype):
        raise ValueError(
            f"x1 has {dtype} examples of shape {shape}, and x2 {inputs[-1].dtype} examples of "
            f"shape {inputs[-1].shape[1:]}. Give both one shape and one dtype."
        )
    schedule = find(program, shape)
    flat = map(schedule.flattened, inputs)
    return call(schedule, request, schedule.coefficients(program, dtype), *flat)


def call(
    schedule: Schedule, request: Request, coefficients: AnyArray, *inputs: Array
) -> list[Array]:
    """Whichever of the NNGP and the NTK are wanted. A rectangle has two inputs, other jobs one."""
    operands = compat.vary_together((coefficients, *inputs))
    return _kernels_p.bind(*operands, schedule=schedule, request=request)


def _shape(schedule: Schedule, request: Request, *operands: Array | ShapedArray) -> Shape:
    coefficients, *inputs = operands
    rows = 1 if request.job == VARIANCES else inputs[0].shape[0]
    return coefficients.shape[0] * schedule.outputs, rows, inputs[-1].shape[0]


def _abstract(*operands: ShapedArray, schedule: Schedule, request: Request) -> list[ShapedArray]:
    shape = _shape(schedule, request, *operands)
    result = operands[0].update(shape=shape, weak_type=False, **_unsharded(operands[0]))
    return [result] * (request.wants_nngp + request.wants_ntk)


def _unsharded(aval: ShapedArray) -> dict[str, jax.sharding.Sharding]:
    sharding = getattr(aval, "sharding", None)
    if sharding is None:
        return {}
    return {"sharding": type(sharding)(sharding.mesh, jax.sharding.PartitionSpec(None, None, None))}


def _through_ffi(*operands: Array, schedule: Schedule, request: Request) -> list[Array]:
    coefficients, x1, x2 = operands[0], operands[1], operands[-1]
    shape, dtype = _shape(schedule, request, *operands), np.dtype(x1.dtype)
    wanted = (request.wants_nngp, request.wants_ntk)
    if 0 in shape:
        return [jnp.zeros(shape, dtype)] * sum(wanted)
    if request.job != VARIANCES and schedule.needs_distances:
        request = request._replace(wants_ntk=True)
    results = [Blank(shape if wants else (0,), dtype) for wants in request[2:]]
    *matrices, _ = request.handler(schedule, request[1:], results, coefficients, x1, x2)
    return [matrix for matrix, wants in zip(matrices, wanted, strict=True) if wants]


def _lower(
    context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **parameters: object
) -> Any:
    if compat.is_exported(context):  # No other process has the library. See `fallback.py`.
        blanks = [(aval.shape, np.nan, aval.dtype) for aval in context.avals_out]
        return mlir.lower_fun(lambda *_: [jnp.full(*blank) for blank in blanks])(context, *operands)
    return mlir.lower_fun(_through_ffi)(context, *operands, **parameters)


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, schedule: Schedule, request: Request
) -> tuple[list[Array], list[int]]:
    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}

    def run(changed: dict[int, Array]) -> list[Array]:
        return call(schedule, request, *(changed.get(i, x) for i, x in enumerate(operands)))

    index, stack = next(iter(mapped.items()))
    # Sets of examples that are joined would share one unit.
    joins = request.job in (RECTANGLE, VARIANCES) and schedule.places is None
    if len(mapped) > 1 or (index and not joins):
        results, axis = jax.lax.map(run, mapped), 0
    else:
        axis = 2 if index and request.job == VARIANCES else index
        size, count, width = stack.shape
        each = count if index else count * schedule.outputs
        results = [
            result.reshape(*result.shape[:axis], size, each, *result.shape[axis + 1 :])
            for result in run({index: stack.reshape(size * count, width)})
        ]
    return results, [axis] * len(results)


def _without_unused(used: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """The NNGP is found on the way to the NTK, but need not be stored."""
    if not any(used):
        return [False] * len(equation.invars), None
    if not all(used):
        request = equation.params["request"]._replace(wants_nngp=used[0], wants_ntk=used[1])
        equation = equation.replace(
            outvars=[equation.outvars[used.index(True)]],
            params={**equation.params, "request": request},
        )
    return [True] * len(equation.invars), equation


@functools.partial(jax.jit, static_argnames=("schedule", "request"))
def _eagerly(*operands: Array, schedule: Schedule, request: Request) -> list[Array]:
    return call(schedule, request, *operands)


def _impl(*operands: Array, schedule: Schedule, request: Request) -> list[Array]:
    with jax.disable_jit(False):
        return _eagerly(*operands, schedule=schedule, request=request)


_kernels_p.def_impl(_impl)
_kernels_p.def_abstract_eval(_abstract)
mlir.register_lowering(_kernels_p, _lower)
compat.register_batching(_kernels_p, _batched)
compat.register_pruning(_kernels_p, _without_unused)
compat.allow_in_shard_map(_kernels_p)
