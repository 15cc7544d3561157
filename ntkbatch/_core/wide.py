"""Double precision for one call, while the rest of the program stays in single precision.

`enable_x64` around the call is not enough: JAX transposes and lowers it later, outside that
context. So the call is a primitive, each of whose rules enters the context again. Only 32-bit
arrays cross its boundary.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, mlir
from jax.typing import DTypeLike

from ntkbatch._core import compat
from ntkbatch._core.node import Node
from ntkbatch._core.selection import pick, substitute
from ntkbatch._core.types import AnyArray, TreeDef

T = TypeVar("T")


class Words(Node):
    """A float64 array as pairs of uint32, which JAX passes on without rounding."""

    _children = ("bits",)
    bits: AnyArray

    def __init__(self, array: np.ndarray) -> None:
        self._set(bits=np.ascontiguousarray(array[..., None]).view(np.uint32))


def is_words(value: object) -> bool:
    return isinstance(value, Words)


def is_needed(dtype: DTypeLike) -> bool:
    """Whether arrays of `dtype` can exist only inside `call`."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) != dtype)


def protected(tree: T) -> T:
    """`tree` with its NumPy float64 arrays as `Words`."""

    def protect(leaf: object) -> object:
        return Words(leaf) if type(leaf) is np.ndarray and leaf.dtype == np.float64 else leaf

    return jax.tree.map(protect, tree)


def outlined(tree: T) -> T:
    """`tree` with its `Words` as the shapes and types of what they hold."""
    return _map_words(lambda bits: jax.ShapeDtypeStruct(bits.shape[:-1], np.float64), tree)


def restored(tree: T) -> T:
    """Inside `call`: `tree` with its `Words` as float64 arrays."""
    return _map_words(lambda bits: lax.bitcast_convert_type(bits, np.float64), tree)


def widened(tree: T) -> T:
    """Inside `call`: the same, with all other floats as float64 too."""
    return jax.tree.map(lambda x: x.astype(np.float64) if _is_float(x) else x, restored(tree))


def narrowed(tree: T) -> T:
    """Inside `call`: `tree` with its floats rounded to float32."""
    return jax.tree.map(lambda leaf: leaf.astype(np.float32) if _is_float(leaf) else leaf, tree)


def call(function: Callable[..., T], *args: object) -> T:
    """`function(*args)` with 64-bit types enabled. It must take and return 32-bit arrays."""
    args = jax.tree.map(jnp.asarray, args)
    with compat.enable_x64(True):
        if not compat.is_tracing():
            return function(*args)
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    leaves = jax.tree.leaves(args)
    results: TreeDef = jax.tree.structure(shapes)
    # Tracers that the function closes over become operands; other constants may be 64-bit.
    traced = [isinstance(const, jax.core.Tracer) for const in closed.consts]
    if any(traced):
        return call(
            lambda changes, leaves: results.unflatten(
                jax.core.eval_jaxpr(
                    closed.jaxpr, substitute(traced, changes, closed.consts), *leaves
                )
            ),
            pick(traced, closed.consts),
            leaves,
        )
    return results.unflatten(_wide_p.bind(*leaves, body=closed))


def _map_words(function: Callable[[Array], object], tree: T) -> T:
    return jax.tree.map(lambda x: function(x.bits) if is_words(x) else x, tree, is_leaf=is_words)


def _is_float(value: object) -> bool:
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jnp.floating))


def _run(*operands: Array, body: ClosedJaxpr) -> list[Array]:
    with compat.enable_x64(True):
        return jax.core.eval_jaxpr(body.jaxpr, body.consts, *operands)


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, body: ClosedJaxpr
) -> tuple[list[Array], list[int]]:
    results = call(jax.vmap(lambda *each: _run(*each, body=body), tuple(axes)), *operands)
    return results, [0] * len(results)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, body: ClosedJaxpr
) -> tuple[list[Array], list[Array | ad.Zero]]:
    moving = [type(tangent) is not ad.Zero for tangent in tangents]
    floats = [_is_float(aval) for aval in body.out_avals]

    def slopes(primals: list[Array], tangents: list[Array]) -> list[Array]:
        def of_moving(*values: Array) -> list[Array]:
            return pick(floats, _run(*substitute(moving, values, primals), body=body))

        return jax.jvp(of_moving, pick(moving, primals), tangents)[1]

    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in body.out_avals]
    changes = call(slopes, list(primals), pick(moving, tangents))
    return _wide_p.bind(*primals, body=body), substitute(floats, changes, zeros)


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *operands: Any, body: ClosedJaxpr
) -> list[Array | None]:
    linear = [ad.is_undefined_primal(operand) for operand in operands]
    used = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    values = [
        ad.instantiate_zeros(ad.Zero(operand.aval)) if unknown else operand
        for operand, unknown in zip(operands, linear, strict=True)
    ]

    def pulled_back(values: list[Array], cotangents: list[Array]) -> Sequence[Array]:
        def of_linear(*chosen: Array) -> list[Array]:
            return pick(used, _run(*substitute(linear, chosen, values), body=body))

        return jax.vjp(of_linear, *pick(linear, values))[1](cotangents)

    changes = call(pulled_back, values, pick(used, cotangents))
    return substitute(linear, changes, [None] * len(operands))


def _lower(context: mlir.LoweringRuleContext, *operands: object, body: ClosedJaxpr) -> Any:
    with compat.lowering_in_x64(context) as inner:
        return mlir.lower_fun(lambda *values: _run(*values, body=body))(inner, *operands)


_wide_p = Primitive("ntkbatch_float64")
_wide_p.multiple_results = True
_wide_p.def_impl(_run)
_wide_p.def_abstract_eval(lambda *avals, body: body.out_avals)
compat.register_batching(_wide_p, _batched)
ad.primitive_jvps[_wide_p] = _jvp
ad.primitive_transposes[_wide_p] = _transpose
mlir.register_lowering(_wide_p, _lower)
compat.allow_in_shard_map(_wide_p)
