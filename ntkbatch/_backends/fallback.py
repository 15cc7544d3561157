"""Puts the portable form in the place of a native call, in an exported program or past a table.

Nothing tells a function, while it is traced, that `jax.export` will lower it, and `jit` may reuse
an older trace. So native results pass through a primitive, which decides when it is lowered.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from ntkbatch._core import compat
from ntkbatch._core.selection import pick
from ntkbatch._core.types import TreeDef

T = TypeVar("T")
Portable = Callable[..., list[Array]]


def unless_exported(results: T, portable: Callable[..., T], *args: object) -> T:
    """`results`, or in an exported program `portable(*args)`, which is not traced otherwise."""
    given: TreeDef
    wanted: TreeDef
    (operands, given), (values, wanted) = jax.tree.flatten(args), jax.tree.flatten(results)

    def flat(*operands: Array) -> list[Array]:
        return jax.tree.leaves(portable(*given.unflatten(operands)))

    return wanted.unflatten(_fallback_p.bind(*values, *operands, count=len(values), portable=flat))


def where_missing(results: T, portable: Callable[[], T]) -> T:
    """`results`, with each NaN replaced. `portable` runs only if there is one."""

    def filled(given: T) -> T:
        return jax.tree.map(lambda a, b: jnp.where(jnp.isnan(a), b, a), given, portable())

    def fill(state: tuple[Array, T]) -> tuple[Array, T]:
        # The condition keeps XLA from moving the work out of the loop.
        return state[0] & False, lax.cond(state[0], filled, lambda given: given, state[1])

    missing = sum(jnp.isnan(result).any() for result in jax.tree.leaves(results)) > 0
    # A loop of at most one turn, since `vmap` would make a `cond` run both branches.
    return lax.while_loop(lambda state: state[0], fill, (jnp.asarray(missing), results))[1]


def _passed(*operands: Array, count: int, portable: Portable) -> list[Array]:
    return list(operands[:count])


def _lower(
    context: mlir.LoweringRuleContext, *operands: Array, count: int, portable: Portable
) -> Any:
    if not compat.is_exported(context):
        return operands[:count]
    return mlir.lower_fun(lambda *values: portable(*values[count:]))(context, *operands)


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, count: int, portable: Portable
) -> tuple[list[Array], Sequence[int | None]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    mapped = jax.vmap(portable, tuple(axes[count:]), list(axes[:count]), axis_size=size)
    return _fallback_p.bind(*operands, count=count, portable=mapped), axes[:count]


def _without_unused(used: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """Lets the native call see which of its results nothing reads."""
    needed = [*used, *[any(used)] * (len(equation.invars) - len(used))]
    if not any(used):
        return needed, None
    portable = equation.params["portable"]

    return needed, equation.replace(
        invars=pick(needed, equation.invars),
        outvars=pick(used, equation.outvars),
        params={"count": sum(used), "portable": lambda *args: pick(used, portable(*args))},
    )


_fallback_p = Primitive("ntkbatch_fallback")
_fallback_p.multiple_results = True
_fallback_p.def_impl(_passed)
_fallback_p.def_abstract_eval(_passed)
mlir.register_lowering(_fallback_p, _lower)
compat.register_batching(_fallback_p, _batched)
compat.register_pruning(_fallback_p, _without_unused)
compat.allow_in_shard_map(_fallback_p)
