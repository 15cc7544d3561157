"""Gives a compiled backend's call what it cannot do itself: derivatives, exports, and values
past the end of a table.

Nothing tells a function, while it is traced, that `jax.export` will lower it, and `jit` may reuse
an older trace. So compiled results pass through a primitive, which decides when it is lowered.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec

from ntkbatch._backends import derivatives
from ntkbatch._backends.derivatives import Forms, Function, Tangent
from ntkbatch._core import compat
from ntkbatch._core.selection import pick

T = TypeVar("T")


def call(own: Function, forms: Forms, operands: Sequence[Array]) -> list[Array]:
    """`own(*operands)`. The `forms` are traced only for a derivative or an export."""
    operands = compat.vary_together(list(map(_whole, operands)))
    values = own(*(lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in operands))
    return _fallback_p.bind(*values, *operands, count=len(values), forms=forms)


def _whole(x: Array) -> Array:
    """On an explicit mesh, `x` on every device: compiled calls and their gradients cut nothing."""
    mesh = compat.explicit_mesh([x]) if isinstance(x, jax.Array) else None
    if mesh is None or not any(compat.type_of(x).sharding.spec):
        return x
    return compat.reshard(x, NamedSharding(mesh, PartitionSpec()))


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


def _passed(*operands: Array, count: int, forms: Forms) -> list[Array]:
    return list(operands[:count])


def _lower(context: mlir.LoweringRuleContext, *operands: Array, count: int, forms: Forms) -> Any:
    if not compat.is_exported(context):
        return operands[:count]
    return mlir.lower_fun(lambda *values: forms.portable(*values[count:]))(context, *operands)


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Tangent], *, count: int, forms: Forms
) -> tuple[list[Array], list[Array]]:
    results = _fallback_p.bind(*operands, count=count, forms=forms)
    return results, derivatives.tangents_of(results, forms, operands[count:], tangents[count:])


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, count: int, forms: Forms
) -> tuple[list[Array], Sequence[int | None]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    mapped = functools.partial(
        jax.vmap, in_axes=tuple(axes[count:]), out_axes=list(axes[:count]), axis_size=size
    )
    return _fallback_p.bind(*operands, count=count, forms=forms.changed(mapped)), axes[:count]


def _without_unused(used: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """Lets the compiled call see which of its results nothing reads."""
    needed = [*used, *[any(used)] * (len(equation.invars) - len(used))]
    if not any(used):
        return needed, None
    forms = equation.params["forms"].changed(lambda form: lambda *args: pick(used, form(*args)))
    return needed, equation.replace(
        invars=pick(needed, equation.invars),
        outvars=pick(used, equation.outvars),
        params={"count": sum(used), "forms": forms},
    )


_fallback_p = Primitive("ntkbatch_fallback")
_fallback_p.multiple_results = True
_fallback_p.def_impl(_passed)
_fallback_p.def_abstract_eval(_passed)
mlir.register_lowering(_fallback_p, _lower)
ad.primitive_jvps[_fallback_p] = _jvp
compat.register_batching(_fallback_p, _batched)
compat.register_pruning(_fallback_p, _without_unused)
compat.allow_in_shard_map(_fallback_p)
