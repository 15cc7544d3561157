"""A function that `vmap` runs for one value after another, in a rolled loop.

It is a primitive, each of whose rules binds it again, to a derived program. A derivative starts
from the operands, so the backward pass too holds the memory of one value. `custom_vmap` would
have no reverse mode.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, mlir, partial_eval

from ntkbatch._core import compat
from ntkbatch._core.division import ceil_div, even_piece
from ntkbatch._core.selection import merge, pick, substitute
from ntkbatch._core.types import AnyArray, PyTree, TreeDef
from ntkbatch._predict.numerics import placement

ALL = sys.maxsize
"""The width of an argument for which the function sets its own bounds."""
_MOST_KEPT = 16

_Result = TypeVar("_Result")
_Flag: TypeAlias = Array | np.bool_
_Flat: TypeAlias = Callable[..., Sequence[Array]]


class Staged(Generic[_Result]):
    """`function` traced for arguments like `args`. It may close over traced values.

    An argument's width is how many of its values may be computed at once, when no narrower one is
    mapped. With `is_closed`, all arrays are operands, so that one trace serves for any.
    """

    def __init__(
        self,
        function: Callable[..., _Result],
        args: tuple[PyTree, ...],
        widths: Sequence[int],
        is_closed: bool = False,
    ) -> None:
        leaves, places = _distinct(args)
        self._places = [places.index(index) for index in range(len(leaves))]
        self._free = [is_closed or isinstance(leaf, jax.core.Tracer) for leaf in leaves]

        def flat(*operands: Array) -> _Result:
            values = substitute(self._free, operands, leaves)
            return function(*jax.tree.unflatten(structure, [values[index] for index in places]))

        structure: TreeDef = jax.tree.structure(args)
        operands = self._operands(args)
        closed, shapes = jax.make_jaxpr(flat, return_shape=True)(*operands)
        lifted = [isinstance(const, Array) and not is_closed for const in closed.consts]
        self._captured = pick(lifted, closed.consts)
        self._results: TreeDef = jax.tree.structure(shapes)

        def reopened(*values: Array) -> Sequence[Array]:
            consts = substitute(lifted, values[len(operands) :], closed.consts)
            return jax.core.eval_jaxpr(closed.jaxpr, consts, *values[: len(operands)])

        each = [w for w, arg in zip(widths, args, strict=True) for _ in jax.tree.leaves(arg)]
        least = [min(pick([p == index for p in places], each)) for index in range(len(leaves))]
        self._program = _Program(
            jax.make_jaxpr(reopened)(*operands, *self._captured) if self._captured else closed,
            [*pick(self._free, least), *[1] * len(self._captured)],
        )

    def __call__(self, *args: PyTree, when: _Flag = np.True_) -> _Result:
        """Where `when` is false, the work may be skipped, and the results are then zeros."""
        return self._results.unflatten(self._program(when, *self._operands(args), *self._captured))

    def zeros(self) -> _Result:
        return self._results.unflatten(_zeros(self._program.body))

    def _operands(self, args: tuple[PyTree, ...]) -> list[AnyArray]:
        leaves = jax.tree.leaves(args)
        return [_rounded(leaves[place]) for place in pick(self._free, self._places)]


_kept: dict[Hashable, Staged[Any]] = {}


def call(
    function: Callable[..., _Result],
    args: tuple[PyTree, ...],
    widths: Sequence[int],
    is_closed: bool = False,
    when: _Flag = np.True_,
) -> _Result:
    """`function(*args)` as `Staged` runs it.

    If it `is_closed`, it is hashable and depends on `args` alone. It is then traced and compiled
    once for all arguments of one form, as a `vmap` outside `jit` needs.
    """
    if not is_closed:
        return Staged(function, args, widths)(*args, when=when)
    leaves, places = _distinct(args)
    types = tuple(compat.type_of(_rounded(leaf)) for leaf in leaves)
    key = function, jax.tree.structure(args), places, types, tuple(widths), compat.tracing_context()
    found = _kept.pop(key, None)
    staged = _kept[key] = found or Staged(function, args, widths, True)
    for old in list(_kept)[:-_MOST_KEPT]:
        _kept.pop(old, None)
    return staged(*args, when=when)


def _distinct(tree: PyTree) -> tuple[list[Any], tuple[int, ...]]:
    """Its leaves without repeats, and for each leaf its place among those."""
    leaves = jax.tree.leaves(tree)
    distinct = {id(leaf): leaf for leaf in leaves}
    index = {key: place for place, key in enumerate(distinct)}
    return list(distinct.values()), tuple(index[id(leaf)] for leaf in leaves)


def _rounded(leaf: Any) -> AnyArray:
    return leaf if isinstance(leaf, Array) else np.asarray(leaf, jnp.result_type(leaf))


class _Origin(NamedTuple):
    """What a program of tangents is the derivative of, and in which operands."""

    program: "_Program"
    moving: tuple[bool, ...]


class _Program:
    """A jaxpr without its dead code, and all that has been derived from it."""

    def __init__(
        self, closed: ClosedJaxpr, widths: Sequence[int], origin: _Origin | None = None
    ) -> None:
        live = [True] * len(closed.out_avals)
        jaxpr, consts, self.used = partial_eval.dce_jaxpr_consts(closed.jaxpr, live)
        self.body = ClosedJaxpr(jaxpr, pick(consts, closed.consts))
        self.widths, self.origin = pick(self.used, widths), origin
        self.inline: _Flat = functools.partial(jax.core.eval_jaxpr, jaxpr, self.body.consts)
        self.compiled = jax.jit(self.inline)
        self._derived: dict[Hashable, _Program] = {}

    def __call__(self, when: _Flag, *operands: AnyArray) -> list[Array]:
        return self.bind(when, *pick(self.used, operands))

    def bind(self, when: _Flag, *used: AnyArray) -> list[Array]:
        # As a parameter, the body shows `jit` the meshes that it needs.
        return _in_turn_p.bind(when, *used, body=self.body, program=self)

    def derived(
        self,
        kind: Hashable,
        function: _Flat,
        operands: Sequence[AnyArray],
        widths: Sequence[int],
        origin: _Origin | None = None,
    ) -> "_Program":
        """Equal requests give the same program, which is then compiled once."""
        key = kind, tuple(map(compat.type_of, operands)), compat.tracing_context()
        if key not in self._derived:
            self._derived[key] = _Program(jax.make_jaxpr(function)(*operands), widths, origin)
        return self._derived[key]


def _zeros(body: ClosedJaxpr) -> list[Array]:
    return [jnp.zeros(aval.shape, aval.dtype) for aval in body.out_avals]


def _is_float(aval: jax.core.ShapedArray) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def _run(when: _Flag, *operands: Array, body: ClosedJaxpr, program: _Program) -> Sequence[Array]:
    return program.compiled(*operands) if when else _zeros(body)


def _lowered(when: Array, *operands: Array, body: ClosedJaxpr, program: _Program) -> list[Array]:
    return lax.cond(
        when,
        lambda: compat.vary_together(program.inline(*operands), operands),
        lambda: compat.vary_together(_zeros(body), operands),
    )


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, body: ClosedJaxpr, program: _Program
) -> tuple[list[Array], list[int | None]]:
    mapped = tuple(axis is not None for axis in axes)
    values = [
        x if axis is None else placement.in_one_piece(jnp.moveaxis(x, axis, 0))
        for x, axis in zip(operands, axes, strict=True)
    ]
    wanted = jnp.any(values[0])
    if not any(mapped[1:]):
        return program.bind(wanted, *values[1:]), [None] * len(body.out_avals)
    size = len(pick(mapped, values)[0])
    width = even_piece(max(size, 1), min(pick(mapped[1:], program.widths)))
    widths = [max(each // width, 1) for each in program.widths]

    def several(when: Array, *operands: Array) -> list[Array]:
        together = jax.vmap(program.inline, tuple(0 if m else None for m in mapped[1:]))
        return program.derived(mapped[1:], together, operands, widths)(jnp.any(when), *operands)

    def looped(*values: Array) -> list[Array]:
        columns = pick(mapped, values)
        if width == 1:
            return lax.map(lambda each: program.bind(*substitute(mapped, each, values)), columns)
        if width == size:
            return several(*values)
        rows = np.minimum(np.arange(ceil_div(size, width) * width, dtype=np.int32), size - 1)
        pieces = lax.map(
            lambda rows: several(*substitute(mapped, [x[rows] for x in columns], values)),
            rows.reshape(-1, width),
        )
        return [x.reshape(len(rows), *x.shape[2:])[:size] for x in pieces]

    loop = program.derived(("loop", mapped), looped, values, [ALL, *widths])
    return loop(wanted, *values), [0] * len(body.out_avals)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, body: ClosedJaxpr, program: _Program
) -> tuple[list[Array], list[Array | ad.Zero]]:
    (when, *operands), floats = primals, list(map(_is_float, body.out_avals))
    moving = tuple(type(tangent) is not ad.Zero for tangent in tangents[1:])

    def slopes(*values: Array) -> list[Array]:
        primals, tangents = values[: len(moving)], list(values[len(moving) :])
        function = _restricted(program, primals, moving, floats)
        return jax.jvp(function, pick(moving, primals), tangents)[1]

    values = [*operands, *pick(moving, tangents[1:])]
    widths, origin = [*program.widths, *pick(moving, program.widths)], _Origin(program, moving)
    changes = program.derived(("jvp", moving), slopes, values, widths, origin)(when, *values)
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in body.out_avals]
    return program.bind(*primals), substitute(floats, changes, zeros)


def _transpose(
    cotangents: Sequence[Any], when: Array, *operands: Any, body: ClosedJaxpr, program: _Program
) -> list[Array | None]:
    linear = tuple(map(ad.is_undefined_primal, operands))
    used = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    if not any(used):
        return [None] * (1 + len(operands))
    known, given = [x for x in operands if not ad.is_undefined_primal(x)], pick(used, cotangents)

    def pulled_back(*values: Array) -> list[Array]:
        blank = [ad.instantiate_zeros(ad.Zero(x.aval)) for x in pick(linear, operands)]
        at, given = merge(linear, blank, values[: len(known)]), list(values[len(known) :])
        source, at, moving, results = _to_differentiate(program, at, linear, used)
        changes = jax.vjp(_restricted(source, at, moving, results), *pick(moving, at))[1](given)
        # A value that failed has NaN derivatives, which must not spread if nothing depends on it.
        is_idle = ~jnp.stack([jnp.any(cotangent != 0) for cotangent in given]).any()
        return [jnp.where(is_idle & ~jnp.isfinite(change), 0, change) for change in changes]

    # Each value has a cotangent of every operand, however few of those are mapped.
    values, narrowest = [*known, *given], min(pick(linear, program.widths))
    widths = [min(w, narrowest) for w, x in zip(program.widths, linear, strict=True) if not x]
    widths += [narrowest] * len(given)
    changes = program.derived(("vjp", linear, used), pulled_back, values, widths)(when, *values)
    return [None, *substitute(linear, changes, [None] * len(operands))]


def _to_differentiate(
    program: _Program, at: list[Array], linear: Sequence[bool], used: Sequence[bool]
) -> tuple[_Program, list[Array], Sequence[bool], Sequence[bool]]:
    """A program whose vjp is the transpose of this one: its operands, which move, and results.

    That of a linear program is its transpose, but that of its origin takes half the work.
    """
    if program.origin is None:
        return program, at, linear, used
    source, moving = program.origin
    count = sum(program.used[: len(moving)])
    if any(linear[:count]) or not all(linear[count:]):
        return program, at, linear, used
    blank = [jnp.zeros(aval.shape, aval.dtype) for aval in source.body.in_avals]
    floats = list(map(_is_float, source.body.out_avals))
    return (
        source,
        substitute(program.used[: len(moving)], at[:count], blank),
        substitute(moving, program.used[len(moving) :], moving),
        substitute(floats, used, floats),
    )


def _restricted(
    program: _Program, at: Sequence[Array], moving: Sequence[bool], results: Sequence[bool]
) -> _Flat:
    return lambda *chosen: pick(results, program.inline(*substitute(moving, chosen, at)))


_in_turn_p = Primitive("ntkbatch_in_turn")
_in_turn_p.multiple_results = True
_in_turn_p.def_impl(_run)
_in_turn_p.def_effectful_abstract_eval(lambda *_, body, program: (body.out_avals, body.effects))
compat.register_batching(_in_turn_p, _batched)
ad.primitive_jvps[_in_turn_p] = _jvp
ad.primitive_transposes[_in_turn_p] = _transpose
mlir.register_lowering(_in_turn_p, mlir.lower_fun(_lowered))
compat.allow_in_shard_map(_in_turn_p)
