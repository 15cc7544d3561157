"""A derivative of a backend's call, as one operation that is traced only once its use is known.

JAX finds a gradient by transposing a forward derivative. Forward derivatives come from the portable
backend, whose program is long. So it is put off, and a transposition takes the backend's own
backward pass instead. Further derivatives and exports follow the portable form.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from ntkbatch._backends.protocol import Cotangents
from ntkbatch._core import compat
from ntkbatch._core.sameness import pin
from ntkbatch._core.selection import drop, merge, pick, substitute

Function = Callable[..., list[Array]]
Tangent: TypeAlias = Array | ad.Zero
_Types = tuple[jax.ShapeDtypeStruct, ...]


class Forms(NamedTuple):
    """Functions of the same arrays, for what a compiled call cannot do itself."""

    portable: Function
    """Its results in plain JAX."""
    reversible: Function | None = None
    """Has the same gradient, which is all that can be asked of it."""

    def changed(self, change: Callable[[Function], Function]) -> "Forms":
        return Forms(change(self.portable), self.reversible and change(self.reversible))


def reversible(
    function: Function, pullback: Callable[[list[Array], Cotangents], list[Array]]
) -> Function:
    """`function`, with `pullback` for its backward pass."""

    def forward(*operands: CustomVJPPrimal) -> tuple[list[Array], Any]:
        values = [operand.value for operand in operands]
        # Residuals are arrays, so the flags travel as the structure of an empty tree.
        return function(*values), (values, [() if x.perturbed else None for x in operands])

    def backward(residuals: Any, cotangents: list[Array]) -> tuple[Array | None, ...]:
        values, moving = residuals[0], [flag is not None for flag in residuals[1]]
        given = [None if isinstance(c, SymbolicZero) else c for c in cotangents]
        return tuple(
            merge(moving, pullback(values, Cotangents(given, moving)), [None] * len(values))
        )

    wrapped = jax.custom_vjp(lambda *operands: function(*operands))
    wrapped.defvjp(forward, backward, symbolic_zeros=True)
    return wrapped


def gradients_of(function: Function, operands: Sequence[Array], given: Cotangents) -> list[Array]:
    """What a backward pass gives, by JAX's own."""
    used = [cotangent is not None for cotangent in given.results]

    def of_moving(*chosen: Array) -> list[Array]:
        return pick(used, function(*substitute(given.moving, chosen, operands)))

    return list(jax.vjp(of_moving, *pick(given.moving, operands))[1](pick(used, given.results)))


def tangents_of(
    results: Sequence[Array], forms: Forms, operands: Sequence[Array], tangents: Sequence[Tangent]
) -> list[Array]:
    """The tangents of `results`, which `forms` give of `operands`."""
    count, moving = len(operands), [type(tangent) is not ad.Zero for tangent in tangents]

    def slopes(*args: Array) -> list[Array]:
        def of_moving(*chosen: Array) -> list[Array]:
            return forms.portable(*substitute(moving, chosen, args[:count]))

        return jax.jvp(of_moving, pick(moving, args[:count]), list(args[count:]))[1]

    def shifted(*args: Array) -> list[Array]:
        assert forms.reversible is not None
        pairs = zip(pick(moving, args[:count]), args[count:], strict=True)
        return forms.reversible(*substitute(moving, [pin(dx, x) for x, dx in pairs], args[:count]))

    args = compat.vary_together([*operands, *_nonzero(tangents)])
    if forms.reversible is None:
        return slopes(*args)
    return _bind(slopes, Forms(slopes, shifted), _types_of(results), args)


def _nonzero(tangents: Sequence[Tangent]) -> list[Array]:
    return [tangent for tangent in tangents if not isinstance(tangent, ad.Zero)]


def _types_of(values: Sequence[Array | jax.core.ShapedArray]) -> _Types:
    return tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values)


def _bind(own: Function, forms: Forms, types: _Types, operands: Sequence[Array]) -> list[Array]:
    operands = compat.vary_together(list(operands))
    varying = compat.varying_axes(operands[0])
    return _derivative_p.bind(*operands, own=own, forms=forms, types=types, varying=varying)


def _abstract(
    *_: object, types: _Types, varying: frozenset[Any], **__: object
) -> list[jax.core.ShapedArray]:
    return [compat.shaped_array(each.shape, each.dtype, varying) for each in types]


def _lower(
    context: mlir.LoweringRuleContext, *operands: object, own: Function, forms: Forms, **_: object
) -> Any:
    function = forms.portable if compat.is_exported(context) else own
    return mlir.lower_fun(function)(context, *operands)


def _batched(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    own: Function,
    forms: Forms,
    types: _Types,
    **_: object,
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    mapped = functools.partial(jax.vmap, in_axes=tuple(axes))
    stacked = tuple(jax.ShapeDtypeStruct((size, *each.shape), each.dtype) for each in types)
    return _bind(mapped(own), forms.changed(mapped), stacked, operands), [0] * len(types)


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Tangent], *, forms: Forms, **params: object
) -> tuple[list[Array], list[Array]]:
    results = _derivative_p.bind(*operands, forms=forms, **params)
    return results, tangents_of(results, Forms(forms.portable), operands, tangents)


def _transposed(
    cotangents: Sequence[Tangent], *operands: Any, forms: Forms, **_: object
) -> list[Array | None]:
    linear = list(map(ad.is_undefined_primal, operands))
    used = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    if not any(used):
        return [None] * len(operands)
    fixed, types = drop(linear, operands), _types_of([x.aval for x in pick(linear, operands)])

    def pulled_back(function: Function) -> Function:
        def run(*args: Array) -> list[Array]:
            zeros = compat.vary_together([jnp.zeros(x.shape, x.dtype) for x in types], args)
            given = Cotangents(merge(used, args[len(fixed) :], [None] * len(used)), linear)
            return gradients_of(function, merge(linear, zeros, args[: len(fixed)]), given)

        return run

    portable, own = forms.changed(pulled_back)
    results = _bind(own or portable, Forms(portable), types, [*fixed, *_nonzero(cotangents)])
    return merge(linear, results, [None] * len(operands))


_derivative_p = Primitive("ntkbatch_derivative")
_derivative_p.multiple_results = True
_derivative_p.def_impl(lambda *operands, own, **_: own(*operands))
_derivative_p.def_abstract_eval(_abstract)
mlir.register_lowering(_derivative_p, _lower)
compat.register_batching(_derivative_p, _batched)
ad.primitive_jvps[_derivative_p] = _jvp
ad.primitive_transposes[_derivative_p] = _transposed
compat.allow_in_shard_map(_derivative_p)
